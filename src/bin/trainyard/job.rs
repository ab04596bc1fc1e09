//! What every strategy has in common: the data, the order of batches, the learning rate and the cost of a step.
//!
//! A step's batch has a fixed size and is divided among the workers, so more workers do the same
//! job sooner. Batch and rate follow from the step's number alone: a trainer's whole state is its
//! weights and how far it has come.

use std::time::Duration;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use trainyard::Worker;
use trainyard::ndarray::{Array2, ArrayRef2};

use crate::data::{Dataset, Examples};
use crate::softmax;

/// The series in which rank 0 records the training loss.
pub const LOSS: &str = "training loss";

/// The training loss is taken on at most this many rows, so that watching costs less than training.
const LOSS_ROWS: usize = 512;

/// How to train.
#[derive(Clone, Copy)]
pub struct Settings {
    pub steps: usize,
    /// Rows in one step, over all workers.
    pub batch: usize,
    /// Steps in a round. The loss is recorded after each round, and `local` averages its models then.
    pub round: usize,
    /// How many steps `ssp` lets a worker run ahead of the slowest.
    pub staleness: u64,
    /// What one row's gradient costs a simulated worker.
    pub row_time: Duration,
    /// Decides the order of the rows.
    pub seed: u64,
    /// Steps between checkpoints, if there are any.
    pub checkpoint_every: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            steps: 240,
            batch: 128,
            round: 8,
            staleness: 3,
            row_time: Duration::from_micros(50),
            seed: 0,
            checkpoint_every: None,
        }
    }
}

/// A data set, ready to be trained on by any number of workers.
pub struct Job {
    pub data: Dataset,
    pub settings: Settings,
    /// The training rows, shuffled once. Batches go round and round this list.
    order: Vec<usize>,
    first_rate: f32,
    checksum: u32,
}

impl Job {
    pub fn new(data: Dataset, settings: Settings) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(settings.seed);
        let mut order: Vec<usize> = (0..data.train.len()).collect();
        order.sort_by_cached_key(|_| random.next_u64());
        let first_rate = first_rate(&data.train, sample(&order));
        let checksum = checksum(&data.train);
        Self { data, settings, order, first_rate, checksum }
    }

    /// The shape of the weights.
    pub fn shape(&self) -> (usize, usize) {
        softmax::shape(&self.data)
    }

    /// All that decides the trained model, strategy and workers aside.
    pub fn identity(&self) -> String {
        let Settings { steps, batch, round, staleness, seed, .. } = self.settings;
        format!(
            "{} rows of {} features (checksum {:08x}) with --steps {steps} --batch {batch} \
             --learning-rate {} --average-every {round} --staleness {staleness} --seed {seed}",
            self.data.train.len(),
            self.data.train.feature_count(),
            self.checksum,
            self.first_rate
        )
    }

    /// The learning rate, which falls in a straight line to 0 so that the noise of small batches dies down.
    pub fn rate(&self, step: usize) -> f32 {
        self.first_rate * (1.0 - step as f32 / self.settings.steps as f32)
    }

    /// How many rows of each batch are this worker's: none, if workers outnumber the rows and it is among the last.
    pub fn rows_per_step(&self, worker: &Worker) -> usize {
        worker.share(self.settings.batch).len()
    }

    /// This worker's part of a step of gradient descent. The parts of all workers add up to the whole step.
    pub async fn update(
        &self,
        worker: &Worker,
        weights: &ArrayRef2<f32>,
        step: usize,
        rate: f32,
    ) -> Array2<f32> {
        let Settings { batch, row_time, .. } = self.settings;
        let rows =
            worker.share(batch).map(|place| self.order[(step * batch + place) % self.order.len()]);
        let cost = row_time.saturating_mul(rows.len().try_into().unwrap_or(u32::MAX));
        let gradient = softmax::gradient(weights, &self.data.train, rows);
        worker.spend(cost).await;
        gradient * (-rate / batch as f32)
    }

    /// Whether this worker records the loss after `steps` steps. The last point is left to the end of
    /// the run, when all updates have arrived.
    pub fn is_watched(&self, worker: &Worker, steps: usize) -> bool {
        worker.rank() == 0 && steps < self.settings.steps
    }

    /// On rank 0, records the training loss after `steps` steps. This takes no simulated time.
    pub fn record_loss(&self, worker: &Worker, weights: &ArrayRef2<f32>, steps: usize) {
        if worker.rank() == 0 {
            let score =
                softmax::score(weights, &self.data.train, sample(&self.order).iter().copied());
            worker.record(LOSS, steps as u64, score.log_loss);
        }
    }
}

fn checksum(examples: &Examples) -> u32 {
    let (mut hasher, mut words) = (crc32fast::Hasher::new(), Vec::new());
    for row in 0..examples.len() {
        words.clear();
        words.push((examples.label(row) as u32).to_le());
        for (feature, value) in examples.features(row) {
            words.push((feature as u32).to_le());
            words.push(value.to_bits().to_le());
        }
        hasher.update(bytemuck::cast_slice(&words));
    }
    hasher.finalize()
}

fn sample(order: &[usize]) -> &[usize] {
    &order[..order.len().min(LOSS_ROWS)]
}

/// A learning rate that suits the data's scale. The loss curves no more sharply than the largest
/// eigenvalue of the inputs' second moments allows, and power iteration finds that eigenvalue.
fn first_rate(examples: &Examples, rows: &[usize]) -> f32 {
    const ITERATIONS: usize = 10;
    // Descent is stable up to 4 where the loss curves most. A model that has learnt a little sees
    // far less curvature, so twice that learns sooner; twice again is too much for stale gradients.
    const RATE_TIMES_EIGENVALUE: f32 = 8.0;

    let mut direction = vec![1.0_f32; examples.feature_count() + 1];
    let mut eigenvalue = 1.0;
    for _ in 0..ITERATIONS {
        let mut image = vec![0.0; direction.len()];
        for &row in rows {
            let projection: f32 =
                softmax::inputs(examples, row).map(|(input, x)| x * direction[input]).sum();
            for (input, x) in softmax::inputs(examples, row) {
                image[input] += x * projection / rows.len() as f32;
            }
        }
        eigenvalue = image.iter().map(|x| x * x).sum::<f32>().sqrt();
        direction = image.iter().map(|x| x / eigenvalue).collect();
    }
    RATE_TIMES_EIGENVALUE / eigenvalue
}
