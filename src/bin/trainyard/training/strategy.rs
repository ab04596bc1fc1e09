//! The five ways to train one model on many workers. Each runs unchanged on any engine.

use std::fmt;

use serde::{Serialize, Serializer};
use trainyard::ndarray::{ArcArray2, Array2, array};
use trainyard::{Consistency, Op, Result, Table, Worker};

use crate::progress::Progress;
use crate::training::job::Job;
use crate::training::rounds::{Rounds, State};
use crate::training::settings::Settings;

/// A trained model.
pub type Weights = ArcArray2<f32>;

/// How workers combine what they learn.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Strategy {
    Allreduce,
    Bsp,
    Ssp,
    Async,
    Local,
}

impl Strategy {
    pub const ALL: [Self; 5] = [Self::Allreduce, Self::Bsp, Self::Ssp, Self::Async, Self::Local];

    /// One worker's part in training. Every worker returns the same final weights.
    pub async fn train(self, worker: &Worker, job: &Job, progress: &Progress) -> Result<Weights> {
        let (rounds, State { weights, own_steps }) =
            Rounds::start(worker, job, &self.to_string(), progress).await?;
        let own_copy = || weights.unwrap_or_else(|| Array2::zeros(job.shape()));
        let stale = Consistency::Ssp(job.settings.staleness);
        let weights = match self {
            Self::Allreduce => sum_updates(worker, job, &rounds, own_copy()).await,
            Self::Bsp => keep_in_step(worker, job, &rounds, Consistency::Bsp).await,
            Self::Ssp => keep_in_step(worker, job, &rounds, stale).await,
            Self::Async => run_freely(worker, job, &rounds, own_steps).await,
            Self::Local => average_models(worker, job, &rounds, own_copy()).await,
        }?;
        job.record_loss(worker, &weights, job.settings.steps);
        Ok(weights)
    }

    /// What the strategy does, in a line.
    pub fn describe(self, settings: &Settings) -> String {
        match self {
            Self::Allreduce => "workers sum their gradients at every step".into(),
            Self::Bsp => {
                "a parameter server applies a step once every worker has sent its part".into()
            }
            Self::Ssp => format!(
                "a parameter server lets workers run up to {} steps ahead",
                settings.staleness
            ),
            Self::Async => {
                "a parameter server lets workers run freely, so the fast ones do more".into()
            }
            Self::Local => format!(
                "workers train alone and average their models every {} steps",
                settings.round
            ),
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Allreduce => "allreduce",
            Self::Bsp => "bsp",
            Self::Ssp => "ssp",
            Self::Async => "async",
            Self::Local => "local",
        })
    }
}

impl Serialize for Strategy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Every worker keeps a copy of the model, and all apply the same summed update.
async fn sum_updates(
    worker: &Worker,
    job: &Job,
    rounds: &Rounds<'_>,
    mut weights: Array2<f32>,
) -> Result<Weights> {
    for round in rounds.remaining() {
        for step in round.clone() {
            // All workers know the batch, so they agree on its part of the model without a word.
            let part = job.batch_part(step);
            let mut update =
                job.update(worker, &part, &part.read(&weights), step, job.rate(step)).await;
            worker.allreduce(&mut update, Op::Sum).await?;
            part.add(&mut weights, &update);
        }
        if job.is_watched(worker, round.end) {
            job.record_loss(worker, &weights, round.end);
        }
        rounds.end_round(&round, Some(&weights), 0).await?;
    }
    Ok(weights.into_shared())
}

/// Every worker trains a copy of its own, and the copies are averaged after each round.
async fn average_models(
    worker: &Worker,
    job: &Job,
    rounds: &Rounds<'_>,
    mut weights: Array2<f32>,
) -> Result<Weights> {
    let share = job.rows_per_step(worker) as f32 / job.settings.batch as f32;
    for round in rounds.remaining() {
        if share > 0.0 {
            for step in round.clone() {
                // Until the round ends, this worker's rows stand for the whole batch.
                let (part, rate) = (job.own_part(worker, step), job.rate(step) / share);
                let update = job.update(worker, &part, &part.read(&weights), step, rate).await;
                part.add(&mut weights, &update);
            }
        }
        // A mean weighted by rows, so that a worker without any does not hold the model back.
        weights *= share;
        worker.allreduce(&mut weights, Op::Sum).await?;
        if job.is_watched(worker, round.end) {
            job.record_loss(worker, &weights, round.end);
        }
        rounds.end_round(&round, Some(&weights), 0).await?;
    }
    Ok(weights.into_shared())
}

