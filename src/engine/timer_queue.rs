//! Things that are due at given times, in the order of those times and then of their adding.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use slab::Slab;

use crate::settings::Nanos;

/// The keys may include cancelled ones, but the first is never one of those.
pub(super) struct TimerQueue<T> {
    /// Most keys are due no earlier than the one before, and so need no sorting.
    in_order: VecDeque<TimerKey>,
    others: BinaryHeap<Reverse<TimerKey>>,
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
        let (in_order, others) = Default::default();
        TimerQueue { in_order, others, items: Slab::new(), added: 0 }
    }
}

fn is_live<T>(items: &Slab<(u64, T)>, key: TimerKey) -> bool {
    items.get(key.slot).is_some_and(|(number, _)| *number == key.number)
}

impl<T> TimerQueue<T> {
    #[inline]
    pub fn add(&mut self, time: Nanos, item: T) -> TimerKey {
        self.added += 1;
        let slot = self.items.insert((self.added, item));
        let key = TimerKey { time, number: self.added, slot };
        match self.in_order.back() {
            Some(last) if time < last.time => self.others.push(Reverse(key)),
            _ => self.in_order.push_back(key),
        }
        key
    }

    /// Does nothing if the item has been taken out already.
    pub fn cancel(&mut self, key: TimerKey) {
        if is_live(&self.items, key) {
            self.items.remove(key.slot);
            if self.keys() > 2 * self.items.len() + 16 {
                self.in_order.retain(|key| is_live(&self.items, *key));
                self.others.retain(|key| is_live(&self.items, key.0));
            }
            self.drop_cancelled_keys();
        }
    }

    #[inline]
    fn keys(&self) -> usize {
        self.in_order.len() + self.others.len()
    }

    #[inline]
    fn first(&self) -> Option<TimerKey> {
        match (self.in_order.front(), self.others.peek()) {
            (Some(one), Some(Reverse(other))) => Some(*one.min(other)),
            (one, other) => one.copied().or(other.map(|key| key.0)),
        }
    }

    #[inline]
    fn remove_first(&mut self, first: TimerKey) {
        if self.in_order.pop_front_if(|key| key.number == first.number).is_none() {
            self.others.pop();
        }
    }

    fn drop_cancelled_keys(&mut self) {
        while let Some(first) = self.first().filter(|&key| !is_live(&self.items, key)) {
            self.remove_first(first);
        }
    }

    #[inline]
    pub fn next_time(&self) -> Option<Nanos> {
        self.first().map(|key| key.time)
    }

    #[inline]
    pub fn pop_due(&mut self, now: Nanos) -> Option<T> {
        let first = self.first().filter(|key| key.time <= now)?;
        self.remove_first(first);
        let (_, item) = self.items.remove(first.slot);
        if self.keys() > self.items.len() {
            self.drop_cancelled_keys();
        }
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
