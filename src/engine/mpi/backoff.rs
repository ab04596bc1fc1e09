//! How the MPI thread waits.

use std::thread;
use std::time::{Duration, Instant};

/// MPI has no wait that leaves the processor free, so the thread polls, less often the longer it is
/// idle.
#[derive(Default)]
pub(super) struct Backoff(Option<Instant>);

impl Backoff {
    const SPIN: Duration = Duration::from_micros(200);
    /// A long message may move only while its sender is in MPI.
    const SPIN_WHILE_SENDING: Duration = Duration::from_millis(100);
    const LONGEST_NAP: Duration = Duration::from_millis(2);

    /// How long to sleep; at first it only yields.
    pub fn nap(&mut self, is_sending: bool) -> Option<Duration> {
        let idle = self.0.get_or_insert_with(Instant::now).elapsed();
        if idle < if is_sending { Self::SPIN_WHILE_SENDING } else { Self::SPIN } {
            thread::yield_now();
            return None;
        }
        Some((idle / 8).min(if is_sending { Self::SPIN } else { Self::LONGEST_NAP }))
    }
}
