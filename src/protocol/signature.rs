//! What a call is, without its data: all that agreement and diagnoses look at.

use std::borrow::Cow;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use crate::error::Error;
use crate::number::Op;
use crate::payload::Form;
use crate::settings::TableSpec;

/// A place in the trainer's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    file: Cow<'static, str>,
    line: u32,
    column: u32,
}

impl Site {
    #[track_caller]
    pub fn caller() -> Site {
        let location = Location::caller();
        Site { file: location.file().into(), line: location.line(), column: location.column() }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

macro_rules! verbs {
    ($($verb:ident $name:literal)*) => {
        /// The kind of a call or a delay.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// Whether the worker's earlier adds must have arrived before it joins.
    pub fn is_fence(self) -> bool {
        matches!(self, Verb::Barrier)
    }
}

/// The argument that tells calls of one kind apart.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Detail {
    None,
    Op(Op),
    Root(usize),
    Table(Arc<str>),
    Settings(Arc<TableSpec>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Signature {
    pub verb: Verb,
    pub detail: Detail,
    pub form: Form,
    pub site: Site,
}

impl Signature {
    #[track_caller]
    pub fn new(verb: Verb, detail: Detail, form: Form) -> Signature {
        Signature { verb, detail, form, site: Site::caller() }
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
        format!("{text} at {}", self.site)
    }

    fn title(&self) -> String {
        let verb = self.verb.name();
        match &self.detail {
            Detail::Table(name) => format!("{verb} on table {name:?}"),
            Detail::Settings(spec) => format!("{verb} on table {:?}", spec.name),
            _ => verb.to_owned(),
        }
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
