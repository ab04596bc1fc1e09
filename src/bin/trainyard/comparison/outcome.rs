//! Runs one strategy on a cluster of any engine, and measures the result.

use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use trainyard::{Cluster, Engine, Error, ErrorKind, Point, Result, Run};

use crate::output::Draft;
use crate::progress::Progress;
use crate::training::job::{Job, LOSS};
use crate::training::softmax;
use crate::training::strategy::{Strategy, Weights};
use crate::units::show_workers;

/// A run has diverged if it ends with this many times the loss that it began with. Data with
/// nothing to learn ends near where it began.
const DIVERGED: f64 = 2.0;

/// What came of one run. The field names are those of the JSON output.
#[derive(Serialize)]
pub struct Outcome {
    pub strategy: Strategy,
    pub workers: usize,
    pub test_accuracy: f64,
    pub test_log_loss: f64,
    pub seconds: f64,
    pub target_loss: f64,
    pub seconds_to_target: Option<f64>,
    /// Time spent waiting, over time spent waiting or computing, of all workers together.
    pub waiting_share: f64,
    /// The payload that all workers handed to their calls.
    pub bytes_sent: u64,
    pub restarts: u64,
    pub diverged: bool,
    #[serde(skip)]
    losses: Vec<Point>,
}

/// Trains with `strategy`, behind a progress bar.
pub fn run(strategy: Strategy, job: &Job, cluster: &Cluster<impl Engine>) -> Result<Run<Weights>> {
    let title = title(strategy, cluster.world_size());
    let progress = Progress::new(title.clone(), job.settings.steps as u64);
    let run = cluster.run(async |worker| strategy.train(&worker, job, &progress).await);
    run.map_err(|error| match error.kind() {
        ErrorKind::TimeLimit => {
            let flags = match job.settings.checkpoint_every {
                Some(_) => "--checkpoint-every, --crash-every, --restart-delay and --step-time",
                None => "--steps, --step-time, --latency and --bandwidth",
            };
            Error::other(format!("{title} cannot finish: {error}\nSee {flags}."))
        }
        _ => error,
    })
}

/// [`run`], with a trace that replaces `file` if the run finishes.
pub fn trace(
    strategy: Strategy,
    job: &Job,
    cluster: Cluster<impl Engine>,
    file: &Path,
) -> Result<Run<Weights>> {
    let draft = Draft::new(file)?;
    let run = run(strategy, job, &cluster.trace_to(draft.path()))?;
    draft.finish().map(|()| run)
}

/// What a run is called.
pub fn title(strategy: Strategy, workers: usize) -> String {
    format!("{strategy} on {}", show_workers(workers))
}

impl Outcome {
    pub fn measure(strategy: Strategy, job: &Job, run: &Run<Weights>) -> Result<Self> {
        let weights = run.output(0).ok_or_else(|| Error::other("rank 0 returned no model"))?;
        let score = softmax::score(weights, &job.data.test, 0..job.data.test.len());
        tracing::info!(%strategy, accuracy = score.accuracy, elapsed = ?run.elapsed(), "trained");

        let losses = run.series(LOSS)?.to_vec();
        let is_sound = losses.last().is_some_and(|last| last.value <= DIVERGED * job.first_loss());
        let stats = run.workers();
        let waiting: Duration = stats.iter().map(|worker| worker.waiting).sum();
        let busy = waiting + stats.iter().map(|worker| worker.computing).sum();
        Ok(Self {
            strategy,
            workers: stats.len(),
            test_accuracy: score.accuracy,
            test_log_loss: score.log_loss,
            seconds: run.elapsed().as_secs_f64(),
            target_loss: 0.0,
            seconds_to_target: None,
            waiting_share: if busy.is_zero() { 0.0 } else { waiting.div_duration_f64(busy) },
            bytes_sent: stats.iter().map(|worker| worker.bytes_sent).fold(0, u64::saturating_add),
            restarts: stats.iter().map(|worker| u64::from(worker.restarts)).sum(),
            diverged: !is_sound || weights.iter().any(|weight| !weight.is_finite()),
            losses,
        })
    }

    /// If the run diverged, says so, and what to do.
    pub fn divergence(&self, job: &Job) -> Option<String> {
        let last = self.losses.last().filter(|_| self.diverged)?.value;
        Some(format!(
            "{} diverged: the training loss went from {:.3} to {last:.3e}. \
             Try a lower rate, such as --learning-rate {:.1e}",
            title(self.strategy, self.workers),
            job.first_loss(),
            job.safer_rate()
        ))
    }

    fn best_loss(&self) -> f64 {
        self.losses.iter().map(|point| point.value).fold(f64::INFINITY, f64::min)
    }
}

/// Finds a training loss that all sound runs reach, and notes when each did.
///
/// It lies a little above the weakest run's best, because where a curve is flat a hair's breadth of
/// loss is a long time. It also lies most of the way down, or noisy data would meet it at once.
pub fn set_common_target(outcomes: &mut [Outcome], job: &Job) {
    let sound = outcomes.iter().filter(|outcome| !outcome.diverged);
    let weakest = sound.map(Outcome::best_loss).fold(0.0, f64::max);
    let target = weakest + (0.25 * weakest).min(0.02 * (job.first_loss() - weakest)).max(0.0);
    for outcome in outcomes {
        let reached = outcome.losses.iter().find(|point| point.value <= target);
        outcome.target_loss = target;
        outcome.seconds_to_target =
            reached.filter(|_| !outcome.diverged).map(|point| point.time.as_secs_f64());
    }
}
