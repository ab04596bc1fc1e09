//! A benchmark's times for one pattern on one shape of group.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::traffic::Pattern;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Measured {
    pub pattern: Pattern,
    pub nodes: usize,
    pub workers_per_node: usize,
    /// Never empty, in a network that has passed its check.
    pub us_by_bytes: BTreeMap<u64, f64>,
}

impl Measured {
    pub fn key(&self) -> (usize, usize, Pattern) {
        (self.nodes, self.workers_per_node, self.pattern)
    }

    /// Nanoseconds for `bytes`: on a straight line between the two nearest sizes, and beyond the
    /// table's ends in proportion to `model`, which gives the formulas' time for a size.
    pub fn time(&self, bytes: f64, model: impl Fn(f64) -> f64) -> f64 {
        let point = |(&bytes, &us): (&u64, &f64)| (bytes as f64, us * 1e3);
        let below = self.us_by_bytes.range(..=bytes as u64).next_back().map(point);
        let above = self.us_by_bytes.range(bytes.ceil() as u64..).next().map(point);
        match (below, above) {
            (Some(low), Some(high)) if low.0 < high.0 => {
                low.1 + (high.1 - low.1) * (bytes - low.0) / (high.0 - low.0)
            }
            (Some((size, time)), _) | (_, Some((size, time))) => {
                let ratio = model(bytes) / model(size);
                if ratio.is_finite() { time * ratio } else { time }
            }
            (None, None) => model(bytes),
        }
    }
}
