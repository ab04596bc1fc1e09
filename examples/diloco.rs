//! DiLoCo (Douillard and others, 2023) beside data parallelism, on sites with slow uplinks.
//!
//! Data parallelism sums every step's gradient over all sites. In DiLoCo each site takes many steps
//! on its own, and only how far its weights have moved crosses the uplinks. The mean of those moves
//! is the gradient of an outer optimiser, which is SGD with Nesterov's momentum.

mod common;

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use clap::Parser;
use common::data::{Dataset, Examples};
use common::network::{Adam, Layer, accuracy, backpropagate, layers};
use common::{Engine, Launch, generator};
use rand::RngExt;
use trainyard::{Cluster, Error, Link, Network, Op, Result, Sim, Worker};

const HIDDEN: usize = 64;
/// Rows in a step, over all sites.
const BATCH: usize = 128;
const INNER_RATE: f32 = 3e-3;
/// What the simulator charges each worker for a step.
const STEP_TIME: Duration = Duration::from_millis(500);
/// The size that the weights, and so a gradient, count as on the simulated network.
const MODEL_BYTES: f64 = 2e9;
const UPLINK_LATENCY: Duration = Duration::from_millis(25);
const UPLINK_RATE: f64 = 1e9 / 8.0;

/// Trains a two-layer network across sites, by data parallelism and by DiLoCo.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, clap::Args)]
struct Settings {
    /// How many sites the workers are divided among
    #[arg(long, default_value = "4")]
    sites: NonZeroUsize,
    /// Outer steps
    #[arg(long, default_value_t = 10)]
    rounds: u64,
    /// Steps in a round
    #[arg(long, default_value = "50")]
    inner_steps: NonZeroU64,
    /// The outer optimiser's learning rate
    #[arg(long, default_value_t = 0.7)]
    outer_rate: f32,
    /// The outer optimiser's momentum
    #[arg(long, default_value_t = 0.9)]
    momentum: f32,
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    DataParallel,
    Diloco,
}

fn first_model(data: &Dataset) -> Vec<Layer> {
    layers(&[data.feature_count(), HIDDEN, data.classes], 0)
}

fn weights(model: &mut [Layer]) -> impl Iterator<Item = &mut f32> {
    model.iter_mut().flat_map(|layer| &mut layer.weights)
}

/// The rows of a step, drawn alike on every worker.
fn batch(rows: &Examples, step: u64) -> Vec<usize> {
    let mut random = generator(0, step);
    (0..BATCH).map(|_| random.random_range(0..rows.len())).collect()
}

async fn train(
    w: Worker,
    data: &Dataset,
    settings: Settings,
    method: Method,
) -> Result<Vec<Layer>> {
    // The workers that sum their gradients at every step, and so hold the same weights.
    let site = w.rank() * settings.sites.get() / w.world_size();
    let island = w.split(if method == Method::Diloco { site } else { 0 }).await?;
    let mut model = first_model(data);
    let mut agreed: Vec<f32> = weights(&mut model).map(|weight| *weight).collect();
    let (mut adam, mut velocity) = (Adam::new(INNER_RATE, agreed.len()), vec![0.0; agreed.len()]);
    let scale = MODEL_BYTES / size_of_val(&agreed[..]) as f64;
    let mine = w.share(BATCH);
    let island_rows = island.allreduce_owned(mine.len(), Op::Sum).await?.max(1);

    let inner_steps = settings.inner_steps.get();
    for round in 0..settings.rounds {
        for step in round * inner_steps..(round + 1) * inner_steps {
            let rows = data.train.select(&batch(&data.train, step)[mine.clone()]);
            let (_, gradients) = backpropagate(&model, rows, island_rows)?;
            let mut gradient: Vec<f32> = gradients.into_iter().flatten().collect();
            w.spend(STEP_TIME).await;
            island.scaled(scale).allreduce(&mut gradient, Op::Sum).await?;
            adam.step(weights(&mut model), &gradient);
        }
        if method == Method::Diloco {
            let moves = agreed.iter().zip(weights(&mut model)).map(|(old, new)| old - *new);
            // A site's workers all bring the same move, yet it crosses their uplink only once.
            let outer = w.scaled(scale).allreduce_owned(Vec::from_iter(moves), Op::Mean).await?;
            for ((weight, velocity), gradient) in agreed.iter_mut().zip(&mut velocity).zip(outer) {
                *velocity = settings.momentum * *velocity + gradient;
                *weight -= settings.outer_rate * (gradient + settings.momentum * *velocity);
            }
            weights(&mut model).zip(&agreed).for_each(|(weight, agreed)| *weight = *agreed);
        }
        if w.rank() == 0 {
            let (loss, _) = backpropagate(&model, data.train.clone(), data.train.len())?;
            w.record("loss", (round + 1) * inner_steps, loss);
        }
    }
    Ok(model)
}

/// Sites with 50 GB/s inside.
fn simulated(workers: usize, settings: Settings) -> Cluster<Sim> {
    let site = Network::new(Duration::from_micros(5), 50e9);
    let network = site.sites(workers / settings.sites, Link::new(UPLINK_LATENCY, UPLINK_RATE));
    common::simulated(workers).network(network)
}

