//! How busy the links of each level were over time.

use std::time::Duration;

use super::flows::LEVELS;

/// How busy the links of one level of the network were, from
/// [`Run::link_usage`](crate::Run::link_usage).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LinkUsage {
    /// This is `inside nodes`, `inside sites`, `between nodes` or `between sites`.
    pub level: &'static str,
    /// Times in rising order from 0. From each until the next, this share of the capacity of all
    /// the level's links, in both directions, was in use.
    pub steps: Vec<(Duration, f64)>,
}

/// A level's name and its number of links, of which each direction is one.
pub(super) type Level = (&'static str, usize);

/// For each level, this has the times at which its traffic changed, and how many links' worth it then was.
pub(super) struct UsageLog([Vec<(u64, f64)>; LEVELS]);

impl UsageLog {
    pub fn new() -> UsageLog {
        UsageLog(std::array::from_fn(|_| vec![(0, 0.0)]))
    }

    /// Of several notes at one time, the last counts.
    pub fn note(&mut self, now: u64, carried: [f64; LEVELS]) {
        for (steps, carried) in self.0.iter_mut().zip(carried) {
            steps.pop_if(|last| last.0 == now);
            if steps.last().is_none_or(|last| last.1 != carried) {
                steps.push((now, carried));
            }
        }
    }

    pub fn usage(&self, levels: [Option<Level>; LEVELS]) -> Vec<LinkUsage> {
        let usage = self.0.iter().zip(levels).filter_map(|(steps, level)| {
            let (level, links) = level?;
            let share = |carried: f64| f64::min(carried / links as f64, 1.0);
            let steps =
                steps.iter().map(|&(at, carried)| (Duration::from_nanos(at), share(carried)));
            Some(LinkUsage { level, steps: steps.collect() })
        });
        usage.collect()
    }
}
