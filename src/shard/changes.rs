//! Which of a shard's rows each worker has yet to `refresh`. It holds a row once, however often it changes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::protocol::{Delta, WorkerId};

/// Each change, to one row or to all of them, gets the next number, from 1.
#[derive(Default)]
pub(super) struct ChangeLog {
    count: u64,
    /// The number of the last change to all rows.
    all_at: u64,
    /// The last change to each row since then. `rows` is keyed by the change, and `named_at` by the row.
    rows: BTreeMap<u64, usize>,
    named_at: FxHashMap<usize, u64>,
    /// The count when each worker last asked.
    asked_at: FxHashMap<WorkerId, u64>,
}

impl ChangeLog {
    pub fn note(&mut self, delta: &Delta) {
        if !matches!(delta, Delta::Nothing | Delta::Rows(..)) {
            self.count += 1;
            self.all_at = self.count;
            self.rows = BTreeMap::new();
            self.named_at = FxHashMap::default();
        }
        for &row in delta.rows() {
            self.count += 1;
            if let Some(earlier) = self.named_at.insert(row, self.count) {
                self.rows.remove(&earlier);
            }
            self.rows.insert(self.count, row);
        }
    }

    /// The rows that have changed since this worker last asked, or `None` if all may have.
    pub fn since_last_asked(&mut self, worker: WorkerId) -> Option<Vec<usize>> {
        let last = self.asked_at.insert(worker, self.count).filter(|&last| last >= self.all_at)?;
        Some(self.rows.range(last + 1..).map(|(_, &row)| row).collect())
    }
}