fn main() -> Result<()> {
    let Args { launch, settings } = Args::parse();
    let data = Dataset::load(&launch.files)?.standardised();
    let mut cluster = launch.cluster(2 * settings.sites.get().min(usize::MAX / 2))?;
    let (workers, sites) = (cluster.world_size(), settings.sites);
    if workers % sites != 0 {
        return Err(Error::other(format!("{workers} workers cannot fill {sites} sites evenly")));
    } else if launch.engine == Engine::Sim {
        cluster = simulated(workers, settings).into_dynamic();
    }
    let plain = cluster.run(async |w| train(w, &data, settings, Method::DataParallel).await)?;
    let diloco = cluster.run(async |w| train(w, &data, settings, Method::Diloco).await)?;

    let (Some(plain_model), Some(diloco_model)) = (plain.output(0), diloco.output(0)) else {
        return Ok(());
    };
    println!(
        "        data parallelism              DiLoCo\nstep   seconds      loss   seconds      loss"
    );
    // A run of no rounds has recorded nothing.
    let [left, right] = [&plain, &diloco].map(|run| run.series("loss").unwrap_or_default());
    for points in left.iter().zip(right) {
        let [left, right] = [points.0, points.1]
            .map(|point| format!("{:>10.1}{:>10.4}", point.time.as_secs_f64(), point.value));
        println!("{:>4}{left}{right}", points.0.step);
    }
    for (name, run, model) in
        [("data parallelism", &plain, plain_model), ("DiLoCo", &diloco, diloco_model)]
    {
        let percent = 100.0 * accuracy(model, &data.test)?;
        println!("{name}: test accuracy {percent:.2}%, {}", launch.describe(run));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::Run;

    use super::common::network::distance;
    use super::*;

    fn settings(flags: &str) -> Settings {
        Args::parse_from(["diloco"].into_iter().chain(flags.split(' '))).settings
    }

    fn run(
        data: &Dataset,
        workers: usize,
        settings: Settings,
        method: Method,
    ) -> Result<Run<Vec<Layer>>> {
        simulated(workers, settings).run(async |w| train(w, data, settings, method).await)
    }

    #[test]
    fn two_sites_of_two_match_a_serial_loop() -> Result<()> {
        let data = Dataset::few_digits(100)?;
        let mut agreed = first_model(&data);
        let count = weights(&mut agreed).count();
        let mut adams = [0, 1].map(|_| Adam::new(INNER_RATE, count));
        let mut velocity = Vec::from_iter(agreed.iter().map(|layer| 0.0 * &layer.weights));
        for round in 0..2 {
            let mut models = [agreed.clone(), agreed.clone()];
            for step in 3 * round..3 * round + 3 {
                let rows = batch(&data.train, step);
                for (site, half) in rows.chunks(BATCH / 2).enumerate() {
                    let (_, slopes) =
                        backpropagate(&models[site], data.train.select(half), half.len())?;
                    adams[site].step(weights(&mut models[site]), slopes.iter().flatten());
                }
            }
            for (index, layer) in agreed.iter_mut().enumerate() {
                let mean = (&models[0][index].weights + &models[1][index].weights) / 2.0;
                let gradient = &layer.weights - mean;
                velocity[index] = 0.9 * &velocity[index] + &gradient;
                layer.weights -= &(0.7 * (gradient + 0.9 * &velocity[index]));
            }
        }
        let settings = settings("--sites 2 --rounds 2 --inner-steps 3");
        let simulated = run(&data, 4, settings, Method::Diloco)?;
        for (serial, shared) in agreed.iter().zip(&simulated.outputs()[3]) {
            assert!(distance(&serial.weights, &shared.weights) < 1e-4);
        }
        let threads =
            Cluster::threads(4).run(async |w| train(w, &data, settings, Method::Diloco).await)?;
        assert_eq!(threads.outputs(), simulated.outputs());
        Ok(())
    }

    #[test]
    fn diloco_pays_for_the_uplinks_once_a_round_and_so_learns_sooner() -> Result<()> {
        let (data, settings) = (Dataset::few_digits(100)?, settings("--rounds 2 --inner-steps 10"));
        let plain = run(&data, 8, settings, Method::DataParallel)?;
        let diloco = run(&data, 8, settings, Method::Diloco)?;
        // Four sites each send three quarters of the model twice, in six steps.
        let across = 1.5 * MODEL_BYTES / UPLINK_RATE + 6.0 * UPLINK_LATENCY.as_secs_f64();
        let (step, inside) = (STEP_TIME.as_secs_f64(), MODEL_BYTES / 50e9);
        let [plain, diloco] = [plain.series("loss")?, diloco.series("loss")?];
        for (points, round) in
            [(plain, 10.0 * (step + across)), (diloco, 10.0 * (step + inside) + across)]
        {
            let seconds = (points[1].time - points[0].time).as_secs_f64();
            assert!((seconds - round).abs() < 1e-3, "{seconds} s, not {round} s");
        }
        assert!(diloco[1].time < plain[0].time / 4 && diloco[1].value < plain[0].value);
        Ok(())
    }
}
