//! What each worker does under each strategy. The same code runs on every engine.

use std::sync::{Arc, OnceLock};

use trainyard::ndarray::{ArcArray2, Array2, array};
use trainyard::{Consistency, Op, Result, Table, Worker};

use super::job::Job;
use super::monitor::Monitor;
use super::replica::Replica;
use super::rounds::Rounds;
use super::softmax::At;
use super::strategy::Strategy;

/// A trained model.
pub type Weights = ArcArray2<f32>;

/// One run of a job. The workers of this process share it, and it serves no second run.
pub struct Trainer<'a> {
    strategy: Strategy,
    job: &'a Job,
    monitor: Monitor<'a>,
    shared_replica: OnceLock<Arc<Replica>>,
}

impl<'a> Trainer<'a> {
    pub fn new(strategy: Strategy, job: &'a Job, workers: usize) -> Self {
        let monitor = Monitor::new(job, strategy.title(workers), job.quickest_worker(workers));
        Self { strategy, job, monitor, shared_replica: OnceLock::new() }
    }

    /// One worker's part in training. Every worker returns the same final weights.
    pub async fn train(&self, worker: &Worker) -> Result<Weights> {
        let job = self.job;
        let (rounds, weights) = Rounds::start(worker, job, self.strategy).await?;
        self.monitor.start(worker, &rounds);
        let first_weights = || weights.unwrap_or_else(|| Array2::zeros(job.shape()));
        let stale = Consistency::Ssp(job.settings.staleness);
        let weights = match self.strategy {
            Strategy::Allreduce => {
                let new = || Arc::new(Replica::new(first_weights(), rounds.steps_done));
                // A worker that has crashed redoes steps that the others have behind them, so it
                // cannot share their weights.
                let replica = if job.has_crashes {
                    new()
                } else {
                    self.shared_replica.get_or_init(new).clone()
                };
                self.sum_updates(worker, &rounds, &replica).await
            }
            Strategy::Bsp => self.keep_in_step(worker, &rounds, Consistency::Bsp).await,
            Strategy::Ssp => self.keep_in_step(worker, &rounds, stale).await,
            Strategy::Async => self.run_freely(worker, &rounds).await,
            Strategy::Local => self.average_models(worker, &rounds, first_weights()).await,
        }?;
        self.monitor.record(worker, &weights, job.settings.steps);
        Ok(weights)
    }

    /// The workers sum their updates at every step, and the sum is applied to each replica.
    async fn sum_updates(
        &self,
        worker: &Worker,
        rounds: &Rounds<'_>,
        replica: &Replica,
    ) -> Result<Weights> {
        let Self { job, monitor, .. } = self;
        for round in rounds.remaining() {
            monitor.record(worker, &replica.weights(), round.start);
            for step in round.clone() {
                // Every worker knows the whole batch, so all find the same part without a message.
                let part = job.batch_part(step);
                let weights = replica.weights();
                let mut update =
                    job.update(worker, &part, At::Model(&weights), step, job.rate(step)).await;
                drop(weights);
                worker.allreduce(&mut update, Op::Sum).await?;
                replica.apply(step, &part, &update);
            }
            rounds.checkpoint_if_due(&round, Some(replica.weights().view()), 0).await?;
        }
        Ok(replica.weights())
    }

    /// Every worker trains a copy of its own, and the copies are averaged after each round.
    async fn average_models(
        &self,
        worker: &Worker,
        rounds: &Rounds<'_>,
        mut weights: Array2<f32>,
    ) -> Result<Weights> {
        let Self { job, monitor, .. } = self;
        let share = job.rows_per_step(worker) as f32 / job.settings.batch as f32;
        for round in rounds.remaining() {
            monitor.record(worker, &weights, round.start);
            if share > 0.0 {
                for step in round.clone() {
                    // Until the round ends, this worker's rows stand for the whole batch.
                    let part = job.own_part(worker, step);
                    let rate = job.rate(step) / share;
                    let update = job.update(worker, &part, At::Model(&weights), step, rate).await;
                    part.add(&mut weights, &update);
                }
            }
            // The mean is weighted by rows, so that a worker without any does not hold the model back.
            weights *= share;
            worker.allreduce(&mut weights, Op::Sum).await?;
            rounds.checkpoint_if_due(&round, Some(weights.view()), 0).await?;
        }
        Ok(weights.into_shared())
    }

