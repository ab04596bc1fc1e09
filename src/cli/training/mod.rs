//! Training one model on a cluster: what each worker does under each strategy. The same code runs on
//! every engine.

pub mod args;
pub mod job;
pub mod network;
mod part;
mod rounds;
pub mod scenario;
pub mod softmax;
pub mod strategy;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use trainyard::ndarray::{ArcArray2, Array2, ArrayRef2, array};
use trainyard::{Cluster, Consistency, Engine, ErrorKind, Op, Result, Run, Table, Worker};

use self::job::Job;
use self::rounds::Rounds;
use self::strategy::Strategy;
use crate::cli::progress::ProgressLine;

/// A trained model.
pub type Weights = ArcArray2<f32>;

/// The series that holds the training loss: a point at the start of each round, and one at the end
/// of the run. A point's step is the number of steps that the model has taken.
pub const LOSS: &str = "training loss";

/// Trains with `strategy` on a cluster of any engine, behind a progress bar.
pub fn run(
    strategy: Strategy,
    job: &Job,
    cluster: &Cluster<impl Engine>,
) -> anyhow::Result<Run<Weights>> {
    let workers = cluster.world_size();
    let title = strategy.title(workers);
    let shared = SharedRun {
        reporter: job.scenario.quickest_worker(workers.min(job.args.batch)),
        progress: ProgressLine::new(title.clone(), job.steps as u64),
        first_step: OnceLock::new(),
        replica: OnceLock::new(),
    };
    match cluster.run(async |worker| train(&worker, job, strategy, &shared).await) {
        Err(error) if error.kind() == ErrorKind::TimeLimit => {
            let flags = match job.checkpoint_every {
                Some(_) => "--checkpoint-every, --crash-every, --restart-delay and --step-time",
                None => "--steps, --step-time, --latency and --bandwidth",
            };
            anyhow::bail!("{title} cannot finish: {error}\nSee {flags}.")
        }
        run => Ok(run?),
    }
}

/// What the workers of this process share during one run.
struct SharedRun {
    /// The rank that records the loss is the quickest that gets rows. Under `async`, a slow one
    /// would see the others' progress long after they had made it.
    reporter: usize,
    progress: ProgressLine,
    first_step: OnceLock<usize>,
    replica: OnceLock<Arc<Mutex<Replica>>>,
}

/// The model of `allreduce`, of which every worker needs an identical copy.
///
/// Workers of one process can share that copy, so that a step is applied once and not once for each
/// of them. This is safe because an allreduce ends only when every worker has brought its update:
/// by the time that the first of them applies a step, none needs the weights from before it.
struct Replica {
    weights: Weights,
    steps_done: usize,
}

/// One worker's part in training. Every worker returns the same final weights.
async fn train(w: &Worker, job: &Job<'_>, strategy: Strategy, run: &SharedRun) -> Result<Weights> {
    let (rounds, stored) = Rounds::start(w, job, strategy).await?;
    let reports = w.rank() == run.reporter;
    // Only a first start can be from the checkpoint directory. Later ones follow simulated crashes.
    if reports && run.first_step.set(rounds.steps_done).is_ok() {
        rounds.note_resuming();
    }
    let trainer = JobTrainer { worker: w, job, rounds, shared: run, reports };
    let first_weights = || stored.unwrap_or_else(|| Array2::zeros(job.shape));
    let weights = match strategy {
        Strategy::Allreduce => trainer.sum_updates(first_weights).await,
        Strategy::Bsp => trainer.keep_in_step(Consistency::Bsp).await,
        Strategy::Ssp => trainer.keep_in_step(Consistency::Ssp(job.args.staleness.into())).await,
        Strategy::Async => trainer.run_freely().await,
        Strategy::Local => trainer.average_models(first_weights()).await,
    }?;
    trainer.record(&weights, job.steps);
    Ok(weights)
}

struct JobTrainer<'a> {
    worker: &'a Worker,
    job: &'a Job<'a>,
    rounds: Rounds<'a>,
    shared: &'a SharedRun,
    reports: bool,
}

