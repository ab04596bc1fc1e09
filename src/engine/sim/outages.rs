//! The planned faults of the network: which of them a transfer crosses, and what they do to it.

use crate::settings::{Nanos, Outage};

/// The outages that part a transfer's ends and are not over, by their place in the settings.
pub(super) type Crossed = Vec<usize>;

pub(super) struct Outages {
    planned: Vec<Outage>,
    is_met: Vec<bool>,
    /// Every time at which one begins or ends, in order.
    changes: Vec<Nanos>,
}

impl Outages {
    pub fn new(planned: &[Outage]) -> Outages {
        let times = planned.iter().map(Outage::times);
        let mut changes = Vec::from_iter(times.flat_map(|times| [times.start, times.end]));
        changes.sort_unstable();
        Outages { planned: planned.to_vec(), is_met: vec![false; planned.len()], changes }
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

    /// `ends` has the place of each worker, and `None` for a server or the coordinator.
    pub fn crossed(
        &self,
        ends: impl Iterator<Item = Option<usize>> + Clone,
        now: Nanos,
    ) -> Crossed {
        let parts = |outage: &Outage| {
            let mut sides = ends.clone().map(|end| end.is_some_and(|place| outage.holds(place)));
            sides.next().is_some_and(|first| sides.any(|other| other != first))
        };
        let crosses =
            |&index: &usize| self.planned[index].times().end > now && parts(&self.planned[index]);
        (0..self.planned.len()).filter(crosses).collect()
    }

    /// The cuts that the worker is in at this time.
    pub fn cuts_of(&self, place: usize, time: Nanos) -> impl Iterator<Item = usize> {
        let holds = move |outage: &Outage| {
            outage.is_cut() && outage.times().contains(&time) && outage.holds(place)
        };
        (0..self.planned.len()).filter(move |&index| holds(&self.planned[index]))
    }

    /// Whether one of these cuts the network at this time. That meets no outage.
    pub fn is_cut(&self, crossed: &[usize], time: Nanos) -> bool {
        let mut outages = crossed.iter().map(|&index| &self.planned[index]);
        outages.any(|outage| outage.is_cut() && outage.times().contains(&time))
    }

    /// The share of its rate at which a transfer moves at this time: that of the worst outage.
    pub fn meet(&mut self, crossed: &[usize], time: Nanos) -> f64 {
        let mut pace: f64 = 1.0;
        for &index in crossed.iter().filter(|&&index| self.planned[index].times().contains(&time)) {
            (pace, self.is_met[index]) = (pace.min(self.planned[index].pace()), true);
        }
        pace
    }

    /// When a transfer that begins at `start` has moved its bytes, which usually takes `work`.
    pub fn moved(&mut self, crossed: &[usize], start: Nanos, work: Nanos) -> Nanos {
        self.stretch(crossed, start, work, |pace| pace)
    }

    /// Likewise for a latency, which only a cut stops.
    pub fn waited(&mut self, crossed: &[usize], start: Nanos, latency: Nanos) -> Nanos {
        self.stretch(crossed, start, latency, f64::ceil)
    }

    fn stretch(
        &mut self,
        crossed: &[usize],
        mut time: Nanos,
        usual: Nanos,
        rate: fn(f64) -> f64,
    ) -> Nanos {
        let mut left = usual as f64;
        loop {
            let times = crossed.iter().map(|&index| self.planned[index].times());
            let changes =
                times.flat_map(|times| [times.start, times.end]).filter(|&change| change > time);
            let (next, pace) = (changes.min(), rate(self.meet(crossed, time)));
            let room = next.map_or(f64::INFINITY, |next| (next - time) as f64 * pace);
            match next {
                Some(next) if pace == 0.0 || room < left => (time, left) = (next, left - room),
                _ => return time.saturating_add((left / pace).round() as Nanos),
            }
        }
    }
}
