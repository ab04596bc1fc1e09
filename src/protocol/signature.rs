//! How the trainer wrote a call, without its data. Workers and replays are compared by it, and
//! diagnoses and timelines print it.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::ids::WorldId;
use super::verb::Verb;
use super::world::World;
use crate::error::Error;
use crate::number::Op;
use crate::payload::{Form, Note};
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

    pub fn order_keys(&self) -> Option<[u64; 2]> {
        self.labels.as_ref()?.order_keys
    }

    pub fn timed_as(&self) -> Option<&TimedAs> {
        self.labels.as_ref()?.timed_as.as_ref()
    }

    /// Whether a planned crash counts it, and can strike at it.
    pub fn is_crash_point(&self) -> bool {
        self.labels.as_ref().and_then(|labels| labels.is_crash_point).unwrap_or(self.verb.is_call())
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

    /// The root of a collective, or rank 0 if it has none.
    #[inline]
    pub fn root(&self) -> usize {
        if let Detail::Root(root) | Detail::OpAndRoot(_, root) = self.detail { root } else { 0 }
    }

    pub fn op(&self) -> Option<Op> {
        if let Detail::Op(op) | Detail::OpAndRoot(op, _) = self.detail { Some(op) } else { None }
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

const MOST_RANGES: usize = 4;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Labels {
    pub name: Option<Arc<str>>,
    pub scale: Option<f64>,
    pub is_crash_point: Option<bool>,
    /// What `ordered_by` has given for the call's line and its variable.
    pub order_keys: Option<[u64; 2]>,
    /// `None` for the world that the trainer was given.
    pub world: Option<NamedWorld>,
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub note: Note,
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub timed_as: Option<TimedAs>,
}

/// The collective whose time a call takes in the simulator, in place of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TimedAs {
    pub members: Arc<[usize]>,
    pub bytes: u64,
}

/// Notes are not compared.
impl PartialEq for Labels {
    fn eq(&self, other: &Labels) -> bool {
        (&self.name, self.scale, &self.world) == (&other.name, other.scale, &other.world)
            && self.order_keys == other.order_keys
            && self.timed_as == other.timed_as
    }
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct NamedWorld {
    pub name: Option<Arc<str>>,
    pub world: World,
}

impl fmt::Display for NamedWorld {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut members = Vec::from_iter(self.world.members().map(|member| member.index()));
        members.sort_unstable();
        match &self.name {
            Some(name) => write!(f, "the world {name:?} of {}", ranks(&members)),
            None => write!(f, "the world of {}", ranks(&members)),
        }
    }
}

/// `rank 3`, `ranks 0-2, 5` or `ranks 0, 2, 4, 6 and 46 more`, of ranks in rising order.
pub(crate) fn ranks(ranks: &[usize]) -> String {
    let ranges: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).take(MOST_RANGES).collect();
    let spelled = ranges.iter().map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let list = spelled.collect::<Vec<_>>().join(", ");
    match ranks.len() - ranges.iter().map(|range| range.len()).sum::<usize>() {
        0 => format!("{noun} {list}"),
        more => format!("{noun} {list} and {more} more"),
    }
}

#[cfg(test)]
mod tests {

    use super::ranks;

    #[test]
    fn ranks_are_grouped_and_cut() {
        assert_eq!(ranks(&[3]), "rank 3");
        assert_eq!(ranks(&[0, 1, 2, 5]), "ranks 0-2, 5");
        let even: Vec<_> = (0..100).step_by(2).collect();
        assert_eq!(ranks(&even), "ranks 0, 2, 4, 6 and 46 more");
    }
}
