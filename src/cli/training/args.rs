//! The flags that say how to train, with their limits and defaults.

use anyhow::{Result, ensure};

use crate::cli::units::{self, count};

const MAX_STEPS: usize = 10_000_000;
const MAX_BATCH: usize = 1_000_000;

/// By default, training takes this many steps or this many epochs, whichever is more.
const DEFAULT_STEPS: usize = 1000;
const DEFAULT_EPOCHS: f64 = 3.0;
const DEFAULT_CHECKPOINT_STEPS: usize = 80;

/// The flags that say how to train.
#[derive(Clone, Copy, clap::Args)]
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
    pub batch: usize,
    /// The first step's rate, which falls in a straight line to 0 [default: from the data's scale]
    #[arg(long, visible_alias = "lr", value_name = "RATE", value_parser = rate)]
    pub learning_rate: Option<f32>,
    /// How many steps ssp lets a worker run ahead of the slowest
    #[arg(long, value_name = "STEPS", default_value_t = 3)]
    pub staleness: u32,
    /// Steps between the averagings of local, and between the points of every loss curve
    #[arg(long, value_name = "STEPS", default_value_t = 8, value_parser = count::<MAX_STEPS>)]
    pub average_every: usize,
    /// Steps between checkpoints [default: 80 with --checkpoint-dir or --crash-every, else none]
    #[arg(long, value_name = "STEPS", value_parser = count::<MAX_STEPS>)]
    checkpoint_every: Option<usize>,
    /// Decides the order of the rows and, in the simulator, noise and crashes
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

impl TrainingArgs {
    /// The steps to take on so many training rows.
    pub fn steps(&self, rows: usize) -> Result<usize> {
        let steps_in = |epochs: f64| (epochs * rows as f64 / self.batch as f64).ceil() as usize;
        let steps = self.steps.or(self.epochs.map(steps_in));
        let steps = steps.unwrap_or(steps_in(DEFAULT_EPOCHS).clamp(DEFAULT_STEPS, MAX_STEPS));
        ensure!(
            steps <= MAX_STEPS,
            "--epochs comes to {steps} steps; the limit is {MAX_STEPS}. Lower it, or raise --batch"
        );
        Ok(steps)
    }

    /// The steps between checkpoints, if there are any. A job that `recovers` takes them unasked.
    pub fn checkpoint_every(&self, recovers: bool) -> Option<usize> {
        self.checkpoint_every.or(recovers.then_some(DEFAULT_CHECKPOINT_STEPS))
    }
}

fn rate(text: &str) -> Result<f32, String> {
    let rate = text.trim().parse().ok().filter(|rate: &f32| *rate > 0.0 && rate.is_finite());
    rate.ok_or_else(|| "it must be a number above 0 and under 3e38, such as 0.1".into())
}
