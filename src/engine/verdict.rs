//! Whether a run is over, and the first cause if it failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::diagnosis::{self, Status};
use crate::error::{Error, Result};
use crate::settings::Nanos;
use crate::worker::WorkerReport;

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
    Error(#[cfg_attr(feature = "mpi", serde(with = "diagnosis::sent"))] Error),
    /// This and the next are put into words once the workers have stopped and said where they stand.
    Deadlock(Nanos),
    TimeLimit(Nanos),
}

impl Verdict {
    pub fn new(workers: usize) -> Verdict {
        Verdict {
            has_failed: Arc::default(),
            restarts: false.into(),
            unretired: workers.into(),
            cause: Mutex::new(None),
        }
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

    pub fn result(&self, workers: &[WorkerReport], now: Nanos) -> Result<()> {
        self.take_cause().map_or(Ok(()), |cause| Err(cause.into_error(workers, now)))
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
