//! What a process's threads ask of its session, in the order in which they ask.

use std::collections::VecDeque;
use std::time::Duration;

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
