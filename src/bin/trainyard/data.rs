//! Labelled examples in memory: splitting them into training and test sets, and standardising them.

use trainyard::ndarray::{Array2, Axis};

/// Rows of features, each with the number of its class.
pub struct Examples {
    features: Array2<f32>,
    labels: Vec<usize>,
}

impl Examples {
    pub fn new(features: Array2<f32>, labels: Vec<usize>) -> Self {
        debug_assert_eq!(features.nrows(), labels.len());
        Self { features, labels }
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    pub fn feature_count(&self) -> usize {
        self.features.ncols()
    }

    pub fn label(&self, row: usize) -> usize {
        self.labels[row]
    }

    /// A row as pairs of feature number and value, so that models need not know how it is stored.
    pub fn features(&self, row: usize) -> impl Iterator<Item = (usize, f32)> {
        self.features.row(row).into_iter().copied().enumerate()
    }

    fn select(&self, rows: &[usize]) -> Self {
        Self::new(
            self.features.select(Axis(0), rows),
            rows.iter().map(|&row| self.labels[row]).collect(),
        )
    }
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
        let (test, train): (Vec<_>, Vec<_>) = (0..examples.len()).partition(|row| row % 5 == 4);
        Self {
            name: name.to_owned(),
            classes: examples.labels.iter().max().map_or(0, |last| last + 1),
            train: examples.select(&train),
            test: examples.select(&test),
        }
    }

    /// Gives each feature mean 0 and variance 1 over the training set. The test set gets the same
    /// shift and scale, so nothing is learnt from it.
    pub fn standardised(mut self) -> Self {
        let rows = self.train.len() as f64;
        let columns =
            self.train.features.columns_mut().into_iter().zip(self.test.features.columns_mut());
        for (mut train, mut test) in columns {
            let mean = train.iter().map(|&x| f64::from(x)).sum::<f64>() / rows;
            let variance =
                train.iter().map(|&x| f64::from(x) - mean).map(|d| d * d).sum::<f64>() / rows;
            let deviation = if variance > 0.0 { variance.sqrt() } else { 1.0 };
            for x in train.iter_mut().chain(&mut test) {
                *x = ((f64::from(*x) - mean) / deviation) as f32;
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use trainyard::ndarray::array;

    use super::*;

    #[test]
    fn the_fifth_row_is_held_out_and_scaled_by_the_other_four() {
        let features = array![[1.0, 7.0], [5.0, 7.0], [1.0, 7.0], [5.0, 7.0], [13.0, 8.0]];
        let data = Dataset::split("five rows", &Examples::new(features, vec![0, 1, 0, 1, 2]))
            .standardised();
        assert_eq!(data.train.features, array![[-1.0, 0.0], [1.0, 0.0], [-1.0, 0.0], [1.0, 0.0]]);
        assert_eq!(data.test.features, array![[5.0, 1.0]]);
        assert_eq!((data.test.labels, data.classes), (vec![2], 3));
    }
}
