//! What one process says to another during a run.

use serde::{Deserialize, Serialize};

use super::quiescence::Counts;
use crate::engine::verdict::Cause;
use crate::observe::ShardTrack;
use crate::protocol::{CallId, Envelope, World};
use crate::worker::WorkerReport;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Envelope(Envelope),
    /// All members of the world agree on the reduction that this call holds back.
    Exchange(CallId, World),

    // To rank 0:
    Failed(Cause),
    Retired,
    /// The answer to `Probe`; `None` from a process in which something is going on.
    Quiescent(Option<Counts>),

    // From rank 0:
    Probe,
    Stop {
        has_failed: bool,
    },

    // From each process to every other, in this order:
    /// It has heard `Stop`, and all that it sent before is ahead of this.
    Flushed,
    /// Its last frame.
    Report(Box<Report>),
}

/// What is left of a run in one process.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub cause: Option<Cause>,
    /// Empty if the worker could not be started.
    pub worker: Vec<WorkerReport>,
    pub shards: Vec<ShardTrack>,
}

/// What the process's other threads ask of the MPI thread.
pub(super) enum Command {
    Send(usize, Vec<u8>),
    /// Frames that start one exchange. All must leave before this process joins it and blocks.
    Exchange(Vec<(usize, Vec<u8>)>),
    Report(Box<Report>),
}

pub(super) fn encode(frame: &Frame) -> Vec<u8> {
    rmp_serde::to_vec(frame).expect("plain data serialises")
}

pub(super) fn decode(bytes: &[u8]) -> Frame {
    rmp_serde::from_slice(bytes).expect("all processes run the same build of trainyard")
}
