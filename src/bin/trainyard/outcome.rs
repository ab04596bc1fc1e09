//! Runs one strategy on a cluster of any engine, and measures the result.

use std::time::Duration;

use serde::Serialize;
use trainyard::{Cluster, Engine, Error, Point, Result};

use crate::job::{Job, LOSS};
use crate::softmax;
use crate::strategy::Strategy;

/// The common target is this many times the loss that the weakest strategy reaches. All then get
/// there, and before their curves flatten, where a hair's breadth of loss is a long time.
const TARGET_MARGIN: f64 = 1.25;

/// What came of one run. The field names are those of the JSON output.
#[derive(Serialize)]
pub struct Outcome {
    pub strategy: Strategy,
    pub test_accuracy: f64,
    pub test_log_loss: f64,
    pub seconds: f64,
    /// Time spent waiting, over time spent waiting or computing, of all workers together.
    pub waiting_share: f64,
    /// The payload that all workers handed to their calls.
    pub bytes_sent: u64,
    pub target_loss: f64,
    pub seconds_to_target: Option<f64>,
    #[serde(skip)]
    losses: Vec<Point>,
}

/// Finds a training loss that all reach, and notes when each did.
pub fn set_common_target(outcomes: &mut [Outcome]) -> f64 {
    let target = TARGET_MARGIN * outcomes.iter().map(Outcome::best_loss).fold(0.0, f64::max);
    for outcome in outcomes {
        (outcome.target_loss, outcome.seconds_to_target) = (target, outcome.seconds_to(target));
    }
    target
}

impl Outcome {
    pub fn measure(strategy: Strategy, job: &Job, cluster: &Cluster<impl Engine>) -> Result<Self> {
        let run = cluster.run(async |worker| strategy.train(&worker, job).await)?;
        let weights =
            run.outputs().first().ok_or_else(|| Error::other("no worker returned a model"))?;
        let score = softmax::score(weights, &job.data.test, 0..job.data.test.len());
        tracing::info!(%strategy, accuracy = score.accuracy, elapsed = ?run.elapsed(), "trained");

        let waiting: Duration = run.workers().iter().map(|worker| worker.waiting).sum();
        let computing: Duration = run.workers().iter().map(|worker| worker.computing).sum();
        Ok(Self {
            strategy,
            test_accuracy: score.accuracy,
            test_log_loss: score.log_loss,
            seconds: run.elapsed().as_secs_f64(),
            waiting_share: waiting.div_duration_f64(waiting + computing),
            bytes_sent: run.workers().iter().map(|worker| worker.bytes_sent).sum(),
            target_loss: 0.0,
            seconds_to_target: None,
            losses: run.series(LOSS)?.to_vec(),
        })
    }

    /// The lowest training loss that was recorded.
    fn best_loss(&self) -> f64 {
        self.losses.iter().map(|point| point.value).fold(f64::INFINITY, f64::min)
    }

    /// When the training loss was first seen at or below `target`.
    fn seconds_to(&self, target: f64) -> Option<f64> {
        self.losses.iter().find(|point| point.value <= target).map(|point| point.time.as_secs_f64())
    }
}
