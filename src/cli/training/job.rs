//! What every strategy has in common: the data, the order of batches, the learning rate and the
//! cost of a step.
//!
//! A step's batch has a fixed size and is divided among the workers, so more workers do the same
//! job sooner. Batch and rate follow from the step's number alone: a trainer's whole state is its
//! weights and how far it has come.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use parking_lot::Mutex;
use trainyard::ndarray::{Array2, ArrayRef2, ArrayView2, Axis, Slice};
use trainyard::{Cluster, Sim, Worker};

use super::args::TrainingArgs;
use super::part::Part;
use super::scenario::Scenario;
use super::softmax;
use crate::cli::data::{Dataset, Examples};
use crate::cli::units::show_bytes;

/// The training loss is taken on at most this many rows, so that watching costs less than training.
const LOSS_ROWS: usize = 512;

/// What one row's gradient costs a simulated worker, unless the user says.
const ROW_TIME: Duration = Duration::from_micros(50);

/// Under `--model-size`, a smaller model gets rows of zeros. Stored checkpoints have those rows, and
/// resume only with the same shape.
const FEWEST_SCALED_WEIGHTS: usize = 17;

/// A data set, ready to be trained on by any number of workers.
pub struct Job<'a> {
    /// The training rows are shuffled once. Batches go round and round them.
    pub data: Dataset,
    pub args: TrainingArgs,
    pub scenario: &'a Scenario,
    pub steps: usize,
    pub checkpoint_every: Option<usize>,
    /// What a whole batch costs one simulated worker.
    pub step_time: Duration,
    /// The shape of the weights that are trained, padding included.
    pub shape: (usize, usize),
    /// Whether a whole batch leaves most of the model alone.
    batch_is_sparse: bool,
    /// The last step that `batch_part` was asked for, and its answer.
    last_batch_part: Mutex<Option<(usize, Arc<Part>)>>,
    /// The first step's rate if the user gives none.
    default_rate: f32,
    /// The checksum of the training rows, before they are shuffled.
    checksum: u32,
}

impl<'a> Job<'a> {
    /// A job that `is_resumable` keeps its checkpoints in a directory.
    pub fn new(
        mut data: Dataset,
        args: TrainingArgs,
        scenario: &'a Scenario,
        is_resumable: bool,
    ) -> Result<Self> {
        let checksum = checksum(&data.train);
        data.train.shuffle(args.seed);
        let mut shape = (data.train.feature_count() + 1, data.classes);
        if scenario.model_size.is_some() {
            shape.0 = shape.0.max(FEWEST_SCALED_WEIGHTS.div_ceil(shape.1));
        }
        let mut job = Self {
            args,
            scenario,
            steps: args.steps(data.train.len())?,
            checkpoint_every: args.checkpoint_every(is_resumable || scenario.has_crashes()),
            step_time: scenario.step_time.unwrap_or(ROW_TIME * args.batch as u32),
            shape,
            batch_is_sparse: false,
            last_batch_part: Mutex::new(None),
            default_rate: default_rate(&data.train),
            checksum,
            data,
        };
        job.batch_is_sparse = job.part(0, 0..args.batch).len(shape.0) < shape.0 / 2;
        Ok(job)
    }

    /// The simulated cluster of this size.
    pub fn cluster(&self, workers: usize) -> Result<Cluster<Sim>> {
        Ok(self.scenario.cluster(workers, self.model_bytes())?.seed(self.args.seed))
    }

