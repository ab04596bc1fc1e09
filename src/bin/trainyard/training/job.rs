//! What every strategy has in common: the data, the order of batches, the learning rate and the
//! cost of a step.
//!
//! A step's batch has a fixed size and is divided among the workers, so more workers do the same
//! job sooner. Batch and rate follow from the step's number alone: a trainer's whole state is its
//! weights and how far it has come.

use std::ops::Range;
use std::time::Duration;

use trainyard::Worker;
use trainyard::ndarray::{Array2, ArrayRef2, ArrayView2, Axis, Slice};

use crate::data::{Dataset, Examples};
use crate::training::part::Part;
use crate::training::settings::Settings;
use crate::training::softmax;
use crate::units::show_bytes;

/// The series in which rank 0 records the training loss.
pub const LOSS: &str = "training loss";

/// The training loss is taken on at most this many rows, so that watching costs less than training.
const LOSS_ROWS: usize = 512;

/// What one row's gradient costs a simulated worker, unless the user says.
const ROW_TIME: Duration = Duration::from_micros(50);

/// The simulator scales no payload of up to 64 bytes, so a smaller model gets rows of zeros.
const FEWEST_SCALED_WEIGHTS: usize = 17;

/// What the job's work and traffic stand for in the simulator.
#[derive(Default)]
pub struct Costs {
    pub step_time: Option<Duration>,
    /// Whether the model's traffic stands for that of another size.
    pub is_scaled: bool,
}

/// A data set, ready to be trained on by any number of workers.
pub struct Job {
    /// The training rows are shuffled once. Batches go round and round them.
    pub data: Dataset,
    pub settings: Settings,
    /// What a whole batch costs one simulated worker.
    pub step_time: Duration,
    shape: (usize, usize),
    /// Whether a whole batch leaves most of the model alone.
    batch_is_sparse: bool,
    suited_rate: f32,
    first_rate: f32,
    checksum: u32,
}

impl Job {
    /// `data` has training rows and test rows.
    pub fn new(mut data: Dataset, settings: Settings, costs: Costs) -> Self {
        let checksum = checksum(&data.train);
        data.train.shuffle(settings.seed);
        let suited_rate = first_rate(&data.train);
        let mut shape = softmax::shape(&data);
        if costs.is_scaled {
            shape.0 = shape.0.max(FEWEST_SCALED_WEIGHTS.div_ceil(shape.1));
        }
        let mut job = Self {
            step_time: costs.step_time.unwrap_or(ROW_TIME * settings.batch as u32),
            batch_is_sparse: false,
            first_rate: settings.rate.unwrap_or(suited_rate),
            checksum,
            data,
            settings,
            shape,
            suited_rate,
        };
        job.batch_is_sparse =
            matches!(job.part(0, 0..settings.batch), Part::Rows(rows) if rows.len() < shape.0 / 2);
        job
    }

    /// The shape of the weights that are trained, padding included.
    pub fn shape(&self) -> (usize, usize) {
        self.shape
    }

