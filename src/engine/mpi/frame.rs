//! What one process says to another during a run.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::quiescence::Counts;
use crate::engine::verdict::Cause;
use crate::number::Dtype;
use crate::observe::ShardTrack;
use crate::payload::{Data, Packet};
use crate::protocol::{Combine, Contribution, Envelope, HashBytes, Join, MeetingId, Origin, hash};
use crate::worker::WorkerReport;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Envelope(Envelope),

    // For `meetings.rs`:
    /// A distance in ranks, and the entries from that far after the receiver's own onwards.
    Round(MeetingId, usize, Vec<Entry>),
    /// What the member of this rank has for the receiver, and its entry did not carry.
    Part(MeetingId, usize, Packet),

    // For `loans.rs`:
    /// An envelope whose large pieces have stayed with its sender.
    Lending(Envelope, Lent),
    Request(PieceRequest),
    /// For the request of this number.
    Answer(u64, PieceAnswer),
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
    /// The sender has heard `Stop`, and its earlier frames are ahead of this one. Slices travel apart
    /// from frames, so it says how many it has sent to the receiver.
    Flushed {
        slices: u64,
    },
    /// Its last frame.
    Report(Box<ProcessReport>),
}

/// What one member of a meeting tells all others.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub digest: Digest,
    /// The tag under which the member receives slices, if the meeting leads to an exchange.
    pub tag: u32,
    pub brought: Contribution,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Lent {
    pub loan: u64,
    /// Each lent piece's place among those of the envelope, its type and its length.
    pub places: Vec<(usize, Dtype, usize)>,
}

/// Asks for some `elements` of piece `index` of a loan.
#[derive(Serialize, Deserialize)]
pub(super) struct PieceRequest {
    pub number: u64,
    pub loan: u64,
    pub index: usize,
    pub elements: Range<usize>,
}

/// The elements that were asked for, or why there are none.
pub(super) type PieceAnswer = Result<Data, String>;

/// What is left of a run in one process.
#[derive(Serialize, Deserialize)]
pub(super) struct ProcessReport {
    pub cause: Option<Cause>,
    /// Empty if the worker could not be started.
    pub worker: Vec<WorkerReport>,
    pub shards: Vec<ShardTrack>,
}

/// A call in a few bytes, by which the members of a meeting tell whether they agree.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Digest {
    /// The call's `Agreement`, and the buffer of an `ensure_same`.
    call: HashBytes,
    fixed_shape: Option<HashBytes>,
    pub origin: Option<Origin>,
}

impl Digest {
    pub fn of(Join { signature, contribution, .. }: &Join, checks_lines: bool) -> Digest {
        let compared =
            contribution.buffer().filter(|_| signature.verb.combine() == Some(Combine::Compare));
        Digest {
            call: hash(&(signature.agreement(checks_lines), compared.map(Data::bytes)))
                .to_ne_bytes(),
            fixed_shape: signature.fixed_shape().map(|shape| hash(shape).to_ne_bytes()),
            origin: signature.origin(),
        }
    }

    pub fn all_agree(digests: impl Iterator<Item = Digest> + Clone) -> bool {
        are_alike(digests.clone().map(|digest| digest.call))
            && are_alike(digests.filter_map(|digest| digest.fixed_shape))
    }
}

fn are_alike(mut hashes: impl Iterator<Item = HashBytes>) -> bool {
    hashes.next().is_none_or(|first| hashes.all(|other| other == first))
}
