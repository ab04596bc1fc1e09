//! A job's steps in rounds of `--average-every`, and the checkpoints between the rounds.

use std::ops::Range;

use trainyard::ndarray::{Array2, ArrayView2};
use trainyard::{Error, Result, Worker};

use super::job::Job;
use super::strategy::Strategy;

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
    pub resized_from: Option<usize>,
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
        let mut rounds =
            Self { worker, job, identity, steps_done: 0, own_steps: 0, resized_from: None };
        if job.checkpoint_every.is_none() {
            return Ok((rounds, None));
        }
        let stored = worker.load_checkpoint_all::<(String, _, _), _>().await?;
        let Some(((identity, steps_done, weights), all_steps)) = stored else {
            return Ok((rounds, None));
        };
        if identity != rounds.identity {
            let hint = match job.data.undoing_flags.join(" ").as_str() {
                "" => String::new(),
                flags => format!(" If that job read this file as it stands, add {flags}"),
            };
            return Err(Error::other(format!(
                "the checkpoint directory belongs to another job\n  it holds  {identity}\n  this is   {}\n\
                 Repeat that job's data and flags, or give another --checkpoint-dir.{hint}",
                rounds.identity
            )));
        }
        rounds.steps_done = steps_done;
        rounds.resized_from = Some(all_steps.len()).filter(|&stored| stored != worker.world_size());
        // Other workers have other shares of each batch, so all go on from the same step.
        rounds.own_steps =
            rounds.resized_from.map_or_else(|| all_steps[worker.rank()], |_| steps_done);
        Ok((rounds, weights))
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
