//! What a process's threads ask of its session, in the order in which they ask, and how long the MPI
//! thread sleeps when they ask nothing.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::frame::ProcessReport;
use crate::payload::Parcel;
use crate::protocol::Join;

pub(super) enum Command {
    /// A frame that keeps the run from counting as deadlocked while it is on its way.
    SendCounted(usize, Parcel),
    Send(usize, Parcel),
    Join(Box<Join>),
    /// This process's worker has retired.
    Retire,
    Report(Box<ProcessReport>),
}

/// The queue of commands, and the means to wake the MPI thread for them. Those that come after the
/// run's end stay in the queue, which does no harm.
#[derive(Default)]
pub(super) struct Commands {
    queue: Mutex<VecDeque<Command>>,
    is_wanted: Mutex<bool>,
    wanted: Condvar,
}

impl Commands {
    pub fn push(&self, command: Command) {
        self.queue.lock().push_back(command);
    }

    pub fn pop(&self) -> Option<Command> {
        self.queue.lock().pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.lock().is_empty()
    }

    pub fn wake_mpi_thread(&self) {
        *self.is_wanted.lock() = true;
        self.wanted.notify_one();
    }

    /// Puts the MPI thread to sleep for `time`, or until it is woken. Returns whether it was woken.
    pub fn nap(&self, time: Duration) -> bool {
        let mut is_wanted = self.is_wanted.lock();
        if !*is_wanted {
            self.wanted.wait_for(&mut is_wanted, time);
        }
        std::mem::take(&mut is_wanted)
    }
}

/// What a late poll would hold up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    /// It would hold up nothing that this process knows of, and the trainer may need the core.
    Low,
    /// The worker sleeps until a call ends.
    Awaited,
    /// A long message is under way, and may move only while its sender and its receiver are in MPI.
    Moving,
}

/// MPI has no wait that leaves the CPU free, so the thread polls, less often the longer it is
/// idle.
#[derive(Default)]
pub(super) struct Backoff(Option<Instant>);

impl Backoff {
    const SPIN: Duration = Duration::from_micros(200);
    const SPIN_WHILE_MOVING: Duration = Duration::from_millis(100);
    const LONGEST_NAP: Duration = Duration::from_millis(1);

    /// Returns how long to sleep. Soon after the last activity it only yields, and returns `None`.
    pub fn nap(&mut self, urgency: Urgency) -> Option<Duration> {
        let idle = self.0.get_or_insert_with(Instant::now).elapsed();
        if idle < if urgency == Urgency::Moving { Self::SPIN_WHILE_MOVING } else { Self::SPIN } {
            thread::yield_now();
            return None;
        }
        Some(match urgency {
            Urgency::Low => (idle / 8).min(Self::LONGEST_NAP),
            Urgency::Awaited => (idle / 128).min(Self::LONGEST_NAP),
            Urgency::Moving => Self::SPIN,
        })
    }
}
