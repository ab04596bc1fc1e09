//! The record of what a trainer started and saw, in order, from which a restart is replayed.
//!
//! It has two parts. The *set-up* ends when the trainer takes the reply to its first
//! `load_checkpoint`, and is kept for the whole run. The *round* is all since then or since the last
//! checkpoint.

use crate::protocol::{CallId, Reply, Signature, Site};

#[derive(Default)]
pub(super) struct Log {
    /// In the order in which they were started.
    pub entries: Vec<LogEntry>,
    pub events: Vec<LogEvent>,
    /// The numbers of entries and of events in the set-up, once it has ended.
    pub set_up: Option<(usize, usize)>,
    /// How many rounds have begun.
    pub rounds: u64,
    /// If the round began at a checkpoint: where each delay was started that was unfinished then.
    pub carried: Option<Vec<Site>>,
}

/// A call or a delay.
pub(super) struct LogEntry {
    pub signature: Signature,
    /// Kept for calls only. A delay is done again.
    pub reply: Option<Reply>,
    pub ending: Ending,
    /// Its id in the latest incarnation that started it.
    pub id: CallId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    /// The trainer has not taken its reply. Say that it raced a receive against a sleep, and the message
    /// won: a replay must not let the sleep end first. So this one waits until the log has run out.
    Untaken,
    /// The trainer took its reply when the log had so many entries.
    Taken { entries: usize },
    /// It belongs to the set-up and was taken in a round that is gone, so it ends when it is ready.
    Unordered,
}

/// Each holds the index of an entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LogEvent {
    /// The trainer made this call. The starts of delays are no events.
    Made(usize),
    /// The reply was released, which woke whatever awaited it. Even this is repeated, since a
    /// combinator such as `FuturesUnordered` polls in the order of its wake-ups.
    Released(usize),
    Taken(usize),
}

impl Log {
    /// Returns the entry's index.
    pub fn add(&mut self, signature: Signature, id: CallId) -> usize {
        let index = self.entries.len();
        if signature.verb.is_call() {
            self.events.push(LogEvent::Made(index));
        }
        self.entries.push(LogEntry { signature, reply: None, ending: Ending::Untaken, id });
        index
    }

    pub fn note_release(&mut self, index: usize) {
        if self.entries[index].ending == Ending::Untaken {
            self.events.push(LogEvent::Released(index));
        }
    }

    pub fn note_take(&mut self, index: usize) {
        if self.entries[index].ending == Ending::Untaken {
            self.entries[index].ending = Ending::Taken { entries: self.entries.len() };
            self.events.push(LogEvent::Taken(index));
        }
    }

    pub fn end_set_up(&mut self) {
        if self.set_up.is_none() {
            self.set_up = Some((self.entries.len(), self.events.len()));
            self.rounds += 1;
        }
    }

    pub fn is_of_round(&self, index: usize) -> bool {
        self.set_up.is_some_and(|(entries, _)| index >= entries)
    }

    /// The trainer has taken a checkpoint, so the round will never be replayed.
    pub fn end_round(&mut self, carried: Vec<Site>) {
        let Some((entries, events)) = self.set_up else { return };
        self.carried = Some(carried);
        self.rounds += 1;
        self.entries.truncate(entries);
        for event in self.events.drain(events..) {
            if let LogEvent::Taken(index) = event
                && let Some(entry) = self.entries.get_mut(index)
            {
                entry.ending = Ending::Unordered;
            }
        }
    }
}
