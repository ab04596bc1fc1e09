//! What the user sees of a run: its progress, its loss curve, and that it resumes a checkpoint.

use std::sync::OnceLock;

use trainyard::ndarray::ArrayRef2;
use trainyard::{Result, Table, Worker};

use super::job::Job;
use super::rounds::Rounds;
use crate::progress::Progress;
use crate::{output, units};

/// The series that holds the training loss: a point at the start of each round, and one at the end
/// of the run. A point's step is the number of steps that the model has taken.
pub const LOSS: &str = "training loss";

/// The workers of one run in this process share one monitor. Nothing here takes simulated time.
pub struct Monitor<'a> {
    job: &'a Job,
    /// The one worker that reports.
    rank: usize,
    progress: Progress,
    first_step: OnceLock<usize>,
}

impl<'a> Monitor<'a> {
    /// `rank` should be a quick worker. Under `async` a slow one would see the others' progress
    /// long after they had made it.
    pub fn new(job: &'a Job, title: String, rank: usize) -> Self {
        let progress = Progress::new(title, job.settings.steps as u64);
        Self { job, rank, progress, first_step: OnceLock::new() }
    }

    /// Notes where `worker` starts. Only its first start can be from the checkpoint directory; later
    /// ones follow simulated crashes.
    pub fn start(&self, worker: &Worker, rounds: &Rounds<'_>) {
        let steps_done = rounds.steps_done;
        if worker.rank() == self.rank && self.first_step.set(steps_done).is_ok() && steps_done > 0 {
            let resized = rounds.resized_from.map(|stored| {
                format!(" by {}, on {} now", units::show_workers(stored), worker.world_size())
            });
            output::remark(format_args!(
                "note: resuming from --checkpoint-dir, where {steps_done} of {} steps are done{}; \
                 give another directory to start afresh",
                self.job.settings.steps,
                resized.unwrap_or_default()
            ));
        }
    }

    /// Records the loss of a model that has taken `steps` steps.
    pub fn record(&self, worker: &Worker, weights: &ArrayRef2<f32>, steps: usize) {
        if worker.rank() == self.rank {
            worker.record(LOSS, steps as u64, self.job.training_loss(weights));
            self.progress.reach(steps as u64);
        }
    }

    /// Does what [`record`](Self::record) does, for a model in a table. `peek` overtakes the worker's own adds, so
    /// call this after a read, which has waited for them.
    pub async fn record_table(
        &self,
        worker: &Worker,
        model: &Table<f32>,
        steps: usize,
    ) -> Result<()> {
        if worker.rank() == self.rank {
            self.record(worker, &model.peek().await?, steps);
        }
        Ok(())
    }
}
