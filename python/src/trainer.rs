//! The trainer that acts for one Python process.
//!
//! It lets the process run until that has to wait, starts the calls that the process has made
//! meanwhile, and awaits one of those that it waits for. The simulator's only thread is blocked
//! while the process runs, so simulated time stands still, and only one rank runs at a time.

use std::collections::HashMap;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{Either, LocalBoxFuture, select};
use futures_util::stream::{AbortHandle, Abortable, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use pyo3::prelude::*;
use trainyard::binding::Note;
use trainyard::{ErrorKind, Result, Worker};

use crate::calls::{Call, CallId, Outcome, Signal, Worlds};
use crate::failure::{Description, in_python};
use crate::memory::MemoryFile;

/// What a rank hands over with: `Turn` in `_protocol.py`.
#[derive(FromPyObject)]
struct Turn {
    calls: Vec<Description>,
    cancelled: Vec<CallId>,
    /// The rank goes on when any one of these has finished, or at once if there are none.
    awaited: Vec<CallId>,
    /// Once the signal has fired, the rank also goes on at this time.
    alarm: Option<(Py<Signal>, f64)>,
}

/// `job` is a `Job` of `_host/job.py`. Gives what the rank has returned.
pub async fn act_for_rank(job: &Py<PyAny>, w: Worker) -> Result<Py<PyAny>> {
    let attempt = in_python(|py| job.call_method1(py, "attempt", (w.restarts(),)))?;
    let memory = in_python(|py| Ok(attempt.getattr(py, "memory")?.extract(py)?))?;
    let running: Option<Vec<usize>> = in_python(|py| attempt.getattr(py, "running")?.extract(py))?;
    let worlds = match running {
        None => Worlds::new(&w),
        Some(running) if running.contains(&w.rank()) => Worlds::of_some(&w, &running).await?,
        // A twin has no process and no output.
        Some(_) => return in_python(|py| Ok(py.None())),
    };
    let mut trainer = Trainer {
        process: Process { attempt, rank: w.rank(), has_returned: false },
        memory,
        worlds: &worlds,
        unfinished: FuturesUnordered::new(),
        cancellers: HashMap::new(),
    };
    let result = trainer.run(&w).await;
    if let Err(error) = &result {
        // A rank may fail because another is dead, as when its timeout passes. That belongs to the
        // first failure, whose restart drops this trainer.
        if error.kind() == ErrorKind::Other && trainer.process.is_restart_due()? {
            trainer.process.call("kill")?;
            return pending().await;
        }
        // The diagnosis is to show this rank's calls, which a return would drop first.
        w.fail(error.clone());
    }
    result
}

/// A call that is cancelled ends with `None`.
type EndedCall = (CallId, Description, Option<Result<Outcome>>);

struct Trainer<'a> {
    process: Process,
    memory: Py<MemoryFile>,
    worlds: &'a Worlds,
    unfinished: FuturesUnordered<LocalBoxFuture<'a, EndedCall>>,
    cancellers: HashMap<CallId, AbortHandle>,
}

impl Trainer<'_> {
    async fn run(&mut self, w: &Worker) -> Result<Py<PyAny>> {
        let mut finished = Vec::new();
        while let Some(turn) = self.process.resume(w.now().as_secs_f64(), finished)? {
            for description in turn.calls {
                self.start(description)?;
            }
            for id in &turn.cancelled {
                if let Some(canceller) = self.cancellers.get(id) {
                    canceller.abort();
                }
            }
            self.process.call("check_progress")?;
            finished = self.wait_for_any(&turn.awaited, ring(w, turn.alarm)).await?;
        }
        self.process.has_returned = true;
        self.process.call("output")
    }

    fn start(&mut self, description: Description) -> Result<()> {
        let call: Call = in_python(|py| description.extract(py))?;
        let note = Note::new(Python::attach(|py| description.clone_ref(py)));
        let id = call.id;
        let (canceller, registration) = AbortHandle::new_pair();
        self.cancellers.insert(id, canceller);
        let outcome = call.start(note, self.worlds, self.memory.get())?;
        let outcome = Abortable::new(outcome, registration);
        self.unfinished.push(outcome.map(move |end| (id, description, end.ok())).boxed_local());
        Ok(())
    }

    /// Gives all calls that have finished by then, or by the end of the `alarm`.
    async fn wait_for_any(
        &mut self,
        awaited: &[CallId],
        alarm: impl Future<Output = ()>,
    ) -> Result<Vec<(Description, Outcome)>> {
        let mut finished = Vec::new();
        if awaited.is_empty() {
            let_a_crash_happen().await;
            return Ok(finished);
        }
        let mut alarm = pin!(alarm);
        while let Either::Left((Some((id, description, outcome)), _)) =
            select(self.unfinished.next(), alarm.as_mut()).await
        {
            self.cancellers.remove(&id);
            let Some(outcome) = outcome else { continue };
            finished.push((description, outcome?));
            if awaited.contains(&id) {
                break;
            }
        }
        Ok(finished)
    }
}

/// The timer is set only at the signal, since the simulator sees no deadlock while one is running.
async fn ring(w: &Worker, alarm: Option<(Py<Signal>, f64)>) {
    let Some((signal, time)) = alarm else { return pending().await };
    signal.get().fired().await;
    let time = Duration::try_from_secs_f64(time).unwrap_or(Duration::MAX);
    w.named("timeout").crash_point(false).sleep(time.saturating_sub(w.now())).await;
}

/// A trainer that has crashed at a call is dropped only when it next yields. Without this, its
/// process would run on, and could write files.
async fn let_a_crash_happen() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// A rank's process. A crash drops the trainer, and that kills the process.
struct Process {
    /// `Attempt` in `_host/attempt.py`.
    attempt: Py<PyAny>,
    rank: usize,
    has_returned: bool,
}

impl Process {
    /// Gives `None` once the rank has returned.
    fn resume(&self, now: f64, finished: Vec<(Description, Outcome)>) -> Result<Option<Turn>> {
        in_python(|py| {
            self.attempt.call_method1(py, "resume", (self.rank, now, finished))?.extract(py)
        })
    }

    fn is_restart_due(&self) -> Result<bool> {
        in_python(|py| self.attempt.getattr(py, "is_restart_due")?.extract(py))
    }

    fn call(&self, method: &str) -> Result<Py<PyAny>> {
        in_python(|py| self.attempt.call_method1(py, method, (self.rank,)))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.has_returned {
            // If this fails, the process is still killed at the end of its attempt.
            let _ = self.call("kill");
        }
    }
}
