//! Which thread calls MPI, and when.
//!
//! Handing a call to another thread costs many times what a small message does. So a thread that has
//! something to send takes the session and sends it, and the worker's thread polls while it waits. The
//! MPI thread polls when the worker's thread does not: while the trainer computes, and once a wait
//! has become long.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::commands::{Backoff, Command, Commands, Urgency};
use super::failure::abort_job;
use super::frame::ProcessReport;
use super::session::{Polled, Session};
use crate::engine::wake::ReadyQueue;
use crate::settings::nanos;

/// How long the worker's thread polls in vain before it sleeps, and how long while data is moving.
const POLL_TIME: Duration = Duration::from_micros(300);
const POLL_TIME_WHILE_MOVING: Duration = Duration::from_millis(100);
/// After this many polls it offers its core to others, since there may be more processes than cores.
const POLLS_PER_YIELD: u32 = 16;
/// A worker's thread that has polled this recently will probably poll again at once.
const NEAR_TIME: Duration = Duration::from_micros(100);
/// The coordinator is notified of a call that has waited from one to two ticks.
const TICK: Duration = Duration::from_millis(100);

pub(super) struct Poller {
    pub commands: Arc<Commands>,
    /// This is `None` before and after the run. Whoever holds the lock may call MPI.
    session: Mutex<Option<Session>>,
    start: Instant,
    /// The MPI thread leaves the polling to the worker's until then, in nanoseconds from the start.
    /// The two atomics only decide who polls and how often, so they order no other memory.
    worker_polls_until: AtomicU64,
    is_awaited: AtomicBool,
}

impl Poller {
    pub fn new(commands: Arc<Commands>) -> Poller {
        Poller {
            commands,
            session: Mutex::new(None),
            start: Instant::now(),
            worker_polls_until: AtomicU64::new(0),
            is_awaited: AtomicBool::new(false),
        }
    }

    pub fn begin(&self, session: Session) {
        *self.session.lock() = Some(session);
    }

    /// Carries the command out now, unless a thread holds the session, which may be this one. That
    /// thread then sees the command when it lets go.
    pub fn command(&self, command: Command) {
        self.commands.push(command);
        self.with_session(|_| ());
    }

    /// Carries out the waiting commands and `step`. Returns `None` if another thread holds the session,
    /// or if there is none.
    fn with_session<T>(&self, step: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let result = self.hold_session(step)?;
        while !self.commands.is_empty() && self.hold_session(|_| ()).is_some() {}
        Some(result)
    }

    fn hold_session<T>(&self, step: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let mut held = self.session.try_lock()?;
        let session = held.as_mut()?;
        let work = || {
            while let Some(command) = self.commands.pop() {
                session.execute(command);
            }
            step(session)
        };
        Some(catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| abort_job()))
    }

    /// Polls on the worker's thread until the worker has something to do, or the wait has become long.
    /// Says whether it has something to do.
    pub fn poll_for_news(&self, queue: &ReadyQueue) -> bool {
        // A worker that is always busy never polls, so it must not hold off the MPI thread.
        if queue.has_news() {
            return true;
        }
        self.worker_polls_until.store(u64::MAX, Relaxed);
        let mut idle_since = None;
        let mut polls = 0u32;
        while !queue.has_news() {
            let patience = match self.with_session(|session| session.poll(|| queue.has_news())) {
                Some(Polled::Busy) => {
                    idle_since = None;
                    continue;
                }
                Some(Polled::Moving) => POLL_TIME_WHILE_MOVING,
                Some(Polled::Idle | Polled::Over) => POLL_TIME,
                None => {
                    thread::yield_now();
                    POLL_TIME
                }
            };
            polls += 1;
            if polls.is_multiple_of(POLLS_PER_YIELD) {
                if idle_since.get_or_insert_with(Instant::now).elapsed() > patience {
                    self.worker_polls_until.store(0, Relaxed);
                    return false;
                }
                thread::yield_now();
            }
        }
        self.worker_polls_until.store(nanos(self.start.elapsed() + NEAR_TIME), Relaxed);
        true
    }

    /// The worker's thread goes to sleep until a call ends, or has woken.
    pub fn set_awaited(&self, is_awaited: bool) {
        self.is_awaited.store(is_awaited, Relaxed);
        if is_awaited {
            self.commands.wake_mpi_thread();
        }
    }

    /// The MPI thread's part in a run. Returns every process's report.
    pub fn poll_until_over(&self) -> Vec<ProcessReport> {
        let mut backoff = Backoff::default();
        let mut next_tick = TICK;
        loop {
            let now = self.start.elapsed();
            if now >= next_tick && self.with_session(Session::tick).is_some() {
                next_tick = now + TICK;
            }
            let worker_polls = nanos(now) < self.worker_polls_until.load(Relaxed);
            let poll = |session: &mut Session| session.poll(|| false);
            let urgency = match (!worker_polls).then(|| self.with_session(poll)).flatten() {
                Some(Polled::Over) => break,
                Some(Polled::Busy) => {
                    backoff = Backoff::default();
                    continue;
                }
                Some(Polled::Moving) => Urgency::Moving,
                _ if self.is_awaited.load(Relaxed) => Urgency::Awaited,
                _ => Urgency::Low,
            };
            if backoff.nap(urgency).is_some_and(|nap| self.commands.nap(nap)) {
                backoff = Backoff::default();
            }
        }
        self.session.lock().take().map(Session::into_reports).unwrap_or_default()
    }
}
