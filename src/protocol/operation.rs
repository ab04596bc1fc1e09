//! What a trainer asks for, with its data. Its parts travel on to other actors as they are.

use std::sync::Arc;

use smallvec::SmallVec;

use super::aggregation::Aggregation;
use super::contribution::Contribution;
use super::ids::{Filter, WorkerId, WorldId};
use super::signature::{Detail, Labels, Signature, Site};
use super::verb::Verb;
use super::world::Membership;
use crate::payload::{Data, Packet};
use crate::settings::{Nanos, Scale, TableSpec};

/// A `table` here is a place among the tables that the worker has opened.
pub(crate) enum Operation<'a> {
    Collective(&'a Membership, Contribution),
    /// A load that the coordinator answers without the other members.
    LoadAlone(&'a Membership),
    Add {
        table: usize,
        delta: Delta,
        rate: f64,
        wait: Wait,
    },
    Read {
        table: usize,
        query: Query,
    },
    /// A read of the whole table that waits for nobody and takes no time.
    Peek {
        table: usize,
    },
    Flush {
        table: usize,
    },
    Finish {
        table: usize,
    },
    Send {
        to: WorkerId,
        /// That of the message's world.
        generation: u32,
        message: Box<PeerMessage>,
    },
    Receive(Receive),
    /// A `spend`, or with a job a `compute`.
    Work {
        cost: Nanos,
        job: Option<ComputeJob>,
    },
    Sleep(Nanos),
}

#[derive(Clone, Copy)]
pub(crate) struct Receive {
    pub filter: Filter,
    /// The sender that the filter names, and the generation of the filter's world.
    pub from: Option<WorkerId>,
    pub generation: u32,
    pub deadline: Option<Nanos>,
}

/// When an add or a send ends for the trainer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Wait {
    #[default]
    UntilSent,
    /// For a send, until a receive holds its message.
    UntilApplied,
}

/// The work of a `compute`. It catches its own panic, and returns the panic's message.
pub(crate) type ComputeJob = Box<dyn FnOnce() -> Option<String> + Send>;

/// What `send` sends.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct PeerMessage {
    pub world: WorldId,
    /// The sender's rank in that world.
    pub from: usize,
    pub tag: u32,
    pub packet: Packet,
    pub site: Site,
    /// Those of the `send`.
    pub labels: Option<Arc<Labels>>,
}

impl PeerMessage {
    /// The call that sent it to the worker `to`.
    pub fn send(&self, to: WorkerId) -> Signature {
        Signature {
            verb: Verb::Send,
            detail: Detail::To(to.index(), self.tag),
            form: self.packet.form(),
            site: self.site.clone(),
            world: self.world,
            variable: None,
            labels: self.labels.clone(),
        }
    }

    /// What it counts as, where the sender's handle does not say.
    pub fn bytes(&self, scale: Scale) -> u64 {
        let factor = self.labels.as_ref().and_then(|labels| labels.scale);
        factor.map_or(scale, Scale::Always).of_packet(&self.packet)
    }
}

/// An add to a whole table, or a shard's part of one.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Delta {
    /// It only moves the clock.
    Nothing,
    Whole(Data),
    /// Rows by their number in the whole table, or by their key.
    Rows(RowIds, Data),
    /// The same for every row.
    EveryRow(Data),
    /// An element for each row, the same in every column.
    EveryColumn(Data),
}

pub(crate) type RowIds = SmallVec<[usize; 2]>;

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
    #[inline]
    pub fn size(&self) -> usize {
        8 * self.rows().len() + self.data().map_or(0, Data::size)
    }
}

/// A read of a whole table, or a shard's part of one.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Query {
    /// The answer only says that the read's turn has come.
    Nothing,
    Whole,
    Rows(RowIds),
    Aggregate(Aggregation),
    /// A column for each row.
    Select(Vec<u32>),
    /// Every key that is stored, and its row.
    Entries,
    /// The rows that adds have named since the worker last asked this. The worker's rules say
    /// whether it holds what it was given then.
    Changed {
        has_earlier: bool,
    },
}

impl Query {
    /// Whether only the shard knows how many rows the answer has. That comes with their numbers.
    pub fn is_open(&self) -> bool {
        matches!(self, Query::Entries | Query::Changed { .. })
    }

    /// The payload of the question.
    pub fn size(&self) -> usize {
        match self {
            Query::Nothing
            | Query::Whole
            | Query::Aggregate(_)
            | Query::Entries
            | Query::Changed { .. } => 0,
            Query::Select(columns) => size_of_val(&columns[..]),
            Query::Rows(rows) => 8 * rows.len(),
        }
    }

    /// Whether the answer is one number, however large the table is.
    pub fn has_scalar_answer(&self) -> bool {
        matches!(self, Query::Aggregate(aggregation) if aggregation.axis.is_none())
    }

    /// The payload of the answer from a shard that holds so many `rows`.
    pub fn answer_size(&self, spec: &TableSpec, rows: usize) -> usize {
        match self {
            Query::Nothing | Query::Entries | Query::Changed { .. } => 0,
            Query::Whole => rows * spec.row_size(),
            Query::Rows(ids) => ids.len().saturating_mul(spec.row_size()),
            Query::Aggregate(aggregation) => aggregation.answer_size((rows, spec.columns)),
            Query::Select(_) => rows * spec.dtype.size(),
        }
    }

    /// Roughly the bytes that such a shard touches to answer.
    pub fn work(&self, spec: &TableSpec, rows: usize) -> usize {
        match self {
            // The shard only shares its values.
            Query::Nothing | Query::Whole | Query::Changed { .. } => 0,
            Query::Entries => usize::MAX,
            Query::Rows(_) => self.answer_size(spec, rows),
            Query::Aggregate(_) => rows * spec.row_size(),
            Query::Select(_) => rows * spec.row_size().min(64),
        }
    }
}
