//! The time of transfers that start at once, without a run. Times are in nanoseconds.

use rustc_hash::FxHashMap;

use super::flows::{LEVELS, LinkId};
use super::topology::Cost;

/// Transfers that share links. The last one ends when the busiest link has carried them all.
#[derive(Default)]
pub(crate) struct Together {
    /// The time before they load any link.
    pub wait: f64,
    /// The time for which they then load their links.
    pub work: f64,
    /// The time for which they load the busiest link of a worker, of a node and of a site.
    pub levels: [f64; LEVELS],
    /// The time for which each link is in use, by its id.
    busy: FxHashMap<LinkId, f64>,
}

impl Together {
    pub fn add(&mut self, cost: &Cost) {
        self.wait = self.wait.max(cost.wait);
        self.work = self.work.max(cost.work);
        for load in &cost.loads {
            let busy = self.busy.entry(load.link).or_default();
            *busy += load.share * cost.work;
            self.work = self.work.max(*busy);
            if let Some(level) = load.level.map(usize::from) {
                self.levels[level] = self.levels[level].max(*busy);
            }
        }
    }
}
