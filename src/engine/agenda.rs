//! Things that are due at given times, in the order of those times and then of their making.

use std::collections::BTreeMap;

use crate::protocol::Timer;
use crate::settings::Nanos;

pub(super) struct Agenda<T> {
    items: BTreeMap<Timer, T>,
    made: u64,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Agenda { items: BTreeMap::new(), made: 0 }
    }
}

impl<T> Agenda<T> {
    pub fn add(&mut self, at: Nanos, item: T) -> Timer {
        self.made += 1;
        self.items.insert(Timer(at, self.made), item);
        Timer(at, self.made)
    }

    /// An agenda whose timers differ from all those of one that is made by `default`.
    pub fn second() -> Self {
        Agenda { items: BTreeMap::new(), made: u64::MAX / 2 }
    }

    pub fn cancel(&mut self, timer: Timer) -> Option<T> {
        self.items.remove(&timer)
    }

    pub fn next_time(&self) -> Option<Nanos> {
        self.items.first_key_value().map(|(timer, _)| timer.0)
    }

    pub fn pop_due(&mut self, now: Nanos) -> Option<T> {
        self.items.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }
}
