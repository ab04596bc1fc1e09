//! What the actors say to each other, and the one seam through which they say it.

mod aggregation;
mod envelope;
mod signature;
mod transport;

pub(crate) use aggregation::Aggregation;
pub(crate) use envelope::*;
pub(crate) use signature::{Detail, Signature, Site, Verb};
pub(crate) use transport::{Job, Movement, Pattern, Port, Route, Rules, Timer, Transport};
