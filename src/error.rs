//! The one error type, and the kinds of failure that it tells apart.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::diagnosis::Diagnosis;

/// The result of a call, a trainer or a run.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in words that name the rank, the call and the trainer's line.
///
/// `Debug` prints what `Display` does, so that `?` in a test or in `main` reads well.
#[derive(Clone)]
pub struct Error(Box<Details>);

/// Boxed, so that a `Result` is small when it is `Ok`.
#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    message: String,
    /// What `explore` says after the message.
    schedule: Option<String>,
    diagnosis: Option<Arc<Diagnosis>>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting makes no sense. A call that returns this has changed nothing.
    InvalidInput,
    /// Too many workers or shards, or a table, a result or a thread that the system refuses.
    Limit,
    /// An exact integer total does not fit its output type.
    Overflow,
    /// Workers disagree on a call, or a restarted worker does not repeat its calls.
    Mismatch,
    /// No worker can go on.
    Deadlock,
    /// Workers, or runs, that should hold the same bits do not.
    Diverged,
    /// A NaN or an infinity went into a table or a reduction, or came out of one.
    NotFinite,
    /// The trainer, its computation or a check panicked.
    Panic,
    /// The simulation passed its time limit, or would never end.
    TimeLimit,
    /// A checkpoint cannot be written, read or resumed.
    Checkpoint,
    /// A trace cannot be written, or the trainer returned a [`std::io::Error`].
    Io,
    /// The trainer's own error, from [`Error::other`].
    Other,
    /// Under [`Recovery::Regroup`](crate::Recovery::Regroup), a worker that the call needs has
    /// crashed. The call has changed nothing, and the trainer may go on.
    WorkerLost,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For a failure that [`explore`](crate::Cluster::explore) has found, the last lines of the
    /// message: what the schedule did, and how to repeat it. A binding to another language can put
    /// them under a diagnosis in that language's terms.
    pub fn schedule(&self) -> Option<&str> {
        self.0.schedule.as_deref()
    }

    /// Wraps a trainer's own error, which stays reachable through `source`.
    ///
    /// ```
    /// # use trainyard::{Error, ErrorKind};
    /// let error = "ten".parse::<u32>().map_err(Error::other).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::Other);
    /// ```
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::wrapping(ErrorKind::Other, error.into())
    }

    /// The same error as one of another kind, for a binding whose own checks find such a failure.
    #[must_use]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// The failure as data, if it has ended a run or a search. A call that is refused has none.
    pub fn diagnosis(&self) -> Option<&Diagnosis> {
        self.0.diagnosis.as_deref()
    }

    /// Adds to the diagnosis.
    pub(crate) fn diagnosed(mut self, change: impl FnOnce(&mut Diagnosis)) -> Error {
        change(Arc::make_mut(self.0.diagnosis.get_or_insert_default()));
        self
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        let details =
            Details { kind, rank: None, message, schedule: None, diagnosis: None, source: None };
        Self(Box::new(details))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    fn wrapping(kind: ErrorKind, source: Box<dyn std::error::Error + Send + Sync>) -> Self {
        let mut error = Self::new(kind, source.to_string());
        error.0.source = Some(source.into());
        error
    }

    pub(crate) fn caused_by(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Names the worker that met the error, unless one is named already.
    pub(crate) fn on_rank(mut self, rank: usize) -> Self {
        self.0.rank.get_or_insert(rank);
        self
    }

    pub(crate) fn under_schedule(mut self, schedule: String) -> Self {
        self.0.schedule = Some(schedule);
        self
    }

    /// Rewrites the message, and keeps the kind, the rank and the source.
    pub(crate) fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        self.0.message = reword(&self.0.message);
        self
    }

    /// Whether this error only refuses one call, so that the trainer may handle it and go on.
    pub(crate) fn is_refusal(&self) -> bool {
        use ErrorKind::{InvalidInput, Limit, Overflow, WorkerLost};
        matches!(self.kind(), InvalidInput | Limit | Overflow | WorkerLost)
    }
}

/// Refuses the input unless the condition `holds`. The reason is worded only if it does not.
pub(crate) fn require(holds: bool, why: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(why())) }
}

/// The text of a caught panic.
pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(owned).unwrap_or("(its payload is not text)")
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rank) = self.0.rank {
            write!(f, "rank {rank}: ")?;
        }
        f.write_str(&self.0.message)?;
        self.0.schedule.as_ref().map_or(Ok(()), |schedule| write!(f, "\n{schedule}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::wrapping(ErrorKind::Io, error.into())
    }
}

impl From<ndarray::ShapeError> for Error {
    fn from(error: ndarray::ShapeError) -> Self {
        Self::wrapping(ErrorKind::InvalidInput, error.into())
    }
}

/// For a trainer that returns `anyhow::Result`. An [`Error`] within keeps its kind, under whatever
/// context has been added to it.
///
/// ```
/// use anyhow::Context;
/// use trainyard::{Cluster, ErrorKind, Worker};
///
/// async fn trainer(w: Worker) -> anyhow::Result<()> {
///     let root: usize = "7".parse()?;
///     w.broadcast(&mut 0.0f32, root).await.context("sharing the rate")
/// }
///
/// let error = Cluster::simulated(2).run(async |w| Ok(trainer(w).await?)).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::InvalidInput);
/// assert!(error.to_string().contains("sharing the rate: broadcast"));
/// ```
#[cfg(feature = "anyhow")]
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        if let Some(own) = error.chain().find_map(|cause| cause.downcast_ref::<Error>()) {
            let above = error.chain().take_while(|cause| !cause.is::<Error>());
            let context: String = above.map(|cause| format!("{cause}: ")).collect();
            return own.clone().reworded(|message| context + message);
        }
        let is_io = error.is::<std::io::Error>();
        let message = format!("{error:#}");
        let kind = if is_io { ErrorKind::Io } else { ErrorKind::Other };
        Self::wrapping(kind, error.into()).reworded(|_| message)
    }
}

/// Serialises an error for another process, with `#[serde(with)]`. The source cannot be
/// serialised and is left out. Of the diagnosis only the disputed calls go, and each process adds the rest.
#[cfg(feature = "mpi")]
pub(crate) mod sent {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Error;

    pub fn serialize<S: Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
        let disputed = error.diagnosis().map(|diagnosis| &diagnosis.disputed);
        (error.0.kind, error.0.rank, &error.0.message, disputed).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Error, D::Error> {
        let (kind, rank, message, disputed): (_, _, String, _) =
            Deserialize::deserialize(deserializer)?;
        let mut error = Error::new(kind, message);
        error.0.rank = rank;
        let Some(disputed) = disputed else { return Ok(error) };
        Ok(error.diagnosed(|diagnosis| diagnosis.disputed = disputed))
    }
}
