//! The messages between workers, shards and the coordinator. All are plain data.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    Aggregation, Letter, RowsSnapshot, Saved, Signature, Site, Token, WorkerSnapshot, World,
    WorldId,
};
use crate::error::Error;
use crate::payload::{Data, Gathered, Packet};
use crate::settings::{Scale, TableSpec};

/// Numbers one worker's calls and delays, in the order in which it made them.
pub(crate) type CallId = u64;

/// The id that no call has.
pub(crate) const NO_CALL: CallId = 0;

/// The clock of a worker that has finished with a table.
pub(crate) const FINISHED: u64 = u64::MAX;

/// Names a meeting, and also the table that an `open` meeting made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct MeetingId {
    pub world: WorldId,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct ShardId {
    pub table: MeetingId,
    pub index: usize,
}

/// A message and where it goes. Ranks here are those of the whole run.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Envelope {
    Worker(usize, ToWorker),
    Shard(ShardId, ToShard),
    Coordinator(ToCoordinator),
}

/// Who waits for the answer to a request.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Caller {
    pub rank: usize,
    pub call: CallId,
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum ToWorker {
    /// The end of a collective, and the bytes that its result counts as.
    Reply {
        call: CallId,
        reply: Reply,
        bytes: u64,
    },
    /// One shard's answer to a read.
    Answer {
        call: CallId,
        part: usize,
        data: Option<Data>,
    },
    /// How far one shard has come with an add.
    Receipt {
        call: CallId,
        arrived: bool,
        applied: bool,
    },
    Letter(Caller, Box<Letter>),
    /// The coordinator asks for a snapshot.
    Snapshot,
    Restore {
        snapshot: Box<WorkerSnapshot>,
        answer_to: MeetingId,
    },
    /// The end of a `spend` or a `compute`.
    Worked {
        token: Token,
        panic: Option<String>,
    },
    /// The end of a `sleep`, or a deadline.
    Alarm(Token),
    /// The others have had their turn.
    Resume,
    Crash {
        life: u32,
        is_planned: bool,
    },
    Restart,
}

