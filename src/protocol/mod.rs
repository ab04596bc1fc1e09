//! What the actors say to each other, and the one seam through which they say it.

mod aggregation;
mod envelope;
mod signature;
mod snapshot;
mod transport;
mod world;

pub(crate) use aggregation::Aggregation;
pub(crate) use envelope::*;
pub(crate) use signature::{Detail, Signature, Site, Verb};
pub(crate) use snapshot::{Clock, Letter, PendingAdd, RowsSnapshot, Saved, WorkerSnapshot};
pub(crate) use transport::{
    Job, Movement, Pattern, Port, Route, Rules, Step, Timer, Token, Transport,
};
pub(crate) use world::{World, WorldId};
