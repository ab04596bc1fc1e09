//! The values that trainers record, such as a loss per step.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

/// One value from [`Worker::record`](crate::Worker::record).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Point {
    /// The step that the trainer gave.
    pub step: u64,
    /// When it was recorded, since the run began.
    pub time: Duration,
    /// Who recorded it, as a rank of the whole run.
    pub rank: usize,
    /// The value that the trainer gave.
    pub value: f64,
}

/// Points by the name of their series.
pub(crate) type Series = BTreeMap<String, Vec<Point>>;

/// One worker's series.
#[derive(Default)]
pub(crate) struct Recorder {
    series: Series,
    /// For each series, the steps that earlier incarnations recorded, and how many points those are.
    earlier: FxHashMap<String, (FxHashSet<u64>, usize)>,
}

impl Recorder {
    pub fn record(&mut self, name: &str, point: Point) {
        if self.earlier.get(name).is_some_and(|(steps, _)| steps.contains(&point.step)) {
            return;
        }
        match self.series.get_mut(name) {
            Some(points) => points.push(point),
            None => drop(self.series.insert(name.to_owned(), vec![point])),
        }
    }

    pub fn on_crash(&mut self) {
        for (name, points) in &self.series {
            let (steps, counted) = self.earlier.entry(name.clone()).or_default();
            steps.extend(points[*counted..].iter().map(|point| point.step));
            *counted = points.len();
        }
    }

    pub fn into_series(self) -> Series {
        self.series
    }

    /// Joins the series of all workers, given in rank order, in time order.
    pub fn merge(workers: impl Iterator<Item = Series>) -> Series {
        let mut all = Series::new();
        for (name, points) in workers.flatten() {
            all.entry(name).or_default().extend(points);
        }
        all.values_mut().for_each(|points| points.sort_by_key(|point| point.time));
        all
    }
}