    pub fn without_padding<'a>(&self, weights: &'a ArrayRef2<f32>) -> ArrayView2<'a, f32> {
        weights.slice_axis(Axis(0), Slice::from(..softmax::shape(&self.data).0))
    }

    pub fn model_bytes(&self) -> f64 {
        (self.shape.0 * self.shape.1 * size_of::<f32>()) as f64
    }

    /// The loss before training, when all classes are equally likely.
    pub fn first_loss(&self) -> f64 {
        libm::log(self.data.classes as f64)
    }

    /// A rate to try after a run has diverged.
    pub fn safer_rate(&self) -> f32 {
        self.suited_rate.min(self.first_rate / 4.0)
    }

    /// The settings in words, a line each.
    pub fn describe(&self, workers: usize) -> Vec<String> {
        let Settings { steps, batch, checkpoint_every, .. } = self.settings;
        // Four significant digits, without an exponent.
        let rate = format!("{:.3e}", self.first_rate).parse().unwrap_or(self.first_rate);
        let mut lines = vec![
            format!("softmax classifier of {}", show_bytes(self.model_bytes())),
            format!("{steps} steps of {batch} rows, at a rate from {rate} to 0"),
        ];
        lines.extend(checkpoint_every.map(|steps| format!("a checkpoint every {steps} steps")));
        if workers > batch {
            lines.push(format!("only {batch} workers get rows; raise --batch to use the others"));
        }
        lines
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

    /// The learning rate, which falls in a straight line to 0 so that the noise of small batches
    /// dies down.
    pub fn rate(&self, step: usize) -> f32 {
        self.first_rate * (1.0 - step as f32 / self.settings.steps as f32)
    }

    /// How many rows of each batch are this worker's: none, if workers outnumber the rows and it is
    /// among the last.
    pub fn rows_per_step(&self, worker: &Worker) -> usize {
        worker.share(self.settings.batch).len()
    }

    /// The part of the model that this worker's rows of a step touch.
    pub fn own_part(&self, worker: &Worker, step: usize) -> Part {
        self.part(step, worker.share(self.settings.batch))
    }

    /// The part of the model that all workers' rows of a step touch.
    pub fn batch_part(&self, step: usize) -> Part {
        // Every worker has to list them, which is not worth it for most of the model.
        if self.batch_is_sparse { self.part(step, 0..self.settings.batch) } else { Part::Whole }
    }

    fn part(&self, step: usize, places: Range<usize>) -> Part {
        if !self.data.train.is_sparse() {
            return Part::Whole;
        }
        let inputs = self.rows(step, places).flat_map(|row| softmax::inputs(&self.data.train, row));
        Part::of(inputs.map(|(input, _)| input).collect())
    }

    fn rows(&self, step: usize, places: Range<usize>) -> impl ExactSizeIterator<Item = usize> {
        places.map(move |place| (step * self.settings.batch + place) % self.data.train.len())
    }

    /// This worker's share of a step of gradient descent; the shares of all workers add up to the
    /// whole step. `weights` and the result hold `part` of the model.
    pub async fn update(
        &self,
        worker: &Worker,
        part: &Part,
        weights: &ArrayRef2<f32>,
        step: usize,
        rate: f32,
    ) -> Array2<f32> {
        let batch = self.settings.batch;
        let rows = self.rows(step, worker.share(batch));
        let cost = self.step_time * rows.len() as u32 / batch as u32;
        let gradient = softmax::gradient(weights, part, &self.data.train, rows);
        worker.spend(cost).await;
        gradient * (-rate / batch as f32)
    }

    /// Whether this worker records the loss after `steps` steps. The last point is left to the end
    /// of the run, when all updates have arrived.
    pub fn is_watched(&self, worker: &Worker, steps: usize) -> bool {
        worker.rank() == 0 && steps < self.settings.steps
    }

    /// On rank 0, records the training loss after `steps` steps. This takes no simulated time.
    pub fn record_loss(&self, worker: &Worker, weights: &ArrayRef2<f32>, steps: usize) {
        if worker.rank() == 0 {
            let score = softmax::score(weights, &self.data.train, sample(&self.data.train));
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

/// Some rows at random, given that `examples` are shuffled.
fn sample(examples: &Examples) -> Range<usize> {
    0..examples.len().min(LOSS_ROWS)
}

/// A learning rate that suits the data's scale. The loss curves no more sharply than the largest
/// eigenvalue of the inputs' second moments allows, and power iteration finds that eigenvalue.
fn first_rate(examples: &Examples) -> f32 {
    const ITERATIONS: usize = 10;
    // Descent is stable up to 4 where the loss curves most. A model that has learnt a little sees
    // far less curvature, so twice that learns sooner; twice again is too much for stale gradients.
    const RATE_TIMES_EIGENVALUE: f32 = 8.0;

    let rows = sample(examples);
    let mut direction = vec![1.0_f32; examples.feature_count() + 1];
    let mut eigenvalue = 1.0;
    for _ in 0..ITERATIONS {
        let mut image = vec![0.0; direction.len()];
        for row in rows.clone() {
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