/// The model lives in a table, whose consistency decides how far apart the workers may drift.
async fn keep_in_step(
    worker: &Worker,
    job: &Job,
    rounds: &Rounds<'_>,
    consistency: Consistency,
) -> Result<Weights> {
    let model = worker.table("weights", job.shape()).consistency(consistency).open().await?;
    for round in rounds.remaining() {
        for step in round.clone() {
            let part = job.own_part(worker, step);
            let weights = part.fetch(&model).await?;
            let update = job.update(worker, &part, &weights, step, job.rate(step)).await;
            // The snapshot shares the table's memory; letting go of it spares the table a copy.
            drop(weights);
            part.send(&model, update).await?;
        }
        watch(worker, job, &model, round.end).await?;
        rounds.end_round(&round, None, 0).await?;
    }
    final_weights(worker, &model).await
}

/// Nobody waits for anybody. A second table counts the rows done, and training ends when they come
/// to as many as the other strategies do, whoever did them.
async fn run_freely(
    worker: &Worker,
    job: &Job,
    rounds: &Rounds<'_>,
    mut own_step: usize,
) -> Result<Weights> {
    let model = worker.table("weights", job.shape()).open().await?;
    let rows_done = worker.table::<usize>("rows done", (1, 1)).open().await?;
    let rows = job.rows_per_step(worker);
    // The read that shows a round to be over serves the next round's first step.
    let mut unused = None;
    for round in rounds.remaining() {
        if rows > 0 {
            loop {
                let (part, weights, step) = match unused.take() {
                    Some(read) => read,
                    None => {
                        // A call starts when it is made, so the two reads share one round trip.
                        let (part, done) = (job.own_part(worker, own_step), rows_done.get());
                        let weights = part.fetch(&model).await?;
                        (part, weights, done.await?[[0, 0]] / job.settings.batch)
                    }
                };
                if step >= round.end {
                    unused = Some((part, weights, step));
                    break;
                }
                let update = job.update(worker, &part, &weights, own_step, job.rate(step)).await;
                part.send(&model, update).await?;
                rows_done.add_async(array![[rows]]).await?;
                own_step += 1;
            }
        }
        watch(worker, job, &model, round.end).await?;
        if rounds.end_round(&round, None, own_step).await? {
            // A worker that restarts from here has no such read, and must make the same calls.
            unused = None;
        }
    }
    final_weights(worker, &model).await
}

/// Records the loss of the table as it stands. `peek` leaves the timing of the run as it is.
async fn watch(worker: &Worker, job: &Job, model: &Table<f32>, steps: usize) -> Result<()> {
    if job.is_watched(worker, steps) {
        job.record_loss(worker, &model.peek().await?, steps);
    }
    Ok(())
}

async fn final_weights(worker: &Worker, model: &Table<f32>) -> Result<Weights> {
    // Past a barrier, every worker's adds have arrived.
    worker.barrier().await?;
    model.get().await
}

#[cfg(test)]
mod tests {
    use trainyard::Cluster;

    use super::*;
    use crate::data::{Dataset, Store};
    use crate::training::job::Costs;
    use crate::training::softmax;

    /// Three well separated classes in 15 rows, sorted by label.
    fn small_job() -> Job {
        let features = |row: u16| {
            [0, 1, 2].map(|class| f32::from(row / 5 == class) + f32::from(row) / 50.0 - 0.5)
        };
        let store = Store::of((0..15).map(|row| (features(row), row / 5)));
        let settings = Settings {
            steps: 20,
            batch: 8,
            rate: None,
            round: 8,
            staleness: 3,
            checkpoint_every: None,
            seed: 0,
        };
        Job::new(Dataset::split(store, 3), settings, Costs::default())
    }

    #[test]
    fn allreduce_and_bsp_give_the_same_bits_on_both_engines() -> Result<()> {
        let job = small_job();
        let progress = Progress::new(String::new(), 0);
        let mut models = Vec::new();
        for strategy in [Strategy::Allreduce, Strategy::Bsp] {
            let trainer = async |worker: Worker| strategy.train(&worker, &job, &progress).await;
            models.extend(Cluster::simulated(3).run(trainer)?.into_outputs());
            models.extend(Cluster::threads(3).run(trainer)?.into_outputs());
        }
        assert!(models.iter().all(|model| *model == models[0]), "{models:?}");
        Ok(())
    }

    #[test]
    fn every_strategy_learns_with_one_worker_and_with_more_workers_than_rows() -> Result<()> {
        let job = small_job();
        let progress = Progress::new(String::new(), 0);
        for strategy in Strategy::ALL {
            for workers in [1, 3, 20] {
                let run = Cluster::simulated(workers)
                    .run(async |worker| strategy.train(&worker, &job, &progress).await)?;
                let score = softmax::score(&run.outputs()[workers - 1], &job.data.test, 0..3);
                assert!(
                    score.log_loss < 0.1,
                    "{strategy} on {workers} workers: loss {}",
                    score.log_loss
                );
            }
        }
        Ok(())
    }
}
