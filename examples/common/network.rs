//! The arithmetic of a small neural network and of Adam. Nothing here makes a call.

use rand::RngExt;
use trainyard::kernels::{ArgMax, aggregate_axis, select_per_row, subtract_one_per_row};
use trainyard::ndarray::{Array2, ArrayRef2, Axis, s};
use trainyard::{Result, Sampler, Worker};

use super::data::Examples;
use super::generator;

/// A fully connected layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// A row for each input, then a row of biases.
    pub weights: Array2<f32>,
    pub relu: bool,
}

impl Layer {
    /// Layer `index` of a network with these `widths`, from its inputs to its outputs. The weights
    /// (Glorot's, uniform) depend on the arguments alone, so workers agree without a broadcast.
    pub fn new(widths: &[usize], index: usize, seed: u64) -> Self {
        let (inputs, outputs) = (widths[index], widths[index + 1]);
        let bound = (6.0 / (inputs + outputs) as f32).sqrt();
        // From the top, since the examples take their own streams from 0 up.
        let mut random = generator(seed, u64::MAX - index as u64);
        let draw = || random.random_range(-bound..bound);
        let weights = Array2::from_shape_simple_fn((inputs + 1, outputs), draw);
        Layer { weights, relu: index + 2 < widths.len() }
    }

    pub fn forward(&self, input: &ArrayRef2<f32>) -> Array2<f32> {
        let output = input.dot(&self.weights.slice(s![..-1, ..])) + self.weights.row(input.ncols());
        if self.relu { output.mapv_into(|x| x.max(0.0)) } else { output }
    }

    /// The gradient of the weights, given `delta`, that of the outputs before any ReLU.
    pub fn gradient(&self, input: &ArrayRef2<f32>, delta: &ArrayRef2<f32>) -> Array2<f32> {
        let mut gradient = Array2::zeros(self.weights.dim());
        gradient.slice_mut(s![..-1, ..]).assign(&input.t().dot(delta));
        gradient.row_mut(input.ncols()).assign(&delta.sum_axis(Axis(0)));
        gradient
    }

    /// The `delta` of the layer below, whose ReLU gave `input`.
    pub fn backward(&self, input: &ArrayRef2<f32>, delta: &ArrayRef2<f32>) -> Array2<f32> {
        let mut below = delta.dot(&self.weights.slice(s![..-1, ..]).t());
        below.zip_mut_with(input, |delta, &x| *delta = if x > 0.0 { *delta } else { 0.0 });
        below
    }

    /// Adds the gradient of `strength` · |w|² / 2, which leaves the biases out.
    pub fn penalise(&self, gradient: &mut ArrayRef2<f32>, strength: f32) {
        gradient.slice_mut(s![..-1, ..]).scaled_add(strength, &self.weights.slice(s![..-1, ..]));
    }
}

pub fn layers(widths: &[usize], seed: u64) -> Vec<Layer> {
    (0..widths.len() - 1).map(|index| Layer::new(widths, index, seed)).collect()
}

/// These rows' part of the mean cross-entropy of a batch of `batch` rows, and its gradient.
/// The parts of a batch add up to the whole, however it is cut.
pub fn cross_entropy(
    mut logits: Array2<f32>,
    labels: &[u32],
    batch: usize,
) -> Result<(f32, Array2<f32>)> {
    for mut row in logits.rows_mut() {
        let largest = row.fold(f32::MIN, |largest, &x| largest.max(x));
        row -= largest + row.fold(0.0, |sum, x| sum + (x - largest).exp()).ln();
    }
    let loss = -select_per_row(&logits, labels)?.sum();
    let mut delta = logits.mapv_into(f32::exp);
    subtract_one_per_row(&mut delta, labels)?;
    Ok((loss / batch as f32, delta / batch as f32))
}

/// A forward and a backward pass in one place: the loss, and each layer's gradient.
pub fn backpropagate(
    layers: &[Layer],
    rows: Examples,
    batch: usize,
) -> Result<(f32, Vec<Array2<f32>>)> {
    let (mut x, mut inputs) = (rows.features, Vec::new());
    for layer in layers {
        let output = layer.forward(&x);
        inputs.push(std::mem::replace(&mut x, output));
    }
    let (loss, mut delta) = cross_entropy(x, &rows.labels, batch)?;
    let mut gradients = Vec::new();
    for (index, (layer, input)) in layers.iter().zip(&inputs).enumerate().rev() {
        gradients.insert(0, layer.gradient(input, &delta));
        if index > 0 {
            delta = layer.backward(input, &delta);
        }
    }
    Ok((loss, gradients))
}

pub fn accuracy(layers: &[Layer], rows: &Examples) -> Result<f64> {
    let logits = layers.iter().fold(rows.features.clone(), |x, layer| layer.forward(&x));
    let guesses = aggregate_axis(&logits, Axis(1), ArgMax)?;
    let right =
        guesses.iter().zip(&rows.labels).filter(|&(&guess, &label)| guess == label as usize);
    Ok(right.count() as f64 / rows.len() as f64)
}

/// This worker's rows of each batch of an epoch, with the size of the whole batch.
pub fn batches(
    w: &Worker,
    (rows, batch): (usize, usize),
    seed: u64,
    epoch: u64,
) -> Result<Vec<(Vec<usize>, usize)>> {
    let sampler = Sampler::new(rows, batch, seed)?;
    let steps = epoch * sampler.steps_per_epoch()..;
    let sizes = (0..rows).step_by(batch).map(|first| batch.min(rows - first));
    Ok(steps.map(|step| sampler.rows(w, step)).zip(sizes).collect())
}

/// Adam with the usual constants.
pub struct Adam {
    rate: f32,
    /// β₁ and β₂ to the power of the number of steps.
    powers: (f32, f32),
    /// The running means of each weight's gradient and of its square.
    moments: Vec<(f32, f32)>,
}

impl Adam {
    pub fn new(rate: f32, weights: usize) -> Self {
        Adam { rate, powers: (1.0, 1.0), moments: vec![(0.0, 0.0); weights] }
    }

    pub fn state_bytes(&self) -> usize {
        size_of_val(&self.moments[..])
    }

    pub fn step<'a>(
        &mut self,
        weights: impl IntoIterator<Item = &'a mut f32>,
        gradient: impl IntoIterator<Item = &'a f32>,
    ) {
        self.powers = (self.powers.0 * 0.9, self.powers.1 * 0.999);
        let (first, second) = (1.0 - self.powers.0, 1.0 - self.powers.1);
        for ((weight, g), (m, v)) in weights.into_iter().zip(gradient).zip(&mut self.moments) {
            *m = 0.9 * *m + 0.1 * g;
            *v = 0.999 * *v + 0.001 * g * g;
            *weight -= self.rate * (*m / first) / ((*v / second).sqrt() + 1e-8);
        }
    }
}

/// The largest difference between the elements of two matrices; NaN if any is.
#[cfg(test)]
pub fn distance(a: &ArrayRef2<f32>, b: &ArrayRef2<f32>) -> f32 {
    assert_eq!(a.dim(), b.dim());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(0.0)
}
