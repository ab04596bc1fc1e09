//! Things that are due at given times, in the order of those times and then of their adding.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use slab::Slab;

use crate::settings::Nanos;

pub(super) struct TimerQueue<T> {
    /// It may hold keys that were cancelled, but never at the top.
    keys: BinaryHeap<Reverse<TimerKey>>,
    /// Each with the number of its key.
    items: Slab<(u64, T)>,
    added: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TimerKey {
    pub time: Nanos,
    number: u64,
    slot: usize,
}

impl<T> Default for TimerQueue<T> {
    fn default() -> Self {
        TimerQueue { keys: BinaryHeap::new(), items: Slab::new(), added: 0 }
    }
}

fn is_live<T>(items: &Slab<(u64, T)>, key: TimerKey) -> bool {
    items.get(key.slot).is_some_and(|(number, _)| *number == key.number)
}

impl<T> TimerQueue<T> {
    #[inline]
    pub fn add(&mut self, time: Nanos, item: T) -> TimerKey {
        self.added += 1;
        let key =
            TimerKey { time, number: self.added, slot: self.items.insert((self.added, item)) };
        self.keys.push(Reverse(key));
        key
    }

    /// Does nothing if the item has been taken out already.
    pub fn cancel(&mut self, key: TimerKey) {
        if is_live(&self.items, key) {
            self.items.remove(key.slot);
            if self.keys.len() > 2 * self.items.len() + 16 {
                self.keys.retain(|key| is_live(&self.items, key.0));
            }
            self.drop_cancelled_keys();
        }
    }

    #[inline]
    fn drop_cancelled_keys(&mut self) {
        while self.keys.len() > self.items.len()
            && self.keys.peek().is_some_and(|key| !is_live(&self.items, key.0))
        {
            self.keys.pop();
        }
    }

    pub fn next_time(&self) -> Option<Nanos> {
        self.keys.peek().map(|key| key.0.time)
    }

    #[inline]
    pub fn pop_due(&mut self, now: Nanos) -> Option<T> {
        self.next_time().filter(|&time| time <= now)?;
        let (_, item) = self.items.remove(self.keys.pop()?.0.slot);
        self.drop_cancelled_keys();
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_come_out_as_from_a_sorted_list_whatever_is_cancelled() {
        let (mut queue, mut list) = (TimerQueue::default(), Vec::new());
        for step in 0..2000u64 {
            let draw = step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            list.sort();
            match draw % 7 {
                0..4 => list.push((queue.add(draw % 50, step), step)),
                4 if !list.is_empty() => assert_eq!(queue.pop_due(50), Some(list.remove(0).1)),
                _ if !list.is_empty() => queue.cancel(list.remove(draw as usize % list.len()).0),
                _ => {}
            }
            assert_eq!(queue.next_time(), list.iter().map(|(key, _)| key.time).min());
        }
    }
}
