//! How a run ends: whether it is over, the first cause if it failed, and what an engine gives back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::directory::Directory;
use crate::diagnosis::{self, Status};
use crate::error::Error;
use crate::network::LinkUsage;
use crate::observe::{JournalEntry, ShardTrack};
use crate::protocol::{Host, TableValues};
use crate::settings::{Fault, Nanos};
use crate::worker::WorkerReport;

#[derive(Default)]
pub(super) struct Verdict {
    /// A restart of the job stops its attempt as a failure does.
    pub has_failed: Arc<AtomicBool>,
    restarts: AtomicBool,
    unretired: AtomicUsize,
    cause: Mutex<Option<Cause>>,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(super) enum Cause {
    Error(#[cfg_attr(feature = "mpi", serde(with = "crate::error::sent"))] Error),
    /// This and the next are put into words once the workers have stopped and said where they stand.
    Deadlock(Nanos),
    TimeLimit(Nanos),
}

impl Verdict {
    pub fn new(workers: usize) -> Verdict {
        Verdict { unretired: workers.into(), ..Verdict::default() }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::SeqCst)
    }

    pub fn have_all_retired(&self) -> bool {
        self.unretired.load(Ordering::SeqCst) == 0
    }

    pub fn is_over(&self) -> bool {
        self.has_failed() || self.have_all_retired()
    }

    pub fn retire(&self) {
        self.unretired.fetch_sub(1, Ordering::SeqCst);
    }

    pub fn suspect(&self, error: Error) {
        let mut cause = self.cause.lock();
        if !self.has_failed() {
            *cause = Some(Cause::Error(error));
        }
    }

    /// The cause is logged now, as a trainer that never awaits again would keep `run` from
    /// returning.
    pub fn fail(&self, cause: Cause, now: Nanos) {
        let mut first = self.cause.lock();
        if !self.has_failed.swap(true, Ordering::SeqCst)
            && let Cause::Error(error) = first.get_or_insert(cause)
        {
            log(error, now);
        }
    }

    /// A mismatch that is already suspected still fails the run.
    pub fn restart(&self) {
        let cause = self.cause.lock();
        if !self.has_failed() {
            self.restarts.store(cause.is_none(), Ordering::SeqCst);
            self.has_failed.store(true, Ordering::SeqCst);
        }
    }

    pub fn restarts(&self) -> bool {
        self.restarts.load(Ordering::SeqCst)
    }

    /// Stops the run for a cause that another process knows.
    #[cfg(feature = "mpi")]
    pub fn stop(&self) {
        self.has_failed.store(true, Ordering::SeqCst);
    }

    pub fn take_cause(&self) -> Option<Cause> {
        self.cause.lock().take()
    }

    /// Ends an attempt in one process, whose `workers` have stopped.
    pub fn conclude(
        &self,
        workers: Vec<WorkerReport>,
        directory: &Directory,
        host: &dyn Host,
    ) -> RunOutput {
        let (tables, shards) = directory.close(host);
        let restarts_at = self.restarts().then(|| host.now());
        let failure = self.take_cause().map(|cause| cause.into_error(&workers, host.now()));
        RunOutput { failure, workers, restarts_at, tables, shards, ..RunOutput::default() }
    }
}

impl Cause {
    /// The `workers` have stopped `now`.
    pub fn into_error(self, workers: &[WorkerReport], now: Nanos) -> Error {
        let statuses = Vec::from_iter(workers.iter().map(|worker| &worker.status));
        let logged = |error: Error, at| {
            log(&error, at);
            (error, at)
        };
        let (error, at) = match self {
            Cause::Error(error) => (error, now),
            Cause::Deadlock(at) => logged(diagnosis::deadlock(at, &statuses), at),
            Cause::TimeLimit(limit) => logged(diagnosis::time_limit(limit, &statuses), limit),
        };
        error.diagnosed(|diagnosis| {
            diagnosis.time = Duration::from_nanos(at);
            diagnosis.ranks = statuses.into_iter().map(Status::public).collect();
        })
    }
}

fn log(error: &Error, at: Nanos) {
    let time = Duration::from_nanos(at);
    tracing::error!(target: "trainyard", parent: None, ?time, "{error}");
}

#[derive(Default)]
pub(crate) struct RunOutput {
    pub failure: Option<Error>,
    /// In rank order.
    pub workers: Vec<WorkerReport>,
    /// Those that crashed for good in an earlier attempt of the job.
    pub departed: Vec<WorkerReport>,
    /// If this is only the end of an attempt: when that was.
    pub restarts_at: Option<Nanos>,
    pub tables: Vec<TableValues>,
    pub shards: Vec<ShardTrack>,
    pub links: Vec<LinkUsage>,
    pub journal: Vec<JournalEntry>,
    /// The planned outages that no traffic met, by their place in the settings.
    pub unmet_outages: Vec<usize>,
    /// Those that the schedule drew, if it was to record them.
    pub faults: Vec<Fault>,
}
