//! What the actors say to each other.

use std::sync::Arc;

use super::contribution::Contribution;
use super::ids::{Address, CallId, Caller, MeetingId, ShardId, TableId, WorkerId, WorldId};
use super::operation::{Delta, PeerMessage, Query, Wait};
use super::reply::Reply;
use super::signature::{Signature, Site};
use super::snapshot::{Loaded, RowsSnapshot, Saved, Tensor, WorkerSnapshot};
use super::verb::Combine;
use super::world::World;
use crate::error::Result;
use crate::payload::{Data, Form, Shape};
use crate::settings::{Scale, TableSpec};

/// A message and where it goes. It is moved many times on its way, so large contents are boxed: that
/// costs an allocation, and saves more in copies.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Envelope {
    Worker(WorkerId, ToWorker),
    Shard(ShardId, ToShard),
    /// The engine makes the shard's actor from this.
    NewShard(ShardId, Box<NewShard>),
    Coordinator(ToCoordinator),
}

impl Envelope {
    #[inline]
    pub fn address(&self) -> Address {
        match self {
            Envelope::Worker(worker, _) => Address::Worker(*worker),
            Envelope::Shard(shard, _) | Envelope::NewShard(shard, _) => {
                Address::Server(shard.index)
            }
            Envelope::Coordinator(_) => Address::Coordinator,
        }
    }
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
    /// The answer to request number `part` of a read.
    Answer {
        call: CallId,
        part: usize,
        data: Option<Data>,
        /// Those of the rows in `data`, if the query is open and they are not all of the shard's.
        ids: Option<Box<Data>>,
    },
    /// How far one target has come with an add or a send.
    Receipt(CallId, Receipt),
    Message {
        sender: Caller,
        wait: Wait,
        /// That of its world.
        generation: u32,
        message: Box<PeerMessage>,
    },
    /// The coordinator asks for a snapshot.
    Snapshot,
    Restore {
        snapshot: Box<WorkerSnapshot>,
        answer_to: MeetingId,
    },
    /// The end of a `spend` or a `compute`.
    Worked {
        call: CallId,
        panic: Option<String>,
    },
    /// The end of a `sleep`, or a receive's deadline.
    Alarm(CallId),
    /// The other actors have had their turn.
    Resume,
    /// The time has come for a crash of this incarnation.
    Crash {
        incarnation: u32,
        is_planned: bool,
    },
    /// Its crash has been noticed.
    Noticed,
    Restart,
    /// `worker` is lost to all worlds up to this generation. These of its messages may still come.
    Lost {
        worker: WorkerId,
        generation: u32,
        sent: Vec<SentMessage>,
    },
    /// A shared table exists now, whether or not this worker was there to open it.
    TableOpened(TableId, Arc<TableSpec>),
    Admitted(Box<Admission>),
    /// The run ends without this worker, which has not rejoined.
    Dismissed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Receipt {
    /// A `Bsp` add waits for the rest of its round, or a synchronous send for its receive.
    Arrived,
    /// One that had arrived before has taken effect.
    Applied,
    ArrivedAndApplied,
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum ToShard {
    Add(Box<Add>),
    Read(Box<Read>),
    /// A worker whose clock stood at `clock` adds no more.
    Finish {
        clock: u64,
        caller: Caller,
        /// If the trainer has returned, the call is its last and gets none.
        wants_receipt: bool,
    },
    /// The worker counts as finished once its clock has reached `clock`.
    Lost {
        worker: WorkerId,
        clock: u64,
    },
    /// It takes part again from `clock`. Its calls up to `last_call` were made before its crash.
    Rejoined {
        worker: WorkerId,
        clock: u64,
        last_call: u64,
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
    pub spec: Arc<TableSpec>,
    pub world: World,
    /// The members that count as finished from the start. `None` if no worker can leave or rejoin.
    pub absent: Option<Vec<WorkerId>>,
    pub values: Option<Data>,
    pub keeps_timeline: bool,
    pub checks_finite: bool,
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Add {
    /// An add that was restored from a checkpoint has the call `NONE`, and gets no receipt.
    pub caller: Caller,
    /// The worker's clock before this add.
    pub clock: u64,
    pub delta: Delta,
    pub rate: f64,
    pub site: Site,
    pub wait: Wait,
    /// The bytes that applying it touches.
    pub work: usize,
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Read {
    pub caller: Caller,
    /// Which of the call's requests this is.
    pub part: usize,
    /// The clock that every worker must have reached.
    pub needs: u64,
    pub query: Query,
    pub answer_size: AnswerSize,
    /// The bytes that answering touches.
    pub work: usize,
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum ToCoordinator {
    Join(Box<Join>),
    /// A load that is answered without the other members.
    LoadAlone(Box<Join>),
    /// The worker's trainer has returned, so no `regroup` waits for it.
    Finished(WorkerId),
    Lost(Box<Loss>),
    /// A shard has been created for this meeting, or a shard or a worker restored.
    Ready(MeetingId),
    NotAllocated(TableId),
    ShardSnapshot(ShardId, Box<RowsSnapshot>),
    WorkerSnapshot(WorkerId, Box<WorkerSnapshot>),
    /// The workers that a mismatched meeting still lacks have had their time.
    GiveUp(MeetingId),
    /// The members have agreed among themselves, so the meeting's notices can go.
    #[cfg(feature = "mpi")]
    Agreed(MeetingId),
    /// The storage's answers. It is in the coordinator's process, so they never travel. Under MPI,
    /// `Written` has the tensors as they lie in the file, so that the workers' memory can be let go.
    #[cfg_attr(feature = "mpi", serde(skip))]
    Written(MeetingId, Result<Option<Arc<[Tensor]>>>),
    #[cfg_attr(feature = "mpi", serde(skip))]
    Loaded(MeetingId, Result<Option<Box<Loaded>>>),
}

/// One worker's arrival at a meeting.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Join {
    pub world: World,
    /// Which of the world's meetings it is.
    pub number: u64,
    /// The caller's rank in the world.
    pub rank: usize,
    pub call: CallId,
    pub signature: Signature,
    pub contribution: Contribution,
}

/// What an answer counts as on the network.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum AnswerSize {
    /// It takes no time.
    Free,
    Bytes(u64),
    /// The query is open, so the shard scales what it finds.
    Scaled(Scale),
}

impl Join {
    /// Gives the root's signature of a broadcast its length. Only the others' `Vec`s may change theirs.
    #[inline]
    pub fn fix_root_length(&mut self) {
        if let Form::Vector(dtype) = self.signature.form
            && self.signature.verb.combine() == Some(Combine::Copy)
            && self.signature.root() == self.rank
            && let Contribution::Buffer(data) = &self.contribution
        {
            self.signature.form = Form::Cells(dtype, Shape::from_slice(&[data.len()]));
        }
    }

    pub fn meeting(&self) -> MeetingId {
        MeetingId { world: self.world.id, number: self.number }
    }

    pub fn caller(&self) -> Caller {
        Caller { worker: self.world.member(self.rank), call: self.call }
    }

    /// Roughly the bytes that the whole collective touches.
    pub fn work(&self) -> usize {
        let init =
            if let Contribution::Table { init, .. } = &self.contribution { init } else { &None };
        let size = init.as_ref().map_or_else(|| self.contribution.size(), Data::size);
        size.saturating_mul(self.world.size())
    }
}

/// What a crashed worker leaves. The coordinator gets it when the crash is noticed.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Loss {
    pub worker: WorkerId,
    /// The number of its last call, by which late requests are told from those of a later incarnation.
    pub last_call: u64,
    /// Its clocks, counting the adds that have left. None is given if it is cut off, so that no round waits.
    pub clocks: Vec<(TableId, u64)>,
    /// Its messages that may still be on their way, oldest first.
    pub sent: Vec<SentMessage>,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct SentMessage {
    pub call: CallId,
    pub to: WorkerId,
    pub world: WorldId,
    pub tag: u32,
}

/// What a restarted worker learns as it is admitted, just before the reply to its `regroup`.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Admission {
    pub call: CallId,
    pub version: u64,
    pub saved: Option<Arc<Saved>>,
    /// The shared tables that keep clocks, each with the clock at which it takes part again.
    pub clocks: Vec<(TableId, Arc<TableSpec>, u64)>,
}
