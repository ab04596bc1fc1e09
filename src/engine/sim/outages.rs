//! The planned faults of the network: which of them a transfer crosses, and what they do to it.

use std::ops::Range;

use smallvec::SmallVec;

use crate::settings::{Nanos, Outage};

/// The place of each worker that a transfer involves, and `None` for a server or the coordinator.
/// It is left empty in a run without outages.
pub(super) type Ends = SmallVec<[Option<usize>; 2]>;

/// Some outages, by their place in the settings.
pub(super) type Selection = SmallVec<[usize; 2]>;

pub(super) struct Outages {
    planned: Vec<Outage>,
    is_met: Vec<bool>,
    /// Every time at which one begins or ends, in order.
    changes: Vec<Nanos>,
    /// An interval tree, so that finding those under way takes no look at all the others. They are
    /// in the order of their starts, and the middle of each range has the latest end in that range.
    tree: Vec<(usize, Nanos)>,
}

impl Outages {
    pub fn new(planned: &[Outage]) -> Outages {
        let times = planned.iter().map(Outage::times);
        let mut changes = Vec::from_iter(times.clone().flat_map(|times| [times.start, times.end]));
        changes.sort_unstable();
        let mut tree = Vec::from_iter(times.map(|times| times.end).enumerate());
        tree.sort_by_key(|&(index, _)| planned[index].times().start);
        note_latest_ends(&mut tree);
        Outages { planned: planned.to_vec(), is_met: vec![false; planned.len()], changes, tree }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.planned.is_empty()
    }

    pub fn unmet(&self) -> Vec<usize> {
        (0..self.planned.len()).filter(|&index| !self.is_met[index]).collect()
    }

    pub fn next_change(&self, after: Nanos) -> Option<Nanos> {
        self.changes.get(self.changes.partition_point(|&time| time <= after)).copied()
    }

    /// Those that are under way at this time, and that `is_wanted` picks.
    fn select(&self, time: Nanos, is_wanted: impl Fn(&Outage) -> bool) -> Selection {
        let mut found = Selection::new();
        let mut ranges = SmallVec::<[Range<usize>; 16]>::from_elem(0..self.tree.len(), 1);
        while let Some(Range { start, end }) = ranges.pop() {
            let middle = start.midpoint(end);
            if start == end || self.tree[middle].1 <= time {
                continue;
            }
            let index = self.tree[middle].0;
            let outage = &self.planned[index];
            ranges.push(start..middle);
            if outage.times().start <= time {
                ranges.push(middle + 1..end);
            }
            if outage.times().contains(&time) && is_wanted(outage) {
                found.push(index);
            }
        }
        found
    }

    /// Those that part the `ends` at this time.
    pub fn crossed(&self, ends: &[Option<usize>], time: Nanos) -> Selection {
        self.select(time, |outage| {
            let mut sides = ends.iter().map(|end| end.is_some_and(|place| outage.holds(place)));
            sides.next().is_some_and(|first| sides.any(|other| other != first))
        })
    }

    /// The cuts that the worker is in at this time.
    pub fn cuts_of(&self, place: usize, time: Nanos) -> Selection {
        self.select(time, |outage| outage.is_cut() && outage.holds(place))
    }

    pub fn has_cut(&self, outages: &[usize]) -> bool {
        outages.iter().any(|&index| self.planned[index].is_cut())
    }

    /// Notes that traffic has met these. Returns the share of its rate that the worst leaves it.
    pub fn meet(&mut self, outages: &[usize]) -> f64 {
        let mut pace: f64 = 1.0;
        for &index in outages {
            self.is_met[index] = true;
            pace = pace.min(self.planned[index].pace());
        }
        pace
    }

    /// The share of its rate at which a transfer moves at this time.
    #[inline]
    pub fn pace(&mut self, ends: &[Option<usize>], time: Nanos) -> f64 {
        if ends.is_empty() { 1.0 } else { self.meet(&self.crossed(ends, time)) }
    }

    /// When a transfer that begins at `start` has moved its bytes, which usually takes `work`.
    pub fn moved(&mut self, ends: &[Option<usize>], start: Nanos, work: Nanos) -> Nanos {
        self.stretch(ends, start, work, |pace| pace)
    }

    /// Likewise for a latency, which only a cut stops.
    pub fn waited(&mut self, ends: &[Option<usize>], start: Nanos, latency: Nanos) -> Nanos {
        self.stretch(ends, start, latency, f64::ceil)
    }

    fn stretch(
        &mut self,
        ends: &[Option<usize>],
        mut time: Nanos,
        usual: Nanos,
        rate: fn(f64) -> f64,
    ) -> Nanos {
        let mut left = usual as f64;
        loop {
            let next = self.next_change(time);
            let pace = rate(self.pace(ends, time));
            let room = next.map_or(f64::INFINITY, |next| (next - time) as f64 * pace);
            match next {
                Some(next) if pace == 0.0 || room < left => (time, left) = (next, left - room),
                _ => return time.saturating_add((left / pace).round() as Nanos),
            }
        }
    }
}

/// Returns the latest end of all.
fn note_latest_ends(tree: &mut [(usize, Nanos)]) -> Nanos {
    let (before, rest) = tree.split_at_mut(tree.len() / 2);
    let Some(((_, end), after)) = rest.split_first_mut() else { return 0 };
    *end = (*end).max(note_latest_ends(before)).max(note_latest_ends(after));
    *end
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_cuts_under_way_are_those_that_a_look_at_each_finds(
            spans in prop::collection::vec((0..50u64, 1..30u64), 0..40),
        ) {
            let time = Duration::from_nanos;
            let cut = |&(start, len): &(u64, u64)| Outage::cut_off([0], time(start)..time(start + len));
            let planned = Vec::from_iter(spans.iter().map(cut));
            let outages = Outages::new(&planned);
            for now in 0..80 {
                let mut found = outages.cuts_of(0, now);
                found.sort_unstable();
                let expected = (0..planned.len()).filter(|&at| planned[at].times().contains(&now));
                assert_eq!(found.to_vec(), Vec::from_iter(expected));
            }
        }
    }
}
