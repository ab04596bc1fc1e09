//! What a call is, without its data: all that agreement and diagnoses look at.

use std::borrow::Cow;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::WorldId;
use crate::error::Error;
use crate::number::Op;
use crate::payload::Form;
use crate::settings::TableSpec;

/// A place in the trainer's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Site {
    file: Cow<'static, str>,
    line: u32,
    column: u32,
}

impl Site {
    /// Where all that was restored from disk was made.
    pub const EARLIER_RUN: Site =
        Site { file: Cow::Borrowed("a line of an earlier run"), line: 0, column: 0 };

    #[track_caller]
    pub fn caller() -> Site {
        let location = Location::caller();
        Site { file: location.file().into(), line: location.line(), column: location.column() }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.file),
            line => write!(f, "{}:{line}", self.file),
        }
    }
}

macro_rules! verbs {
    ($($verb:ident $name:literal)*) => {
        /// The kind of a call or a delay.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
        pub(crate) enum Verb { $($verb),* }

        impl Verb {
            /// The name of the method that the trainer called.
            pub fn name(self) -> &'static str {
                match self { $(Verb::$verb => $name),* }
            }
        }
    };
}

verbs! {
    Spend "spend" Compute "compute" Sleep "sleep"
    Barrier "barrier" Allreduce "allreduce" Broadcast "broadcast" BroadcastValue "broadcast_value"
    Allgather "allgather" ReduceScatter "reduce_scatter" Alltoall "alltoall" Split "split"
    EnsureSame "ensure_same" Checkpoint "checkpoint" LoadCheckpoint "load_checkpoint"
    Send "send" Recv "recv" RecvAny "recv_any" RecvAnyUntil "recv_any_until"
    Open "open" Get "get" GetInto "get_into" GetRows "get_rows" Peek "peek"
    Add "add" AddRows "add_rows" AddAsync "add_async" AddRowsAsync "add_rows_async"
    AddReplicated "add_replicated" Flush "flush" Finish "finish"
    Aggregate "aggregate" AggregateAxis "aggregate_axis" SelectPerRow "select_per_row"
}

impl Verb {
    /// Whether it talks to others, as `spend`, `compute` and `sleep` do not.
    pub fn is_call(self) -> bool {
        !matches!(self, Verb::Spend | Verb::Compute | Verb::Sleep)
    }

    pub fn is_collective(self) -> bool {
        use Verb::*;
        self.is_fence()
            || matches!(
                self,
                Allreduce
                    | Broadcast
                    | BroadcastValue
                    | Allgather
                    | ReduceScatter
                    | Alltoall
                    | Split
                    | EnsureSame
                    | Open
            )
    }

    pub fn receives(self) -> bool {
        matches!(self, Verb::Recv | Verb::RecvAny | Verb::RecvAnyUntil)
    }

    /// Whether the worker's earlier adds and messages must have arrived before it joins.
    pub fn is_fence(self) -> bool {
        matches!(self, Verb::Barrier | Verb::Checkpoint | Verb::LoadCheckpoint)
    }
}

/// The argument that tells calls of one kind apart.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Detail {
    None,
    Op(Op),
    Root(usize),
    Name(Arc<str>),
    /// A rank and a tag.
    To(usize, u32),
    From(Option<usize>, u32),
    Table(Arc<str>),
    Settings(Arc<TableSpec>),
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Signature {
    pub verb: Verb,
    pub detail: Detail,
    pub form: Form,
    pub site: Site,
    pub world: WorldId,
}

impl Signature {
    pub fn table(&self) -> Option<&Arc<str>> {
        match &self.detail {
            Detail::Table(name) => Some(name),
            Detail::Settings(spec) => Some(&spec.name),
            _ => None,
        }
    }

    /// The call in short: `add_rows on table "embeddings" at src/train.rs:52`.
    pub fn brief(&self) -> String {
        format!("{} at {}", self.title(), self.site)
    }

    /// The call in full: `allreduce #6 (Sum, f32[650]) at src/train.rs:41`.
    pub fn numbered(&self, number: Option<u64>) -> String {
        let detail = match &self.detail {
            Detail::None | Detail::Table(_) => String::new(),
            Detail::Op(op) => format!("{op:?}"),
            Detail::Root(root) => format!("root {root}"),
            Detail::Settings(spec) => spec.to_string(),
            Detail::Name(name) => format!("{name:?}"),
            Detail::To(rank, tag) => format!("to rank {rank}, tag {tag}"),
            Detail::From(Some(rank), tag) => format!("from rank {rank}, tag {tag}"),
            Detail::From(None, tag) => format!("tag {tag}"),
        };
        let mut arguments = vec![detail, self.form.to_string()];
        arguments.retain(|argument| !argument.is_empty());
        let mut text = self.title();
        if let Some(number) = number {
            text.insert_str(self.verb.name().len(), &format!(" #{number}"));
        }
        if !arguments.is_empty() {
            text += &format!(" ({})", arguments.join(", "));
        }
        if self.world != WorldId::WHOLE {
            text += &format!(" in the split world of rank {}", self.world.leader);
        }
        format!("{text} at {}", self.site)
    }

    /// The method, and its table if it has one.
    pub fn title(&self) -> String {
        let verb = self.verb.name();
        self.table().map_or_else(|| verb.to_owned(), |name| format!("{verb} on table {name:?}"))
    }

    /// Says that `error` came from this call.
    pub fn blame(&self, error: Error) -> Error {
        error.reworded(|why| format!("{}: {why}", self.brief()))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.numbered(None))
    }
}
