//! What one process says to another during a run.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::quiescence::Counts;
use crate::engine::verdict::Cause;
use crate::number::Dtype;
use crate::observe::ShardTrack;
use crate::payload::Data;
use crate::protocol::{CallId, Envelope, World};
use crate::worker::WorkerReport;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Envelope(Envelope),
    /// All members of the world agree on the reduction that this call holds back.
    Exchange(CallId, World),

    // For `loans.rs`:
    /// An envelope whose large pieces have stayed with its sender.
    Lending(Envelope, Lent),
    Request(Request),
    /// For the request of this number.
    Answer(u64, Answer),
    /// The borrower is done with this loan.
    Return(u64),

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

#[derive(Serialize, Deserialize)]
pub(super) struct Lent {
    pub loan: u64,
    /// Each lent piece's place among those of the envelope, its type and its length.
    pub places: Vec<(usize, Dtype, usize)>,
}

/// Asks for some `elements` of piece `index` of a loan.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub number: u64,
    pub loan: u64,
    pub index: usize,
    pub elements: Range<usize>,
}

/// The elements that were asked for, or why there are none.
pub(super) type Answer = Result<Data, String>;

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
