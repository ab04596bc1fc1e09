//! The figures of a finished run, and the loss that several runs are timed to.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use trainyard::{Point, Run};

use super::time_to_loss::{Reading, TimeToLoss, mean};
use crate::cli::training::job::Job;
use crate::cli::training::strategy::Strategy;
use crate::cli::training::{LOSS, Weights, softmax};

/// A run has diverged if it ends with this many times the loss that it began with. Data with
/// nothing to learn ends near where it began.
const DIVERGED: f64 = 2.0;

/// What came of one run, under one seed or several. The field names are those of the JSON output.
#[derive(Serialize)]
pub struct RunFigures {
    pub strategy: Strategy,
    pub workers: usize,
    pub test_accuracy: f64,
    pub test_log_loss: f64,
    pub seconds: f64,
    pub target_loss: f64,
    /// This is `None` if the run diverged, or ended above the target.
    #[serde(flatten, serialize_with = "seconds_and_margin")]
    pub time_to_target: Option<TimeToLoss>,
    /// Time spent waiting, over time spent waiting or computing, of all workers together.
    pub waiting_share: f64,
    /// The payload that all workers handed to their calls.
    pub bytes_sent: u64,
    pub restarts: u64,
    pub diverged: bool,
    /// Whether the verdict advises this run.
    pub recommended: bool,
    /// Whether the verdict is undecided between this run and others.
    pub undecided: bool,
    /// The number of seeds. Times, bytes and restarts are means over them.
    pub repeats: usize,
    /// The steps that a checkpoint already held. Times and bytes cover the other steps only.
    pub resumed_steps: usize,
    /// Whether the training loss ended below that of an untrained model.
    #[serde(skip)]
    pub has_learnt: bool,
    #[serde(skip)]
    final_loss: f64,
    #[serde(skip)]
    curves: Vec<Vec<Reading>>,
}

impl RunFigures {
    /// What depends on the other runs is left for [`set_common_target`] and the verdict.
    pub fn measure(strategy: Strategy, job: &Job, run: &Run<Weights>) -> Result<Self> {
        let weights = run.output(0).context("rank 0 returned no model")?;
        let score = softmax::score(weights, &job.data.test, 0..job.data.test.len());
        tracing::info!(%strategy, accuracy = score.accuracy, elapsed = ?run.elapsed(), "trained");

        let losses = run.series(LOSS)?;
        let final_loss = losses.last().map_or(f64::NAN, |point| point.value);
        let is_sound = final_loss <= DIVERGED * job.first_loss()
            && weights.iter().all(|weight| weight.is_finite());
        let reading = |point: &Point| Reading { time: point.time, loss: point.value };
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
            time_to_target: None,
            waiting_share: if busy.is_zero() { 0.0 } else { waiting.div_duration_f64(busy) },
            bytes_sent: stats.iter().map(|worker| worker.bytes_sent).fold(0, u64::saturating_add),
            restarts: stats.iter().map(|worker| u64::from(worker.restarts)).sum(),
            diverged: !is_sound,
            recommended: false,
            undecided: false,
            repeats: 1,
            resumed_steps: losses.first().map_or(0, |point| point.step as usize),
            has_learnt: is_sound && final_loss < job.first_loss(),
            final_loss,
            curves: vec![losses.iter().map(reading).collect()],
        })
    }

    /// Joins the outcomes of one run under one or more seeds. The model is the first seed's.
    pub fn over_seeds(mut runs: Vec<Self>) -> Self {
        let mean = |of: fn(&Self) -> f64| mean(runs.iter().map(of));
        Self {
            seconds: mean(|run| run.seconds),
            waiting_share: mean(|run| run.waiting_share),
            bytes_sent: mean(|run| run.bytes_sent as f64).round() as u64,
            // Rounding up keeps a rare crash from showing as none.
            restarts: mean(|run| run.restarts as f64).ceil() as u64,
            repeats: runs.len(),
            diverged: runs.iter().any(|run| run.diverged),
            has_learnt: runs.iter().all(|run| run.has_learnt),
            final_loss: runs.iter().map(|run| run.final_loss).fold(f64::NAN, f64::max),
            curves: runs.iter_mut().flat_map(|run| std::mem::take(&mut run.curves)).collect(),
            ..runs.swap_remove(0)
        }
    }

    pub fn title(&self) -> String {
        self.strategy.title(self.workers)
    }

    /// Says that the run diverged and what to do about it, if it did.
    pub fn divergence(&self, job: &Job) -> Option<String> {
        let course = format!("from {:.3} to {:.3e}", job.first_loss(), self.final_loss);
        let fix = format!("Try a lower rate, such as --learning-rate {:.1e}", job.safer_rate());
        let title = self.title();
        self.diverged.then(|| format!("{title} diverged: the training loss went {course}. {fix}"))
    }
}

/// Chooses a training loss that every run which learnt ends below, and times the runs to it.
///
/// The target follows from the runs' final losses, which are steady because the rate has fallen to
/// 0. It lies a little above the highest of them: where a curve is flat, a tiny change of loss is a
/// long time. It also lies most of the way down from the first loss, or it would be met at once.
pub fn set_common_target(outcomes: &mut [RunFigures], job: &Job) {
    let highest_of = |counts: fn(&&RunFigures) -> bool| {
        outcomes.iter().filter(counts).map(|run| run.final_loss).reduce(f64::max)
    };
    let highest =
        highest_of(|run| run.has_learnt).or(highest_of(|run| !run.diverged)).unwrap_or(0.0);
    let target = highest + (0.25 * highest).min(0.02 * (job.first_loss() - highest)).max(0.0);
    for run in outcomes {
        run.target_loss = target;
        run.time_to_target = TimeToLoss::measure(&run.curves, target).filter(|_| !run.diverged);
    }
}

fn seconds_and_margin<S: Serializer>(time: &Option<TimeToLoss>, to: S) -> Result<S::Ok, S::Error> {
    let mut fields = to.serialize_map(Some(2))?;
    fields.serialize_entry("seconds_to_target", &time.map(|time| time.seconds))?;
    fields.serialize_entry("seconds_to_target_margin", &time.map(|time| time.margin))?;
    fields.end()
}
