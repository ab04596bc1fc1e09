//! A job's steps in rounds of `--average-every`, and the checkpoints between the rounds.

use std::ops::Range;

use trainyard::ndarray::{Array2, ArrayView2};
use trainyard::{Error, Result, Worker};

use super::job::Job;
use super::strategy::Strategy;
use crate::cli::{output, units};

/// The rounds that one worker has still to do.
pub struct Rounds<'a> {
    worker: &'a Worker,
    job: &'a Job<'a>,
    /// The strategy, data and settings that a checkpoint is of.
    identity: String,
    /// The steps that the checkpoint held, or 0 if there was none.
    pub steps_done: usize,
    /// The steps that this worker had taken then, where each goes at its own pace.
    pub own_steps: usize,
    /// The number of workers that wrote the checkpoint, if that is another than now.
    resized_from: Option<usize>,
}

impl<'a> Rounds<'a> {
    /// Starts after the newest checkpoint, if there is one. Returns its model too, unless that is
    /// in a table, which the library restores by itself. All strategies save the same types, so
    /// that the checkpoint of another strategy can be read, and refused by name.
    pub async fn start(
        worker: &'a Worker,
        job: &'a Job<'a>,
        strategy: Strategy,
    ) -> Result<(Self, Option<Array2<f32>>)> {
        let identity = format!("{strategy} on {}", job.identity());
        let stored = match job.checkpoint_every {
            Some(_) => worker.load_checkpoint_all::<(String, _, _), _>().await?,
            None => None,
        };
        let fresh = Self { worker, job, identity, steps_done: 0, own_steps: 0, resized_from: None };
        let Some(((stored, steps_done, weights), steps)) = stored else { return Ok((fresh, None)) };
        if stored != fresh.identity {
            let hint = match job.data.undoing_flags.join(" ").as_str() {
                "" => String::new(),
                flags => format!(" If that job read this file as it stands, add {flags}"),
            };
            return Err(Error::other(format!(
                "the checkpoint directory belongs to another job\n  it holds  {stored}\n  this is   {}\n\
                 Repeat that job's data and flags, or give another --checkpoint-dir.{hint}",
                fresh.identity
            )));
        }
        let resized_from = Some(steps.len()).filter(|&writers| writers != worker.world_size());
        // Other workers have other shares of each batch, so all go on from the same step.
        let own_steps = if resized_from.is_some() { steps_done } else { steps[worker.rank()] };
        Ok((Self { steps_done, own_steps, resized_from, ..fresh }, weights))
    }

    /// Tells the user if these rounds start from a checkpoint.
    pub fn note_resuming(&self) {
        let Self { steps_done: done @ 1.., job: Job { steps, .. }, .. } = self else { return };
        let now = self.worker.world_size();
        let writers = self.resized_from.map(|stored| units::show_count(stored, "worker"));
        let resized = writers.map_or_else(String::new, |old| format!(" by {old}, on {now} now"));
        output::remark(format_args!(
            "note: resuming from --checkpoint-dir, where {done} of {steps} steps are done{resized}; \
             give another directory to start afresh"
        ));
    }

    /// The steps of each round that is still to do.
    pub fn remaining(&self) -> impl Iterator<Item = Range<usize>> {
        let steps = self.job.steps;
        let round = self.job.args.average_every;
        (self.steps_done..steps).step_by(round).map(move |start| start..steps.min(start + round))
    }

    /// Takes a checkpoint if one fell due during `round`, or if that was the last, and returns
    /// whether it did. A checkpoint makes all workers meet, which `ssp` and `async` exist to avoid,
    /// so there are none unless the job needs them.
    pub async fn checkpoint_if_due(
        &self,
        round: &Range<usize>,
        weights: Option<ArrayView2<'_, f32>>,
        own_steps: usize,
    ) -> Result<bool> {
        let is_due = |every| round.end / every > round.start / every || round.end == self.job.steps;
        let takes_one = self.job.checkpoint_every.is_some_and(is_due);
        if takes_one {
            self.worker.checkpoint(&(&self.identity, round.end, weights), &own_steps).await?;
        }
        Ok(takes_one)
    }
}
