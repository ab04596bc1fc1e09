//! The one protocol: what a trainer asks, what the actors say to each other, and what they ask of
//! an engine. It is plain data, except that a `compute`, an aggregate and a late diagnosis carry code.

mod aggregation;
mod agreement;
mod changes;
mod clock;
mod contribution;
mod effect;
mod entries;
mod ids;
mod labels;
mod loss;
mod message;
mod operation;
mod reply;
mod signature;
mod snapshot;
mod tensor;
mod verb;
mod world;

pub(crate) use aggregation::Aggregation;
#[cfg(feature = "mpi")]
pub(crate) use agreement::hash;
pub(crate) use agreement::{Key, Origin};
pub(crate) use changes::{Changes, Rows};
pub(crate) use clock::{Clock, FINISHED};
pub(crate) use contribution::{Contribution, TrainerState};
pub(crate) use effect::*;
pub(crate) use entries::TableValues;
pub(crate) use ids::*;
pub(crate) use labels::{Labels, NamedWorld, ranks};
pub(crate) use loss::*;
pub(crate) use message::*;
pub(crate) use operation::*;
pub(crate) use reply::*;
pub(crate) use signature::{Detail, Signature, Site};
pub(crate) use snapshot::*;
pub(crate) use tensor::Tensor;
pub(crate) use verb::*;
pub(crate) use world::{Membership, World};

pub(crate) use crate::network::{Pattern, Traffic};
