//! What went wrong among many workers, as data and in words.

mod data;
mod deadlock;
mod divergence;
mod finite;
mod mismatch;
mod recovery;
mod runs;
mod serialised;
mod trainer;
mod words;

pub use data::{CallInfo, Diagnosis, Difference, RankStatus};
pub(crate) use deadlock::{Activity, Status, WaitsFor, deadlock, time_limit, unreceived};
pub(crate) use divergence::{buffers_differ, globals_differ, tensors_differ};
pub(crate) use finite::*;
pub(crate) use mismatch::*;
pub(crate) use recovery::*;
pub(crate) use runs::*;
pub(crate) use trainer::*;
pub(crate) use words::{count, names};
