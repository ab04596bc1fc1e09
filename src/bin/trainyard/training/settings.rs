//! The training settings: their flags, limits and defaults.

use trainyard::{Error, Result};

use crate::units::{self, count};

const MAX_STEPS: usize = 10_000_000;
const MAX_BATCH: usize = 1_000_000;

/// By default, training takes this many steps or this many epochs, whichever is more.
const DEFAULT_STEPS: usize = 1000;
const DEFAULT_EPOCHS: f64 = 3.0;
const DEFAULT_CHECKPOINT_STEPS: usize = 80;

/// The flags that say how to train.
#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct TrainingArgs {
    /// Steps of gradient descent [default: 1000, or 3 epochs if that is more]
    #[arg(long, value_name = "N", value_parser = count::<MAX_STEPS>)]
    steps: Option<usize>,
    /// Passes over the training rows, in place of --steps
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    #[arg(value_parser = |text: &str| units::number(text, 0.001, 1e6))]
    epochs: Option<f64>,
    /// Rows in a step, divided among the workers
    #[arg(long, visible_alias = "batch-size", value_name = "ROWS", default_value_t = 128)]
    #[arg(value_parser = count::<MAX_BATCH>)]
    batch: usize,
    /// The first step's rate, which falls in a straight line to 0 [default: from the data's scale]
    #[arg(long, visible_alias = "lr", value_name = "RATE", value_parser = rate)]
    learning_rate: Option<f32>,
    /// How many steps ssp lets a worker run ahead of the slowest
    #[arg(long, value_name = "STEPS", default_value_t = 3)]
    staleness: u32,
    /// Steps between the averagings of local, and between the points of every loss curve
    #[arg(long, value_name = "STEPS", default_value_t = 8, value_parser = count::<MAX_STEPS>)]
    average_every: usize,
    /// Steps between checkpoints [default: 80 with --checkpoint-dir or --crash-every, else none]
    #[arg(long, value_name = "STEPS", value_parser = count::<MAX_STEPS>)]
    checkpoint_every: Option<usize>,
    /// Decides the order of the rows and, in the simulator, noise and crashes
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

/// How to train.
#[derive(Clone, Copy)]
pub struct Settings {
    pub steps: usize,
    /// Rows in one step, over all workers.
    pub batch: usize,
    /// The first step's learning rate, if the user chose one.
    pub rate: Option<f32>,
    /// Steps in a round. The loss is recorded after each round, and `local` averages its models
    /// then.
    pub round: usize,
    /// How many steps `ssp` lets a worker run ahead of the slowest.
    pub staleness: u64,
    /// Steps between checkpoints, if there are any.
    pub checkpoint_every: Option<usize>,
    pub seed: u64,
}

impl TrainingArgs {
    /// The settings for `rows` training rows. A job that `recovers` takes checkpoints unasked.
    pub fn settings(&self, rows: usize, recovers: bool) -> Result<Settings> {
        let steps_in = |epochs: f64| (epochs * rows as f64 / self.batch as f64).ceil() as usize;
        let steps = self.steps.or(self.epochs.map(steps_in));
        let steps = steps.unwrap_or(steps_in(DEFAULT_EPOCHS).clamp(DEFAULT_STEPS, MAX_STEPS));
        if steps > MAX_STEPS {
            return Err(Error::other(format!(
                "--epochs comes to {steps} steps; the limit is {MAX_STEPS}. Lower it, or raise --batch"
            )));
        }
        Ok(Settings {
            steps,
            batch: self.batch,
            rate: self.learning_rate,
            round: self.average_every,
            staleness: self.staleness.into(),
            checkpoint_every: self
                .checkpoint_every
                .or(recovers.then_some(DEFAULT_CHECKPOINT_STEPS)),
            seed: self.seed,
        })
    }
}

fn rate(text: &str) -> Result<f32, String> {
    let rate = text.trim().parse().ok().filter(|rate: &f32| *rate > 0.0 && rate.is_finite());
    rate.ok_or_else(|| "it must be a number above 0 and under 3e38, such as 0.1".into())
}
