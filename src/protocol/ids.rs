//! The names of workers, calls, worlds, meetings, tables and shards.

/// A worker's rank in the whole run. Its rank in a world is a plain `usize`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct WorkerId(pub u32);

impl WorkerId {
    pub fn new(index: usize) -> WorkerId {
        WorkerId(index.try_into().expect("the settings limit the number of workers"))
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names one of a worker's calls or delays. Ids compare in the order in which they were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct CallId {
    /// From 1. A number is never used again, not even after a crash.
    pub number: u64,
    /// Its place in the worker's table of unfinished calls.
    pub slot: u32,
}

impl CallId {
    /// The id that no call has.
    pub const NONE: CallId = CallId { number: 0, slot: 0 };
}

/// Who waits for the answer to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Caller {
    pub worker: WorkerId,
    pub call: CallId,
}

/// Names a world the same way in every run of a trainer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct WorldId {
    /// The rank, in the whole run, of its first member.
    pub leader: u32,
    /// Which of that member's calls of `split` and `group` made it, from 1.
    pub split: u32,
}

impl WorldId {
    pub const WHOLE: WorldId = WorldId { leader: 0, split: 0 };
    /// No world has this id or the next two. The coordinator numbers the meetings under them that
    /// form groups, that regroup, and that load a checkpoint for workers who cannot meet.
    pub const FORMING: WorldId = WorldId { leader: u32::MAX - 1, split: 0 };
    pub const REGROUPING: WorldId = WorldId { leader: u32::MAX - 1, split: 1 };
    pub const LOADING: WorldId = WorldId { leader: u32::MAX - 1, split: 2 };

    pub fn regrouped(generation: u32) -> WorldId {
        WorldId { leader: u32::MAX, split: generation }
    }

    /// The world under which its tables are kept. Regrouped worlds share the first world's.
    #[inline]
    pub fn of_tables(self) -> WorldId {
        if self.leader == u32::MAX { WorldId::WHOLE } else { self }
    }

    /// Whether it was made by `split` or `group`.
    pub fn is_split(self) -> bool {
        self.of_tables() != WorldId::WHOLE
    }
}

/// Names a meeting: the n-th collective, from 0, of every member of a world.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct MeetingId {
    pub world: WorldId,
    pub number: u64,
}

/// A table is named by the meeting that opened it.
pub(crate) type TableId = MeetingId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct ShardId {
    pub table: TableId,
    pub index: usize,
}

/// The messages that a receive would take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Filter {
    pub world: WorldId,
    pub tag: u32,
    /// The sender's rank in that world, or `None` for any sender.
    pub from: Option<usize>,
}

/// Where an actor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Worker(WorkerId),
    /// The server that holds this shard of every table.
    Server(usize),
    Coordinator,
}
