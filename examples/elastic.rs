//! Elastic data parallelism: the job goes on when a worker dies, and takes it back when it restarts.
//!
//! Every step begins with `regroup`. A step that loses a worker is made again by those who are
//! left, on the same batch, so no batch is lost. A worker that rejoins gets the model from the others.

mod common;

use std::time::Duration;

use clap::Parser;
use common::data::Dataset;
use common::network::{Layer, accuracy, backpropagate, layers};
use common::{Engine, Launch};
use trainyard::{ErrorKind, Op, Recovery, Result, Sampler, Worker};

const BATCH: usize = 64;
const LEARNING_RATE: f32 = 0.2;
const ROW_TIME: Duration = Duration::from_millis(10);

/// Trains a two-layer network on the digits, or on a CSV file to train on and one to test on.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    launch: Launch,
    /// The number of batches
    #[arg(long, default_value_t = 500)]
    steps: u64,
}

#[derive(Debug, PartialEq)]
struct State {
    network: Vec<Layer>,
    step: u64,
    /// How often each row has been trained on.
    visits: Vec<u32>,
}

async fn train(w: Worker, data: &Dataset, steps: u64) -> Result<State> {
    let sampler = Sampler::new(data.train.len(), BATCH, 0)?;
    let network = layers(&[data.feature_count(), 32, data.classes], 0);
    let mut state = State { network, step: 0, visits: vec![0; data.train.len()] };
    loop {
        let world = w.regroup().await?;
        let round = async {
            catch_up(&world, &mut state).await?;
            let is_done = state.step == steps;
            if !is_done {
                take_step(&world, &mut state, data, &sampler).await?;
            }
            Ok::<_, trainyard::Error>(is_done)
        };
        // A collective fails for all living members or for none, so all take the same branch.
        match round.await {
            Ok(true) => return Ok(state),
            Err(error) if error.kind() != ErrorKind::WorkerLost => return Err(error),
            _ => {}
        }
    }
}

/// Hands the state to the members that are behind, as one that has just rejoined is.
async fn catch_up(world: &Worker, state: &mut State) -> Result<()> {
    let steps = world.allgather(state.step).await?;
    let holder = (0..steps.len()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
    if steps.iter().any(|&step| step < steps[holder]) {
        for (index, layer) in state.network.iter_mut().enumerate() {
            world.named(&format!("layer {index}")).broadcast(&mut layer.weights, holder).await?;
        }
        world.broadcast(&mut state.visits, holder).await?;
        // Last, so that a worker that has only a part of the state still counts as behind.
        state.step = steps[holder];
    }
    Ok(())
}

/// Changes the state only once all collectives have succeeded.
async fn take_step(
    world: &Worker,
    state: &mut State,
    data: &Dataset,
    sampler: &Sampler,
) -> Result<()> {
    let mine = sampler.rows(world, state.step);
    let batch = world.allgather(mine.clone()).await?.concat();
    let (loss, mut gradients) =
        backpropagate(&state.network, data.train.select(&mine), batch.len())?;
    world.spend(ROW_TIME * mine.len() as u32).await;
    for (index, gradient) in gradients.iter_mut().enumerate() {
        world.named(&format!("gradient {index}")).allreduce(gradient, Op::Sum).await?;
    }
    let loss = world.allreduce_owned(loss, Op::Sum).await?;

    for (layer, gradient) in state.network.iter_mut().zip(&gradients) {
        layer.weights.scaled_add(-LEARNING_RATE, gradient);
    }
    batch.into_iter().for_each(|row| state.visits[row] += 1);
    state.step += 1;
    if world.rank() == 0 {
        world.record("loss", state.step, loss);
        world.record("workers", state.step, world.world_size() as f64);
    }
    Ok(())
}

fn main() -> Result<()> {
    let Args { launch, steps } = Args::parse();
    let data = Dataset::load(&launch.files)?.standardised();
    let cluster = match launch.engine {
        Engine::Sim => common::simulated(launch.workers.unwrap_or(8))
            .random_crashes(Duration::from_secs(5))
            .restart_delay(Duration::from_secs(5))
            .failure_timeout(Duration::from_millis(500))
            .into_dynamic(),
        _ => launch.cluster(8)?,
    };
    let run = cluster.recovery(Recovery::Regroup).run(async |w| train(w, &data, steps).await)?;

    // Rank 0 may be lost, so whoever has the first output prints. Under MPI nobody is lost.
    let is_local = matches!(launch.engine, Engine::Sim | Engine::Threads);
    if let Some(state) = if is_local { run.outputs().first() } else { run.output(0) } {
        common::print_curve(&run, "loss", "step");
        println!("test accuracy {:.2}%", 100.0 * accuracy(&state.network, &data.test)?);
        let sizes = run.series("workers").unwrap_or_default().iter().map(|point| point.value);
        let crashes: u32 = run.workers().iter().map(|worker| worker.restarts).sum();
        let fewest = sizes.fold(run.workers().len() as f64, f64::min);
        println!("{}, {crashes} crashes, never fewer than {fewest} workers", launch.describe(&run));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::{Cluster, Crash, Outage, Sim};

    use super::common::network::distance;
    use super::*;

    /// The usual second would be longer than some of these runs, and nobody would rejoin.
    fn elastic(workers: usize) -> Cluster<Sim> {
        common::simulated(workers).recovery(Recovery::Regroup).restart_delay(ROW_TIME)
    }

    #[test]
    fn workers_leave_and_rejoin_and_the_model_is_that_of_one_worker() -> Result<()> {
        let (data, tenths) = (Dataset::few_digits(3 * BATCH)?, |n| Duration::from_millis(100) * n);
        let trainer = async |w| train(w, &data, 12).await;
        let alone = elastic(1).run(trainer)?.into_outputs().remove(0);
        let run = elastic(4)
            .crash(Crash::at_time(0, tenths(3)))
            .crash(Crash::at_time(3, tenths(20)).for_good())
            .outage(Outage::cut_off([1], tenths(8)..tenths(14)))
            .failure_timeout(tenths(1))
            .run(trainer)?;

        let mut sizes = Vec::from_iter(run.series("workers")?.iter().map(|point| point.value));
        sizes.dedup();
        assert_eq!(sizes, [4.0, 3.0, 4.0, 3.0, 4.0, 3.0]);
        assert!(run.workers().iter().map(|worker| worker.restarts).eq([1, 1, 0, 1]));
        assert!(run.output(0).is_some() && run.output(1).is_some() && run.output(3).is_none());
        for state in run.outputs() {
            assert_eq!((state, &state.visits), (&run.outputs()[0], &vec![4; 3 * BATCH]));
            let mut layers = state.network.iter().zip(&alone.network);
            assert!(layers.all(|(own, alone)| distance(&own.weights, &alone.weights) < 1e-5));
        }
        Ok(())
    }

    #[test]
    fn no_crash_loses_a_batch() -> Result<()> {
        let data = Dataset::few_digits(BATCH + 3)?;
        // The weights round differently with each membership, so the visits are compared.
        let visits = async |w| Ok(train(w, &data, 3).await?.visits);
        elastic(3).crash_everywhere(visits)?;
        let run = elastic(3).crash(Crash::after_call(2, 4)).run(visits)?;
        assert_eq!((run.workers()[2].restarts, run.output(2)), (1, run.output(0)));
        assert_eq!(run.outputs()[2].iter().sum::<u32>() as usize, 2 * BATCH + 3);
        Ok(())
    }
}
