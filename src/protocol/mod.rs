//! The one protocol: what a trainer asks, what the actors say to each other, and what they ask of
//! an engine. Most is plain data. A `compute`, an aggregate and a late diagnosis carry code, and a
//! checkpoint's piece may be a handle on a file or on another process.

mod aggregation;
mod agreement;
mod contribution;
mod effect;
mod ids;
mod message;
mod operation;
mod reply;
mod rows;
mod signature;
mod snapshot;
mod verb;
mod world;

pub(crate) use aggregation::*;
pub(crate) use agreement::*;
pub(crate) use contribution::*;
pub(crate) use effect::*;
pub(crate) use ids::*;
pub(crate) use message::*;
pub(crate) use operation::*;
pub(crate) use reply::*;
pub(crate) use rows::*;
pub(crate) use signature::*;
pub(crate) use snapshot::*;
pub(crate) use verb::*;
pub(crate) use world::*;

pub(crate) use crate::network::{Pattern, Traffic};
