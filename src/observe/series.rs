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
    /// The lengths of the series at the last two checkpoints, by version. Two are kept because a crash
    /// may come before the later one is stored.
    marks: BTreeMap<u64, BTreeMap<String, usize>>,
    is_rolled_back: bool,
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

    pub fn mark(&mut self, version: u64) {
        let lengths = self.series.iter().map(|(name, points)| (name.clone(), points.len()));
        self.marks.insert(version, lengths.collect());
        self.marks.retain(|&marked, _| marked + 1 >= version);
    }

    /// Forgets all that was recorded after that checkpoint.
    pub fn roll_back(&mut self, version: u64) {
        let lengths = self.marks.get(&version);
        self.series.retain(|name, points| {
            points.truncate(lengths.and_then(|lengths| lengths.get(name)).map_or(0, |len| *len));
            !points.is_empty()
        });
        self.is_rolled_back = true;
    }

    /// Notes the steps so far, because a worker that restarts alone repeats them and they must not
    /// be recorded twice.
    pub fn on_restart(&mut self) {
        for (name, points) in self.series.iter().filter(|_| !self.is_rolled_back) {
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
        for points in all.values_mut() {
            points.sort_by_key(|point| point.time);
        }
        all
    }
}
