//! The engines: they hold the actors, give them threads and time, and carry out their effects.

mod actor;
mod attempts;
mod compute;
mod directory;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
mod server;
pub(crate) mod sim;
mod spawn;
mod storage;
mod sync;
mod task;
pub(crate) mod threads;
mod timer_queue;
mod verdict;
mod wake;

pub(crate) use compute::cores;
pub(crate) use spawn::{join, spawn};
pub(crate) use task::Trainer;
pub(crate) use verdict::RunOutput;
