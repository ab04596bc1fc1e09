//! The messages that have come to a worker, and the receives that wait for them.
//!
//! A message stays here until the trainer takes it, so that a dropped receive takes nothing.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::protocol::{CallId, Letter, WorldId};

/// The messages that a receive would take.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::worker) struct Receive {
    pub world: WorldId,
    pub tag: u32,
    pub from: Option<usize>,
}

/// A message's place in the order of arrival.
type Arrival = u64;

#[derive(Default)]
pub(in crate::worker) struct Inbox {
    arrived: Arrival,
    letters: BTreeMap<Arrival, Letter>,
    /// Each message that no receive holds, under both receives that would take it.
    free: BTreeSet<(Receive, Arrival)>,
    waiting: BTreeSet<(Receive, CallId)>,
    receives: FxHashMap<CallId, Receive>,
    /// The message that each receive holds for the trainer.
    held: BTreeMap<(Receive, CallId), Arrival>,
}

fn takers(letter: &Letter) -> [Receive; 2] {
    [Some(letter.from), None].map(|from| Receive { world: letter.world, tag: letter.tag, from })
}

fn first(set: &BTreeSet<(Receive, u64)>, receive: Receive) -> Option<u64> {
    set.range((receive, 0)..=(receive, u64::MAX)).next().map(|entry| entry.1)
}

impl Inbox {
    /// Returns the receive that now holds `letter`, if one was waiting.
    pub fn deliver(&mut self, letter: Letter) -> Option<CallId> {
        self.arrived += 1;
        self.letters.insert(self.arrived, letter);
        self.offer(self.arrived)
    }

    fn offer(&mut self, arrival: Arrival) -> Option<CallId> {
        let takers = takers(&self.letters[&arrival]);
        let Some(call) = takers.iter().filter_map(|&taker| first(&self.waiting, taker)).min()
        else {
            self.free.extend(takers.map(|taker| (taker, arrival)));
            return None;
        };
        let key = (self.receives[&call], call);
        self.waiting.remove(&key);
        self.held.insert(key, arrival);
        Some(call)
    }

    /// Says whether a message was there already.
    pub fn request(&mut self, call: CallId, receive: Receive) -> bool {
        self.receives.insert(call, receive);
        let Some(arrival) = first(&self.free, receive) else {
            return !self.waiting.insert((receive, call));
        };
        for taker in takers(&self.letters[&arrival]) {
            self.free.remove(&(taker, arrival));
        }
        self.held.insert((receive, call), arrival);
        true
    }

    pub fn take(&mut self, call: CallId) -> Option<Letter> {
        self.letters.remove(&self.held.remove(&(self.receives.remove(&call)?, call))?)
    }

    /// Withdraws a receive. Returns another that holds a message because of this, if any does.
    pub fn cancel(&mut self, call: CallId) -> Option<CallId> {
        let mut key = (self.receives.remove(&call)?, call);
        self.waiting.remove(&key);
        let mut freed = self.held.remove(&key)?;
        // Later receives get what they would have got without this one.
        while let Some(later) = self.next_to_prefer(freed, key.1) {
            key = later;
            freed = self.held.insert(later, freed).expect("it holds a message");
        }
        self.offer(freed)
    }

    /// The first receive after `call` that would take the `freed` message and holds a newer one.
    fn next_to_prefer(&self, freed: Arrival, call: CallId) -> Option<(Receive, CallId)> {
        let first = |taker| {
            self.held
                .range((taker, call)..=(taker, CallId::MAX))
                .find(|(_, own)| **own > freed)
                .map(|(&key, _)| key)
        };
        takers(&self.letters[&freed]).into_iter().filter_map(first).min_by_key(|key| key.1)
    }

    /// Withdraws all receives.
    pub fn cancel_all(&mut self) {
        self.waiting.clear();
        self.receives.clear();
        for arrival in std::mem::take(&mut self.held).into_values() {
            self.offer(arrival);
        }
    }

    /// Those that the trainer has not taken, in order of arrival.
    pub fn letters(&self) -> impl Iterator<Item = &Letter> {
        self.letters.values()
    }

    /// Throws away the messages that no receive holds.
    pub fn discard_free(&mut self) {
        for (_, arrival) in std::mem::take(&mut self.free) {
            self.letters.remove(&arrival);
        }
    }
}
