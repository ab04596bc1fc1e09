//! Checkpoints for the trainers: when to take one, what it holds, and whose it is.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use trainyard::ndarray::Array2;
use trainyard::{Error, Result, Worker};

use crate::progress::Progress;
use crate::training::job::Job;

/// What a trainer keeps outside tables, which the library stores by itself. It has one form for all
/// strategies, so that another's checkpoint can be read, and refused by name.
#[derive(Default)]
pub struct State {
    /// The model, where every worker holds a copy.
    pub weights: Option<Array2<f32>>,
    /// The steps that this worker has taken, where each goes at its own pace.
    pub own_steps: usize,
}

/// The strategy, data and settings that a checkpoint is of.
#[derive(Serialize, Deserialize, PartialEq)]
struct JobIdentity(String);

/// One worker's way through the rounds of a job.
pub struct Rounds<'a> {
    worker: &'a Worker,
    job: &'a Job,
    progress: &'a Progress,
    identity: JobIdentity,
    steps_done: usize,
}

impl<'a> Rounds<'a> {
    /// Starts after the newest checkpoint, if there is one.
    pub async fn start(
        worker: &'a Worker,
        job: &'a Job,
        strategy_name: &str,
        progress: &'a Progress,
    ) -> Result<(Self, State)> {
        let identity = JobIdentity(format!("{strategy_name} on {}", job.identity()));
        let mut rounds = Self { worker, job, progress, identity, steps_done: 0 };
        if job.settings.checkpoint_every.is_none() {
            return Ok((rounds, State::default()));
        }
        let Some(((identity, steps_done, weights), own_steps)) =
            worker.load_checkpoint::<(JobIdentity, _, _), _>().await?
        else {
            return Ok((rounds, State::default()));
        };
        if identity != rounds.identity {
            return Err(Error::other(format!(
                "the checkpoint directory belongs to another job\n  it holds  {}\n  this is   {}\n\
                 Repeat that job's data and flags, or give another --checkpoint-dir.",
                identity.0, rounds.identity.0
            )));
        }
        rounds.steps_done = steps_done;
        Ok((rounds, State { weights, own_steps }))
    }

    /// The steps of each round that is still to do.
    pub fn remaining(&self) -> impl Iterator<Item = Range<usize>> {
        let (steps, round) = (self.job.settings.steps, self.job.settings.round);
        (self.steps_done..steps).step_by(round).map(move |start| start..steps.min(start + round))
    }

    /// Shows the progress. Takes a checkpoint, and returns true, if one fell due during `round` or
    /// that was the last. A checkpoint makes all workers meet, which `ssp` and `async` exist to
    /// avoid, so there are none unless asked for.
    pub async fn end_round(
        &self,
        round: &Range<usize>,
        weights: Option<&Array2<f32>>,
        own_steps: usize,
    ) -> Result<bool> {
        if self.worker.rank() == 0 {
            self.progress.reach(round.end as u64);
        }
        let settings = &self.job.settings;
        let is_due = |every| round.end / every > round.start / every || round.end == settings.steps;
        let takes_one = settings.checkpoint_every.is_some_and(is_due);
        if takes_one {
            self.worker.checkpoint(&(&self.identity, round.end, weights), &own_steps).await?;
        }
        Ok(takes_one)
    }
}
