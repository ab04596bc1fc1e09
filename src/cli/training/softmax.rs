//! The model: a softmax classifier, its gradient and its score.
//!
//! The weights have a row for each feature, then a row of biases, and a column for each class.
//! Sums run in one fixed order and `exp` and `log` come from libm, so every machine gets the same
//! bits. A BLAS-style matrix product would not give that.

use std::ops::Range;

use trainyard::ndarray::{Array2, ArrayRef2};

use super::part::Part;
use crate::cli::data::Examples;

/// How well a model does on some examples.
pub struct Score {
    /// The share of examples whose class it ranks first.
    pub accuracy: f64,
    /// The mean cross-entropy, in nats.
    pub log_loss: f64,
}

/// The gradient of the log-loss, summed over `rows`. It is zero if there are none.
/// The result holds `part` of the model, which must cover all that those rows touch.
/// `weights` hold either that part or the whole model.
pub fn gradient(
    weights: &ArrayRef2<f32>,
    part: &Part,
    examples: &Examples,
    rows: impl Iterator<Item = usize>,
) -> Array2<f32> {
    let height = part.len(weights.nrows());
    let held = if height == weights.nrows() { part } else { &Part::Whole };
    let classes = weights.ncols();
    let mut gradient = vec![0.0; height * classes];
    predict(weights, held, examples, rows, |row, errors| {
        // The slope at each logit is its probability, less 1 for the true class.
        for error in errors.iter_mut() {
            *error = libm::expf(*error);
        }
        errors[examples.label(row)] -= 1.0;
        for (input, value) in inputs(examples, row) {
            add_scaled(&mut gradient[part.place(input) * classes..][..classes], value, errors);
        }
    });
    Array2::from_shape_vec((height, classes), gradient).expect("each weight has an element")
}

/// Scores `weights` on `rows`.
pub fn score(weights: &ArrayRef2<f32>, examples: &Examples, rows: Range<usize>) -> Score {
    let count = rows.len() as f64;
    let mut correct = 0.0;
    let mut loss = 0.0;
    predict(weights, &Part::Whole, examples, rows, |row, log_p| {
        let label = examples.label(row);
        let likelier = |best, class| if log_p[class] > log_p[best] { class } else { best };
        let best = (0..log_p.len()).reduce(likelier);
        correct += f64::from(best == Some(label));
        loss -= f64::from(log_p[label]);
    });
    Score { accuracy: correct / count, log_loss: loss / count }
}

/// A row's features, then the constant 1 that the biases multiply.
pub fn inputs(examples: &Examples, row: usize) -> impl Iterator<Item = (usize, f32)> {
    examples.features(row).chain([(examples.feature_count(), 1.0)])
}

/// Hands `visit` each row with the logarithms of its class probabilities, which it may overwrite.
fn predict(
    weights: &ArrayRef2<f32>,
    part: &Part,
    examples: &Examples,
    rows: impl Iterator<Item = usize>,
    mut visit: impl FnMut(usize, &mut [f32]),
) {
    let classes = weights.ncols();
    let weights = weights.as_standard_layout();
    let weights = weights.as_slice().expect("an array in standard layout is one slice");
    let mut logits = vec![0.0; classes];
    for row in rows {
        logits.fill(0.0);
        for (input, value) in inputs(examples, row) {
            add_scaled(&mut logits, value, &weights[part.place(input) * classes..][..classes]);
        }
        // With the largest logit at 0, no exponential overflows.
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let log_total = libm::logf(logits.iter().map(|logit| libm::expf(logit - largest)).sum());
        for logit in &mut logits {
            *logit = *logit - largest - log_total;
        }
        visit(row, &mut logits);
    }
}

fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}

#[cfg(test)]
mod tests {
    use trainyard::ndarray::array;

    use super::*;
    use crate::cli::data::StoredRows;

    #[test]
    fn the_gradient_matches_finite_differences_of_the_loss() {
        let examples =
            StoredRows::of([([0.5, -1.0], 2), ([2.0, 0.25], 0), ([-0.75, 1.5], 1)]).into();
        let weights = array![[0.1, -0.4, 0.3], [0.7, 0.2, -0.5], [-0.2, 0.0, 0.6]];
        for (index, &slope) in gradient(&weights, &Part::Whole, &examples, 0..3).indexed_iter() {
            let summed_loss = |nudge: f32| {
                let mut weights = weights.clone();
                weights[index] += nudge;
                3.0 * score(&weights, &examples, 0..3).log_loss
            };
            let expected = (summed_loss(0.01) - summed_loss(-0.01)) / 0.02;
            assert!(
                (f64::from(slope) - expected).abs() < 1e-3,
                "{index:?}: {slope} against {expected}"
            );
        }
    }

    #[test]
    fn a_confident_mistake_costs_its_margin_and_does_not_overflow() {
        let examples = StoredRows::of([([1.0], 0), ([1.0], 1)]).into();
        let score = score(&array![[500.0, -500.0], [0.0, 0.0]], &examples, 0..2);
        assert_eq!((score.accuracy, score.log_loss), (0.5, 500.0));
    }
}
