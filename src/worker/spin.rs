//! Notices a worker that busy-waits. Simulated time moves only when nobody can run, so a worker that
//! polls without a pause would keep what it polls for from ever happening.

use crate::settings::Nanos;

const MOST_POLLS: u32 = 100_000;
const MOST_STEPS: u32 = 1_000_000;

pub(super) enum Repetition {
    /// A call that a trainer might poll with: a read, a collective, or a receive that got nothing.
    Poll,
    /// So many sends, adds, delays or yields, which a trainer has better reasons to repeat.
    Steps(u32),
}

/// What a worker has done since time last moved.
#[derive(Default)]
pub(super) struct SpinCounter {
    instant: Nanos,
    polls: u32,
    steps: u32,
}

impl SpinCounter {
    /// Says what the worker has done too often, if anything.
    #[inline]
    pub fn count(&mut self, now: Nanos, repetition: Repetition) -> Option<&'static str> {
        if self.instant != now {
            *self = SpinCounter { instant: now, polls: 0, steps: 0 };
        }
        match repetition {
            Repetition::Poll => self.polls = self.polls.saturating_add(1),
            Repetition::Steps(steps) => self.steps = self.steps.saturating_add(steps),
        }
        if self.polls >= MOST_POLLS {
            return Some("made 100,000 calls");
        }
        (self.steps >= MOST_STEPS).then_some("sent, added or yielded 1,000,000 times")
    }
}
