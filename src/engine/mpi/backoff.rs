//! How long the MPI thread sleeps between polls.

use std::thread;
use std::time::{Duration, Instant};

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
