//! Labelled examples in memory: how rows are stored, split into training and test sets, and shuffled.

use std::sync::Arc;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
#[cfg(test)]
use trainyard::ndarray::Array2;

/// Rows as a reader appends them. Each has `width` leading features, all stored, and then only
/// those of the other features that are not zero.
#[derive(Clone, Default)]
pub struct Store {
    pub feature_count: usize,
    pub width: usize,
    pub dense: Vec<f32>,
    /// Where each row's part of `indices` ends. Empty if all features are leading ones.
    pub ends: Vec<u32>,
    pub indices: Vec<u32>,
    /// The value at each of `indices`. Empty if they are all 1, as in one-hot columns.
    pub values: Vec<f32>,
    pub labels: Vec<u16>,
}

impl Store {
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
    /// Shared, so that splitting and shuffling copy no features.
    store: Arc<Store>,
    rows: Vec<u32>,
}

impl From<Store> for Examples {
    fn from(store: Store) -> Self {
        Self { rows: (0..store.labels.len() as u32).collect(), store: Arc::new(store) }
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
        let Store { dense, indices, labels, feature_count, .. } = &*self.store;
        2 * (dense.len() + indices.len()) < labels.len().saturating_mul(*feature_count)
    }

    pub fn label(&self, row: usize) -> usize {
        self.store.labels[self.rows[row] as usize].into()
    }

    /// A row as pairs of feature number and value, so that models need not know how it is stored.
    /// The numbers ascend, and a feature that is left out is zero.
    pub fn features(&self, row: usize) -> impl Iterator<Item = (usize, f32)> {
        let (store, row) = (&*self.store, self.rows[row] as usize);
        let end_of = |row: usize| store.ends.get(row).map_or(0, |&end| end as usize);
        let entries = row.checked_sub(1).map_or(0, end_of)..end_of(row);
        let sparse = entries
            .map(|at| (store.indices[at] as usize, store.values.get(at).copied().unwrap_or(1.0)));
        store.dense[row * store.width..][..store.width].iter().copied().enumerate().chain(sparse)
    }

    /// Puts the rows in a random order that is the same on every machine.
    pub fn shuffle(&mut self) {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for last in (1..self.rows.len()).rev() {
            self.rows.swap(last, (random.next_u64() % (last as u64 + 1)) as usize);
        }
    }

    fn select(&self, keep: impl Fn(usize) -> bool) -> Self {
        let rows = (0..self.len()).filter(|&row| keep(row)).map(|row| self.rows[row]).collect();
        Self { store: Arc::clone(&self.store), rows }
    }
}

/// Whether a row, counted from 0, is kept for testing when there is no test file.
pub fn is_held_out(row: usize) -> bool {
    row % 5 == 4
}

/// A classification problem.
pub struct Dataset {
    pub name: String,
    pub classes: usize,
    pub train: Examples,
    pub test: Examples,
}

impl Dataset {
    /// Holds every fifth row out for testing.
    pub fn split(name: &str, examples: &Examples) -> Self {
        Self {
            name: name.to_owned(),
            classes: examples.store.labels.iter().max().map_or(0, |&last| usize::from(last) + 1),
            train: examples.select(|row| !is_held_out(row)),
            test: examples.select(is_held_out),
        }
    }
}

#[cfg(test)]
impl Examples {
    /// Dense examples, for tests that need no file.
    pub fn new(features: Array2<f32>, labels: Vec<usize>) -> Self {
        Self::from(Store {
            feature_count: features.ncols(),
            width: features.ncols(),
            dense: features.iter().copied().collect(),
            labels: labels.into_iter().map(|class| class as u16).collect(),
            ..Store::default()
        })
    }
}

#[cfg(test)]
impl Dataset {
    /// Scales the result of `split` by its training rows, as reading it from a file would.
    pub fn standardised(mut self) -> Self {
        let mut store = Store::clone(&self.train.store);
        for column in 0..store.width {
            let mut moments = crate::input::Moments::default();
            for &row in &self.train.rows {
                moments.add(store.dense[row as usize * store.width + column].into());
            }
            let (mean, deviation) = moments.mean_and_deviation();
            for x in store.dense.iter_mut().skip(column).step_by(store.width) {
                *x = ((f64::from(*x) - mean) / deviation) as f32;
            }
        }
        self.train.store = Arc::new(store);
        self.test.store = Arc::clone(&self.train.store);
        self
    }
}

#[cfg(test)]
mod tests {
    use trainyard::ndarray::array;

    use super::*;

    fn values(examples: &Examples) -> Vec<f32> {
        (0..examples.len()).flat_map(|row| examples.features(row).map(|(_, x)| x)).collect()
    }

    #[test]
    fn the_fifth_row_is_held_out_and_scaled_by_the_other_four() {
        let features = array![[1.0, 7.0], [5.0, 7.0], [1.0, 7.0], [5.0, 7.0], [13.0, 8.0]];
        let data = Dataset::split("five rows", &Examples::new(features, vec![0, 1, 0, 1, 2]))
            .standardised();
        assert_eq!(values(&data.train), [-1.0, 0.0, 1.0, 0.0, -1.0, 0.0, 1.0, 0.0]);
        assert_eq!(values(&data.test), [5.0, 1.0]);
        assert_eq!((data.test.label(0), data.classes), (2, 3));
    }

    #[test]
    fn shuffling_mixes_the_rows_and_keeps_each_with_its_label() {
        let features = Array2::from_shape_fn((100, 1), |(row, _)| row as f32);
        let mut examples = Examples::new(features, (0..100).collect());
        examples.shuffle();
        let mut labels: Vec<_> = (0..100).map(|row| examples.label(row) as f32).collect();
        assert_eq!(values(&examples), labels);
        assert!((15..35).contains(&labels[..50].iter().filter(|&&row| row < 50.0).count()));
        labels.sort_by(f32::total_cmp);
        assert!(labels.into_iter().eq((0..100).map(|row| row as f32)));
    }
}