impl JobTrainer<'_> {
    /// The workers sum their updates at every step, and the sum is applied to each replica.
    async fn sum_updates(&self, first_weights: impl FnOnce() -> Array2<f32>) -> Result<Weights> {
        let Self { worker, job, rounds, .. } = self;
        let steps_done = rounds.steps_done;
        let new = || Arc::new(Mutex::new(Replica { weights: first_weights().into(), steps_done }));
        // A worker that has crashed redoes steps that the others have behind them, so it cannot
        // share their weights.
        let is_shared = !job.scenario.has_crashes();
        let replica = if is_shared { self.shared.replica.get_or_init(new).clone() } else { new() };
        // A snapshot shares the replica's memory. If one were kept past an allreduce, applying the
        // step would have to copy the whole model.
        let snapshot = || replica.lock().weights.clone();
        for round in rounds.remaining() {
            self.record(&snapshot(), round.start);
            for step in round.clone() {
                // Every worker knows the whole batch, so all find the same part without a message.
                let part = job.batch_part(step);
                let mut update = job.update(worker, &part, &snapshot(), step, job.rate(step)).await;
                worker.allreduce(&mut update, Op::Sum).await?;
                let mut replica = replica.lock();
                if replica.steps_done == step {
                    part.add(&mut replica.weights, &update);
                    replica.steps_done += 1;
                }
            }
            rounds.checkpoint_if_due(&round, Some(snapshot().view()), 0).await?;
        }
        Ok(snapshot())
    }

    /// Every worker trains a copy of its own, and the copies are averaged after each round.
    async fn average_models(&self, mut weights: Array2<f32>) -> Result<Weights> {
        let Self { worker, job, rounds, .. } = self;
        let share = worker.share(job.args.batch).len() as f32 / job.args.batch as f32;
        for round in rounds.remaining() {
            self.record(&weights, round.start);
            if share > 0.0 {
                for step in round.clone() {
                    // Until the round ends, this worker's rows stand for the whole batch.
                    let part = job.own_part(worker, step);
                    let rate = job.rate(step) / share;
                    let update = job.update(worker, &part, &weights, step, rate).await;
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
    async fn keep_in_step(&self, consistency: Consistency) -> Result<Weights> {
        let Self { worker, job, rounds, .. } = self;
        let model = worker.table("weights", job.shape).consistency(consistency).open().await?;
        for round in rounds.remaining() {
            for step in round.clone() {
                let part = job.own_part(worker, step);
                let weights = part.fetch(&model).await?;
                if step == round.start {
                    self.record_table(&model, step).await?;
                }
                let update = job.update(worker, &part, &weights, step, job.rate(step)).await;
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
    async fn run_freely(&self) -> Result<Weights> {
        let Self { worker, job, rounds, .. } = self;
        let model = worker.table("weights", job.shape).open().await?;
        let rows_done = worker.table::<usize>("rows done", (1, 1)).open().await?;
        let rows = worker.share(job.args.batch).len();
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
                            (part, weights, done.await?[[0, 0]] / job.args.batch)
                        }
                    };
                    if own_step == first_step {
                        self.record_table(&model, round.start).await?;
                    }
                    if step >= round.end {
                        unused = Some((part, weights, step));
                        break;
                    }
                    let update =
                        job.update(worker, &part, &weights, own_step, job.rate(step)).await;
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

    /// Records the loss of a model that has taken `steps` steps. That takes no simulated time.
    fn record(&self, weights: &ArrayRef2<f32>, steps: usize) {
        if self.reports {
            self.worker.record(LOSS, steps as u64, self.job.training_loss(weights));
            self.shared.progress.reach(steps as u64);
        }
    }

    /// Does the same for a model in a table. `peek` overtakes the worker's own adds, so call this
    /// after a read, which has waited for them.
    async fn record_table(&self, model: &Table<f32>, steps: usize) -> Result<()> {
        if self.reports {
            self.record(&model.peek().await?, steps);
        }
        Ok(())
    }
}

async fn final_weights(worker: &Worker, model: &Table<f32>) -> Result<Weights> {
    // Past a barrier, every worker's adds have arrived.
    worker.barrier().await?;
    model.get().await
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::data::{Dataset, StoredRows};
    use crate::cli::training::args::TrainingArgs;
    use crate::cli::training::scenario::Scenario;
    use crate::cli::training::softmax;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        training: TrainingArgs,
        #[command(flatten)]
        scenario: Scenario,
    }

    fn flags() -> Flags {
        Flags::parse_from(["trainyard", "--steps", "20", "--batch", "8"])
    }

    /// Three well separated classes in 15 rows, sorted by label.
    fn small_job(flags: &Flags) -> Job<'_> {
        let features = |row: u16| {
            [0, 1, 2].map(|class| f32::from(row / 5 == class) + f32::from(row) / 50.0 - 0.5)
        };
        let store = StoredRows::of((0..15).map(|row| (features(row), row / 5)));
        let data = Dataset::split(store, 3, |row| row % 5 == 4);
        Job::new(data, flags.training, &flags.scenario, false).unwrap()
    }

    #[test]
    fn allreduce_and_bsp_give_the_same_bits_on_both_engines() -> anyhow::Result<()> {
        let flags = flags();
        let job = small_job(&flags);
        let mut models = Vec::new();
        for strategy in [Strategy::Allreduce, Strategy::Bsp] {
            models.extend(run(strategy, &job, &Cluster::simulated(3))?.into_outputs());
            models.extend(run(strategy, &job, &Cluster::threads(3))?.into_outputs());
        }
        assert!(models.iter().all(|model| *model == models[0]), "{models:?}");
        Ok(())
    }

    #[test]
    fn every_strategy_learns_with_one_worker_and_with_more_workers_than_rows() -> anyhow::Result<()>
    {
        let flags = flags();
        let job = small_job(&flags);
        for strategy in Strategy::ALL {
            for workers in [1, 3, 20] {
                let run = run(strategy, &job, &Cluster::simulated(workers))?;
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
