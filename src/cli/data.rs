//! Labelled examples in memory: how rows are stored, split into training and test sets, and
//! shuffled.

use std::sync::Arc;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Rows as a reader appends them. Each has `width` leading features, all stored, and then only
/// those of the other features that are not zero.
#[derive(Default)]
pub struct StoredRows {
    pub feature_count: usize,
    pub width: usize,
    pub dense: Vec<f32>,
    /// Where each row's part of `indices` ends. It is empty if all features are leading ones.
    pub ends: Vec<u32>,
    pub indices: Vec<u32>,
    /// The value at each of `indices`. Those past its end are 1, so one-hot and binary data need
    /// none.
    pub values: Vec<f32>,
    pub labels: Vec<u16>,
}

impl StoredRows {
    /// Whether there is memory for another row, if it is not a very long sparse one.
    pub fn make_room(&mut self) -> bool {
        let sparse = (self.feature_count - self.width).min(4096);
        (self.dense.try_reserve(self.width))
            .and(self.indices.try_reserve(sparse))
            .and(self.values.try_reserve(sparse))
            .is_ok()
    }

    /// Appends a feature that is not a leading one.
    pub fn push(&mut self, index: u32, value: f32) {
        if value != 1.0 {
            self.values.resize(self.indices.len(), 1.0);
            self.values.push(value);
        }
        self.indices.push(index);
    }

    /// Closes the row whose features were just appended.
    pub fn end_row(&mut self, class: u16) {
        if self.width < self.feature_count {
            // The limit on a file's size leaves room for fewer than 2^32 entries.
            self.ends.push(self.indices.len() as u32);
        }
        self.labels.push(class);
    }
}

/// Rows of features, each with the number of its class.
pub struct Examples {
    /// The store is shared, so that splitting and shuffling copy no features.
    store: Arc<StoredRows>,
    rows: Vec<u32>,
}

impl From<StoredRows> for Examples {
    fn from(store: StoredRows) -> Self {
        let rows = (0..store.labels.len() as u32).collect();
        Self { store: Arc::new(store), rows }
    }
}

impl Examples {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn feature_count(&self) -> usize {
        self.store.feature_count
    }

    /// Whether the average row leaves out more than half of the features.
    pub fn is_sparse(&self) -> bool {
        let StoredRows { dense, indices, labels, feature_count, .. } = &*self.store;
        2 * (dense.len() + indices.len()) < labels.len().saturating_mul(*feature_count)
    }

    pub fn label(&self, row: usize) -> usize {
        self.store.labels[self.rows[row] as usize].into()
    }

    /// A row as pairs of feature number and value, so that models need not know how it is stored.
    /// The numbers ascend, and a feature that is left out is zero.
    pub fn features(&self, row: usize) -> impl Iterator<Item = (usize, f32)> {
        let store = &*self.store;
        let row = self.rows[row] as usize;
        let end_of = |row: usize| store.ends.get(row).map_or(0, |&end| end as usize);
        let entries = row.checked_sub(1).map_or(0, end_of)..end_of(row);
        let sparse = entries
            .map(|at| (store.indices[at] as usize, store.values.get(at).copied().unwrap_or(1.0)));
        store.dense[row * store.width..][..store.width].iter().copied().enumerate().chain(sparse)
    }

    /// Puts the rows in a random order that `seed` decides, the same on every machine.
    pub fn shuffle(&mut self, seed: u64) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        for last in (1..self.rows.len()).rev() {
            self.rows.swap(last, (random.next_u64() % (last as u64 + 1)) as usize);
        }
    }
}

/// A classification problem.
pub struct Dataset {
    pub classes: usize,
    pub train: Examples,
    pub test: Examples,
    /// The flags that undo what was decided unasked about the features and the split. A checkpoint
    /// that was trained without those decisions resumes only with them.
    pub undoing_flags: Vec<String>,
    /// What was read and what was left out, as lines for the user.
    pub understood: String,
}

impl Dataset {
    /// Keeps the rows of which `is_held_out` is true for testing.
    pub fn split(store: StoredRows, classes: usize, is_held_out: impl Fn(usize) -> bool) -> Self {
        let rows = 0..store.labels.len() as u32;
        let (tested, trained) = rows.partition(|&row| is_held_out(row as usize));
        let train = Examples { store: Arc::new(store), rows: trained };
        let test = Examples { store: Arc::clone(&train.store), rows: tested };
        Self { classes, train, test, undoing_flags: Vec::new(), understood: String::new() }
    }
}

#[cfg(test)]
impl StoredRows {
    /// Dense rows with their classes, for tests that need no file.
    pub fn of<const WIDTH: usize>(rows: impl IntoIterator<Item = ([f32; WIDTH], u16)>) -> Self {
        let mut store = Self { feature_count: WIDTH, width: WIDTH, ..Self::default() };
        for (features, class) in rows {
            store.dense.extend(features);
            store.end_row(class);
        }
        store
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(examples: &Examples) -> Vec<f32> {
        (0..examples.len()).flat_map(|row| examples.features(row).map(|(_, x)| x)).collect()
    }

    #[test]
    fn a_split_keeps_the_order_and_the_labels_of_its_rows() {
        let data =
            Dataset::split(StoredRows::of((0..11).map(|row| ([f32::from(row)], row))), 11, |row| {
                row % 5 == 4
            });
        assert_eq!(values(&data.train), [0.0, 1.0, 2.0, 3.0, 5.0, 6.0, 7.0, 8.0, 10.0]);
        assert_eq!((values(&data.test), data.test.label(1)), (vec![4.0, 9.0], 9));
    }

    #[test]
    fn ones_keep_their_places_among_other_values() {
        let mut store = StoredRows { feature_count: 9, ..StoredRows::default() };
        let rows = [[(0, 1.0), (4, 1.0)], [(2, 0.5), (3, 1.0)], [(1, -2.0), (8, 1.0)]];
        for row in rows {
            for (index, value) in row {
                store.push(index as u32, value);
            }
            store.end_row(0);
        }
        let examples = Examples::from(store);
        assert!((0..3).all(|row| examples.features(row).eq(rows[row])));
    }

    #[test]
    fn shuffling_mixes_the_rows_and_keeps_each_with_its_label() {
        let mut examples =
            Examples::from(StoredRows::of((0..100).map(|row| ([f32::from(row)], row))));
        examples.shuffle(0);
        let mut labels: Vec<_> = (0..100).map(|row| examples.label(row) as f32).collect();
        assert_eq!(values(&examples), labels);
        assert!((15..35).contains(&labels[..50].iter().filter(|&&row| row < 50.0).count()));
        labels.sort_by(f32::total_cmp);
        assert!(labels.into_iter().eq((0..100).map(|row| row as f32)));
    }
}