    /// The model lives in a table, whose consistency decides how far apart the workers may drift.
    async fn keep_in_step(
        &self,
        worker: &Worker,
        rounds: &Rounds<'_>,
        consistency: Consistency,
    ) -> Result<Weights> {
        let Self { job, monitor, .. } = self;
        let model = worker.table("weights", job.shape()).consistency(consistency).open().await?;
        for round in rounds.remaining() {
            for step in round.clone() {
                let part = job.own_part(worker, step);
                let weights = part.fetch(&model).await?;
                if step == round.start {
                    monitor.record_table(worker, &model, step).await?;
                }
                let update =
                    job.update(worker, &part, At::Part(&weights), step, job.rate(step)).await;
                // The snapshot shares the table's memory; letting go of it spares the table a copy.
                drop(weights);
                part.send(&model, update).await?;
            }
            rounds.checkpoint_if_due(&round, None, 0).await?;
        }
        final_weights(worker, &model).await
    }

    /// Nobody waits for anybody. A second table counts the rows done, and training ends when they come
    /// to as many as the other strategies do, whoever did them.
    async fn run_freely(&self, worker: &Worker, rounds: &Rounds<'_>) -> Result<Weights> {
        let Self { job, monitor, .. } = self;
        let model = worker.table("weights", job.shape()).open().await?;
        let rows_done = worker.table::<usize>("rows done", (1, 1)).open().await?;
        let rows = job.rows_per_step(worker);
        let mut own_step = rounds.own_steps;
        // The read that shows a round to be over serves the next round's first step.
        let mut unused = None;
        for round in rounds.remaining() {
            if rows > 0 {
                let first_step = own_step;
                loop {
                    let (part, weights, step) = match unused.take() {
                        Some(read) => read,
                        None => {
                            // A call starts when it is made, so the two reads share one round trip.
                            let done = rows_done.get();
                            let part = job.own_part(worker, own_step);
                            let weights = part.fetch(&model).await?;
                            (part, weights, done.await?[[0, 0]] / job.settings.batch)
                        }
                    };
                    if own_step == first_step {
                        monitor.record_table(worker, &model, round.start).await?;
                    }
                    if step >= round.end {
                        unused = Some((part, weights, step));
                        break;
                    }
                    let update = job
                        .update(worker, &part, At::Part(&weights), own_step, job.rate(step))
                        .await;
                    part.send(&model, update).await?;
                    rows_done.add_async(array![[rows]]).await?;
                    own_step += 1;
                }
            }
            if rounds.checkpoint_if_due(&round, None, own_step).await? {
                // A worker that restarts from here has no such read, and must make the same calls.
                unused = None;
            }
        }
        final_weights(worker, &model).await
    }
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
    use crate::data::{Dataset, StoredRows};
    use crate::training::job::Simulation;
    use crate::training::settings::Settings;
    use crate::training::softmax;

    /// Three well separated classes in 15 rows, sorted by label.
    fn small_job() -> Job {
        let features = |row: u16| {
            [0, 1, 2].map(|class| f32::from(row / 5 == class) + f32::from(row) / 50.0 - 0.5)
        };
        let store = StoredRows::of((0..15).map(|row| (features(row), row / 5)));
        let settings = Settings {
            steps: 20,
            batch: 8,
            rate: None,
            round: 8,
            staleness: 3,
            checkpoint_every: None,
            seed: 0,
        };
        Job::new(Dataset::split(store, 3, |row| row % 5 == 4), settings, Simulation::default())
    }

    #[test]
    fn allreduce_and_bsp_give_the_same_bits_on_both_engines() -> Result<()> {
        let job = small_job();
        let mut models = Vec::new();
        for strategy in [Strategy::Allreduce, Strategy::Bsp] {
            let [simulated, threaded] = [(); 2].map(|()| Trainer::new(strategy, &job, 3));
            models.extend(
                Cluster::simulated(3).run(async |w| simulated.train(&w).await)?.into_outputs(),
            );
            models.extend(
                Cluster::threads(3).run(async |w| threaded.train(&w).await)?.into_outputs(),
            );
        }
        assert!(models.iter().all(|model| *model == models[0]), "{models:?}");
        Ok(())
    }

    #[test]
    fn every_strategy_learns_with_one_worker_and_with_more_workers_than_rows() -> Result<()> {
        let job = small_job();
        for strategy in Strategy::ALL {
            for workers in [1, 3, 20] {
                let trainer = Trainer::new(strategy, &job, workers);
                let run =
                    Cluster::simulated(workers).run(async |worker| trainer.train(&worker).await)?;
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