    pub fn without_padding<'w>(&self, weights: &'w ArrayRef2<f32>) -> ArrayView2<'w, f32> {
        weights.slice_axis(Axis(0), Slice::from(..=self.data.train.feature_count()))
    }

    fn model_bytes(&self) -> f64 {
        (self.shape.0 * self.shape.1 * size_of::<f32>()) as f64
    }

    /// The loss before training, when all classes are equally likely.
    pub fn first_loss(&self) -> f64 {
        libm::log(self.data.classes as f64)
    }

    fn first_rate(&self) -> f32 {
        self.args.learning_rate.unwrap_or(self.default_rate)
    }

    /// A rate to try after a run has diverged.
    pub fn safer_rate(&self) -> f32 {
        self.default_rate.min(self.first_rate() / 4.0)
    }

    /// The settings in words, a line each.
    pub fn describe(&self, workers: usize) -> Vec<String> {
        let Self { steps, checkpoint_every, args: TrainingArgs { batch, .. }, .. } = *self;
        // The rate is shown with four significant digits, and without an exponent.
        let rate = format!("{:.3e}", self.first_rate()).parse().unwrap_or(self.first_rate());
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

    /// All that decides the trained model, strategy and workers aside. Checkpoints store this text
    /// and are resumed only if it matches, so its wording must not change.
    pub fn identity(&self) -> String {
        let Self { steps, checksum, data: Dataset { train, .. }, .. } = self;
        let TrainingArgs { batch, average_every, staleness, seed, .. } = self.args;
        let size = format!("{} rows of {} features", train.len(), train.feature_count());
        format!(
            "{size} (checksum {checksum:08x}) with --steps {steps} --batch {batch} \
             --learning-rate {} --average-every {average_every} --staleness {staleness} --seed {seed}",
            self.first_rate()
        )
    }

    /// The learning rate, which falls in a straight line to 0 so that the noise of small batches
    /// dies down.
    pub fn rate(&self, step: usize) -> f32 {
        self.first_rate() * (1.0 - step as f32 / self.steps as f32)
    }

    /// The part of the model that this worker's rows of a step touch.
    pub fn own_part(&self, worker: &Worker, step: usize) -> Part {
        self.part(step, worker.share(self.args.batch))
    }

    /// The part of the model that all workers' rows of a step touch.
    ///
    /// Listing it takes as long as a whole batch, and every worker asks for it at every step. So
    /// the first worker of this process to ask lists it for all.
    pub fn batch_part(&self, step: usize) -> Arc<Part> {
        if !self.batch_is_sparse {
            return Arc::new(Part::Whole);
        }
        let mut last = self.last_batch_part.lock();
        last.take_if(|(listed_step, _)| *listed_step != step);
        let list = || (step, Arc::new(self.part(step, 0..self.args.batch)));
        Arc::clone(&last.get_or_insert_with(list).1)
    }

    fn part(&self, step: usize, places: Range<usize>) -> Part {
        if !self.data.train.is_sparse() {
            return Part::Whole;
        }
        let inputs = self.rows(step, places).flat_map(|row| softmax::inputs(&self.data.train, row));
        Part::Rows(inputs.map(|(input, _)| input).sorted_unstable().dedup().collect())
    }

    fn rows(&self, step: usize, places: Range<usize>) -> impl ExactSizeIterator<Item = usize> {
        places.map(move |place| (step * self.args.batch + place) % self.data.train.len())
    }

    /// This worker's share of a step of gradient descent; the shares of all workers add up to the
    /// whole step. The result holds `part` of the model, and `weights` hold that part or the whole.
    pub async fn update(
        &self,
        worker: &Worker,
        part: &Part,
        weights: &ArrayRef2<f32>,
        step: usize,
        rate: f32,
    ) -> Array2<f32> {
        let batch = self.args.batch;
        let rows = self.rows(step, worker.share(batch));
        let cost = self.step_time * rows.len() as u32 / batch as u32;
        let gradient = softmax::gradient(weights, part, &self.data.train, rows);
        worker.spend(cost).await;
        gradient * (-rate / batch as f32)
    }

    /// The loss on a fixed sample of the training rows.
    pub fn training_loss(&self, weights: &ArrayRef2<f32>) -> f64 {
        softmax::score(weights, &self.data.train, sample(&self.data.train)).log_loss
    }
}

fn checksum(examples: &Examples) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    let mut words = Vec::new();
    for row in 0..examples.len() {
        words.clear();
        words.push((examples.label(row) as u32).to_le());
        for (feature, value) in examples.features(row) {
            words.extend([feature as u32, value.to_bits()].map(u32::to_le));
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
fn default_rate(examples: &Examples) -> f32 {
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
