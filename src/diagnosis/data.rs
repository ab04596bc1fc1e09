//! A failure as data, which a binding to another language puts into that language's words.

use std::fmt;
use std::time::Duration;

use crate::payload::Note;
use crate::protocol::Signature;
use crate::settings::Crash;

/// What [`Error::diagnosis`](crate::Error::diagnosis) gives: the ranks, calls and lines behind the message.
///
/// ```
/// use trainyard::{Cluster, ErrorKind};
///
/// let hang = Cluster::simulated(2).run(async |w| match w.rank() {
///     0 => w.barrier().await,
///     _ => Ok(()),
/// });
/// let error = hang.unwrap_err();
/// let ranks = &error.diagnosis().unwrap().ranks;
/// assert_eq!(error.kind(), ErrorKind::Deadlock);
/// assert_eq!((ranks[0].awaited[0].method(), ranks[1].has_returned), ("barrier", true));
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Diagnosis {
    /// When the run stopped.
    pub time: Duration,
    /// Where each worker stood then, in rank order. It is empty if the runs of a search differ.
    pub ranks: Vec<RankStatus>,
    /// The calls that do not agree, each with its rank in the whole run. For a collective these are its
    /// members', with `None` for one that has not come. For `check_determinism` they are the first
    /// that differ, one from each run, with `None` if a run has made no further call.
    pub disputed: Vec<(usize, Option<CallInfo>)>,
    /// Where two runs of a search differ, if not in their calls.
    pub difference: Option<Difference>,
    /// The crash of `crash_everywhere` that the failure needs, and its call unless it is at the return.
    pub crash: Option<(Crash, Option<CallInfo>)>,
    /// A planned crash that never fired, and the number of calls that its rank made.
    pub unfired: Option<(Crash, u64)>,
    /// A planned outage that no traffic met, by its place among those that the cluster was given.
    pub unmet_outage: Option<usize>,
}

/// Where one worker stood when the run stopped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankStatus {
    /// Whether its trainer had returned.
    pub has_returned: bool,
    /// The calls and delays that its trainer was waiting for, oldest first.
    pub awaited: Vec<CallInfo>,
    /// The collectives that it had joined, in all worlds.
    pub collectives: u64,
    /// The oldest message that it had not received: the sender's rank in their world, and its `send`.
    pub unreceived: Option<(usize, CallInfo)>,
}

/// One call of a trainer. `Display` gives it as the library's messages do.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub struct CallInfo {
    pub(crate) signature: Signature,
    pub(crate) number: Option<u64>,
}

/// The first thing in which two runs differ.
#[derive(Clone, Debug)]
pub struct Difference {
    /// Such as `the output of rank 2`.
    pub place: String,
    /// What each run has there.
    pub values: [String; 2],
}

impl CallInfo {
    pub(crate) fn new(signature: &Signature, number: Option<u64>) -> CallInfo {
        CallInfo { signature: signature.clone(), number }
    }

    /// The method that the trainer called, such as `allreduce`.
    pub fn method(&self) -> &'static str {
        self.signature.verb.name()
    }

    /// The name from [`Worker::named`](crate::Worker::named).
    pub fn name(&self) -> Option<&str> {
        self.signature.name().map(|name| &**name)
    }

    /// The file and the line. A message from a checkpoint has no line.
    pub fn place(&self) -> (&str, Option<u32>) {
        self.signature.site.line()
    }

    /// For a collective that is unfinished, its place among those of its world, from 0.
    pub fn number(&self) -> Option<u64> {
        self.number
    }

    /// The value that was given to [`Worker::noted`](crate::Worker::noted), if it is of this type.
    pub fn note<T: 'static>(&self) -> Option<&T> {
        Note::get(&self.signature.labels.as_ref()?.note)
    }
}

impl fmt::Display for CallInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.signature.numbered(self.number))
    }
}
