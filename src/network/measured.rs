//! A benchmark's times for one pattern on one shape of group.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::traffic::Pattern;

pub(super) const MAX_MEASURED_WORKERS: usize = 1_000_000;

type TableKey = ((Pattern, Option<usize>), usize);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Measured {
    pub pattern: Pattern,
    pub nodes: usize,
    pub workers_per_node: usize,
    /// This is never empty in a network that has passed its check.
    pub us_by_bytes: BTreeMap<u64, f64>,
}

impl Measured {
    /// A family of tables, and this one's size within it. A family is a pattern inside one node, or
    /// across nodes with so many workers in each.
    pub fn key(&self) -> TableKey {
        Self::key_of(self.pattern, self.nodes, self.workers_per_node)
    }

    pub fn key_of(pattern: Pattern, nodes: usize, each: usize) -> TableKey {
        if nodes == 1 { ((pattern, None), each) } else { ((pattern, Some(each)), nodes) }
    }

    /// Nanoseconds for `bytes`: on a straight line between the two nearest sizes, and beyond the
    /// table's ends in proportion to `model`, which gives the formulas' time for a size.
    pub fn time(&self, bytes: f64, model: impl Fn(f64) -> f64) -> f64 {
        let time = self.interpolate(bytes, |_, us| us * 1e3);
        let nearest = self.interpolate(bytes, |size, _| size);
        let growth = model(bytes) / model(nearest);
        if growth.is_finite() { time * growth } else { time }
    }

    /// How many times `model`'s time was measured, at the sizes round `bytes`.
    pub fn ratio(&self, bytes: f64, model: impl Fn(f64) -> f64) -> f64 {
        self.interpolate(bytes, |size, us| us * 1e3 / model(size))
    }

    /// Joins the `value`s of the rows, each a size and its time, by straight lines. Beyond the
    /// table's ends it is level.
    fn interpolate(&self, bytes: f64, value: impl Fn(f64, f64) -> f64) -> f64 {
        let point = |(&size, &us): (&u64, &f64)| (size as f64, value(size as f64, us));
        let below = self.us_by_bytes.range(..=bytes as u64).next_back().map(point);
        let above = self.us_by_bytes.range(bytes.ceil() as u64..).next().map(point);
        match (below, above) {
            (Some(low), Some(high)) if low.0 < high.0 => {
                low.1 + (high.1 - low.1) * (bytes - low.0) / (high.0 - low.0)
            }
            _ => below.or(above).expect("a table is never empty").1,
        }
    }
}
