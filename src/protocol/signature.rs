//! How the trainer wrote a call, without its data. Workers and replays are compared by it, and
//! diagnoses and timelines print it.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::ids::WorldId;
use super::labels::Labels;
use crate::error::Error;
use crate::number::Op;
use crate::payload::Form;
use crate::settings::{Scale, TableSpec};

/// The ranks of a `group` that a message shows.
const MOST_MEMBERS: usize = 16;

/// A place in the trainer's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "mpi", serde(from = "String", into = "String"))]
pub(crate) enum Site {
    Rust(&'static Location<'static>),
    /// A place outside this program, in words.
    Described(Arc<String>),
}

/// A file, and the number of a line in it.
pub(crate) type Line<'a> = (&'a str, Option<u32>);

impl Site {
    #[track_caller]
    pub fn caller() -> Site {
        Site::Rust(Location::caller())
    }

    /// Calls at two columns of one line have the same, whether or not their sites have been sent to
    /// another process.
    pub fn line(&self) -> Line<'_> {
        match self {
            Site::Rust(place) => (place.file(), Some(place.line())),
            Site::Described(words) => match words.rsplit_once(':') {
                Some((file, line)) if let Ok(line) = line.parse() => (file, Some(line)),
                _ => (words, None),
            },
        }
    }

    /// The place of a call that was restored from a checkpoint.
    pub fn earlier_run() -> Site {
        Site::from("a line of an earlier run".to_owned())
    }
}

impl From<String> for Site {
    fn from(words: String) -> Site {
        Site::Described(Arc::new(words))
    }
}

impl From<Site> for String {
    fn from(site: Site) -> String {
        site.to_string()
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Site::Rust(place) => write!(f, "{}:{}", place.file(), place.line()),
            Site::Described(words) => f.write_str(words),
        }
    }
}

macro_rules! verbs {
    ($($verb:ident $name:literal)*) => {
        /// The kind of a call or a delay.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    Reduce "reduce" Gather "gather" Scatter "scatter" Group "group" Regroup "regroup"
    EnsureSame "ensure_same" Checkpoint "checkpoint" LoadCheckpoint "load_checkpoint"
    LoadCheckpointAll "load_checkpoint_all" AllreduceEach "allreduce_each"
    CheckpointTensors "checkpoint_tensors" LoadCheckpointTensors "load_checkpoint_tensors"
    Send "send" Recv "recv" RecvAny "recv_any" RecvAnyUntil "recv_any_until"
    Open "open" Get "get" GetInto "get_into" GetRows "get_rows" Peek "peek"
    Refresh "refresh" Entries "entries"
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
        self.reduces()
            || self.loads()
            || self.saves()
            || matches!(self, Barrier | Split | Group | Regroup | Open)
            || matches!(self, Broadcast | BroadcastValue | EnsureSame)
            || matches!(self, Allgather | Alltoall | Gather | Scatter)
    }

    pub fn loads(self) -> bool {
        matches!(self, Verb::LoadCheckpoint | Verb::LoadCheckpointAll | Verb::LoadCheckpointTensors)
    }

    pub fn saves(self) -> bool {
        matches!(self, Verb::Checkpoint | Verb::CheckpointTensors)
    }

    pub fn reduces(self) -> bool {
        matches!(self, Verb::Allreduce | Verb::AllreduceEach | Verb::ReduceScatter | Verb::Reduce)
    }

    pub fn receives(self) -> bool {
        matches!(self, Verb::Recv | Verb::RecvAny | Verb::RecvAnyUntil)
    }

    /// Whether it is a send or an add.
    pub fn writes(self) -> bool {
        use Verb::*;
        matches!(self, Send | Add | AddRows | AddAsync | AddRowsAsync | AddReplicated)
    }
}

/// The argument that tells calls of one kind apart.
#[derive(Clone, Debug, PartialEq, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Detail {
    None,
    Op(Op),
    Root(usize),
    OpAndRoot(Op, usize),
    Members(Arc<Vec<usize>>),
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
    /// Where the buffer lies in the trainer's future, if it is one of the trainer's own variables. That
    /// is the same place on every rank, whichever line uses it.
    pub variable: Option<u32>,
    /// Most calls have none.
    pub labels: Option<Arc<Labels>>,
}

impl Signature {
    pub fn name(&self) -> Option<&Arc<str>> {
        self.labels.as_ref()?.name.as_ref()
    }

    /// The factor of a call through a `scaled` handle.
    #[inline]
    pub fn factor(&self) -> Option<f64> {
        self.labels.as_ref()?.scale
    }

    /// What its payloads count as, in a run whose `payload_scale` is `usual`.
    #[inline]
    pub fn scale(&self, usual: Scale) -> Scale {
        self.factor().map_or_else(|| usual.for_form(&self.form), Scale::Always)
    }

    /// Whether it is the `earlier` call again, though perhaps with another variable.
    pub fn repeats(&self, earlier: &Signature) -> bool {
        self == earlier || Signature { variable: earlier.variable, ..self.clone() } == *earlier
    }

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
            Detail::OpAndRoot(op, root) => format!("{op:?}, root {root}"),
            Detail::Members(list) if list.len() > MOST_MEMBERS => {
                format!("{:?} and {} more", &list[..MOST_MEMBERS], list.len() - MOST_MEMBERS)
            }
            Detail::Members(list) => format!("{list:?}"),
            Detail::Settings(spec) => spec.to_string(),
            Detail::Name(name) => format!("{name:?}"),
            Detail::To(rank, tag) => format!("to rank {rank}, tag {tag}"),
            Detail::From(Some(rank), tag) => format!("from rank {rank}, tag {tag}"),
            Detail::From(None, tag) => format!("tag {tag}"),
        };
        let mut arguments = vec![detail, self.form.to_string()];
        arguments.extend(self.factor().map(|factor| format!("scaled by {factor}")));
        arguments.retain(|argument| !argument.is_empty());
        let mut text = self.title();
        if let Some(number) = number {
            text.insert_str(self.verb.name().len(), &format!(" #{number}"));
        }
        if !arguments.is_empty() {
            text += &format!(" ({})", arguments.join(", "));
        }
        if let Some(world) = self.labels.as_ref().and_then(|labels| labels.world.as_ref()) {
            text += &format!(" in {world}");
        }
        format!("{text} at {}", self.site)
    }

    /// The method, with its name and its table if it has them.
    pub fn title(&self) -> String {
        let name = self.name().map(|name| format!(" {name:?}")).unwrap_or_default();
        let table = self.table().map(|table| format!(" on table {table:?}")).unwrap_or_default();
        format!("{}{name}{table}", self.verb.name())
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

#[cfg(test)]
impl Signature {
    /// A call in the whole world, with no arguments to tell it by.
    #[track_caller]
    pub fn plain(verb: Verb) -> Signature {
        let (detail, form) = (Detail::None, Form::Nothing);
        Signature {
            verb,
            detail,
            form,
            site: Site::caller(),
            world: WorldId::WHOLE,
            variable: None,
            labels: None,
        }
    }
}