/// What a finished call hands to the trainer.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Reply {
    Done,
    Data(Data),
    /// The shards' answers, in the order of the shards.
    Parts(SmallVec<[Data; 1]>),
    /// A table's place among those that the worker has opened.
    Table(usize),
    Gathered(Arc<Gathered>),
    Packets(Vec<Packet>),
    World(World),
    Saved(Option<Arc<Saved>>),
    /// The worker's inbox holds a message for this receive. Taking it turns this into `Letter`.
    Held,
    Letter(Box<Letter>),
    Refused(#[cfg_attr(feature = "mpi", serde(with = "crate::error::sent"))] Error),
    /// The members are to exchange the data that they held back.
    #[cfg(feature = "mpi")]
    Exchange(World),
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum ToShard {
    /// Brings the shard into being.
    Create(Box<NewShard>),
    Add(Add),
    Read(Read),
    /// The worker, whose clock stood at `clock`, adds no more. A `caller` gets a receipt.
    Finish {
        clock: u64,
        caller: Option<Caller>,
    },
    Snapshot,
    /// Replaces the shard's contents. `clocks` has every worker's.
    Restore {
        snapshot: Box<RowsSnapshot>,
        clocks: Arc<[u64]>,
        answer_to: MeetingId,
    },
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct NewShard {
    pub spec: TableSpec,
    pub workers: usize,
    pub values: Option<Data>,
    pub keeps_timeline: bool,
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Add {
    pub caller: Caller,
    /// The worker's clock before this add.
    pub clock: u64,
    pub delta: Delta,
    pub rate: f64,
    pub site: Site,
    /// Whether the trainer waits for the receipt, which then crosses the network.
    pub awaited: bool,
    /// The bytes that applying it touches.
    pub work: usize,
}

/// A shard's part of an add.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Delta {
    /// It only moves the clock.
    Nothing,
    Whole(Data),
    /// Rows by their number in the whole table.
    Rows(RowIds, Data),
    /// The same for every row.
    EveryRow(Data),
    /// An element for each of the shard's rows, the same in every column.
    EveryColumn(Data),
}

pub(crate) type RowIds = SmallVec<[usize; 2]>;

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Read {
    pub caller: Caller,
    /// Which of the call's requests this is.
    pub part: usize,
    /// The clock that every worker must have reached.
    pub needs: u64,
    pub query: Query,
    /// What the answer counts as on the network; `None` if it takes no time.
    pub answer_bytes: Option<u64>,
    /// The bytes that answering touches.
    pub work: usize,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Query {
    /// The answer only says that the read's turn has come.
    Nothing,
    Whole,
    Rows(RowIds),
    Aggregate(Aggregation),
    /// A column for each of the shard's rows.
    Select(Vec<u32>),
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum ToCoordinator {
    Join(Join),
    /// A shard has been created for this meeting, or a shard or a worker restored.
    Ready(MeetingId),
    NotAllocated(MeetingId),
    OfShard(ShardId, Box<RowsSnapshot>),
    OfWorker(usize, Box<WorkerSnapshot>),
    /// The workers that a mismatched meeting still lacks have had their time.
    GiveUp(MeetingId),
}

/// One worker's arrival at a collective.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Join {
    pub meeting: MeetingId,
    pub caller: Caller,
    /// The caller's rank in the meeting's world.
    pub rank: usize,
    pub signature: Signature,
    pub part: Part,
    /// The bytes that the whole collective is likely to touch.
    pub work: usize,
}

/// What a worker brings to a collective.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Part {
    Nothing,
    Data(Data),
    Packets(Vec<Packet>),
    /// With the number of the worker's splits, this one included.
    Color {
        color: usize,
        split: u32,
    },
    /// The global and the local state of a checkpoint.
    State(Box<[Data; 2]>),
    /// The engine keeps the data, and will move it itself.
    #[cfg(feature = "mpi")]
    Held,
}

impl Delta {
    pub fn data(&self) -> Option<&Data> {
        match self {
            Delta::Nothing => None,
            Delta::Whole(data)
            | Delta::Rows(_, data)
            | Delta::EveryRow(data)
            | Delta::EveryColumn(data) => Some(data),
        }
    }

    pub fn rows(&self) -> &[usize] {
        if let Delta::Rows(rows, _) = self { rows } else { &[] }
    }

    /// The payload: the elements, and eight bytes per row id.
    pub fn size(&self) -> usize {
        8 * self.rows().len() + self.data().map_or(0, Data::size)
    }
}

impl Query {
    pub fn size(&self) -> usize {
        match self {
            Query::Nothing | Query::Whole | Query::Aggregate(_) => 0,
            Query::Select(columns) => size_of_val(&columns[..]),
            Query::Rows(rows) => 8 * rows.len(),
        }
    }
}

impl Part {
    /// What it counts as. Each part of an `alltoall` is a payload of its own.
    pub fn scaled_size(&self, scale: Scale) -> u64 {
        match self {
            Part::Packets(packets) => {
                packets.iter().map(|packet| scale.of(packet.size())).fold(0, u64::saturating_add)
            }
            _ => scale.of(self.size()),
        }
    }

    pub fn into_packets(self) -> Vec<Packet> {
        match self {
            Part::Packets(packets) => packets,
            other => unreachable!("the members agreed to bring payloads, not {other:?}"),
        }
    }

    pub fn into_state(self) -> (Data, Data) {
        match self {
            Part::State(state) => (*state).into(),
            other => unreachable!("the members agreed to bring state, not {other:?}"),
        }
    }

    pub fn into_data(self) -> Data {
        match self {
            Part::Data(data) => data,
            other => unreachable!("the members agreed to bring data, not {other:?}"),
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Part::Nothing | Part::Color { .. } | Part::State(_) => 0,
            Part::Packets(packets) => packets.iter().map(Packet::size).sum(),
            Part::Data(data) => data.size(),
            #[cfg(feature = "mpi")]
            Part::Held => 0,
        }
    }
}

impl Reply {
    pub fn into_data(self) -> Data {
        match self {
            Reply::Data(data) => data,
            other => unreachable!("the call is answered with data, not {other:?}"),
        }
    }

    pub fn into_parts(self) -> SmallVec<[Data; 1]> {
        match self {
            Reply::Parts(parts) => parts,
            other => unreachable!("a read is answered with parts, not {other:?}"),
        }
    }
}
