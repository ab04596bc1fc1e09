//! Pipeline parallelism, as in GPipe, times data parallelism.
//!
//! Each stage holds one layer. Micro-batches flow up through the stages and their gradients flow
//! back, so that the stages work at the same time. Several such pipelines share each batch:
//!
//! ```text
//!                stage 0     stage 1     stage 2
//! pipeline 0     rank 0  ⇄   rank 1  ⇄   rank 2       ⇄ send and recv
//!                  |           |           |
//! pipeline 1     rank 3  ⇄   rank 4  ⇄   rank 5       | allreduce
//! ```

mod common;

use std::time::Duration;

use clap::Parser;
use common::Launch;
use common::data::Dataset;
use common::network::{Layer, accuracy, batches, cross_entropy};
use trainyard::ndarray::Array2;
use trainyard::{Error, Op, Result, Run, Worker};

const BATCH: usize = 128;
const LEARNING_RATE: f32 = 0.2;
const SEED: u64 = 0;

// What the simulator charges a stage for a micro-batch.
const FORWARD: Duration = Duration::from_millis(1);
const BACKWARD: Duration = Duration::from_millis(2);

// The tags of messages.
const ACTIVATIONS: u32 = 0;
const DELTAS: u32 = 1;

/// Trains a network with a layer on each stage, on the digits or on CSV files.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, clap::Args)]
struct Settings {
    /// The length of a pipeline; the number of workers must be a multiple of it
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    stages: u8,
    /// The pieces into which a pipeline cuts its part of a batch
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    micro_batches: u8,
    /// Passes over the training rows
    #[arg(long, default_value_t = 10)]
    epochs: u64,
}

fn widths(data: &Dataset, stages: usize) -> Vec<usize> {
    [vec![data.feature_count()], vec![32; stages - 1], vec![data.classes]].concat()
}

/// Takes `pieces` of a batch of `batch` rows up the pipeline and back. Returns their loss, which
/// only the last stage knows, and the gradient of this stage's layer.
async fn pass(
    pipe: &Worker,
    layer: &Layer,
    data: &Dataset,
    pieces: impl Iterator<Item = &[usize]>,
    batch: usize,
) -> Result<(f32, Array2<f32>)> {
    let stage = pipe.rank();
    let below = stage.checked_sub(1);
    let above = Some(stage + 1).filter(|&next| next < pipe.world_size());

    let (mut loss, mut kept) = (0.0, Vec::new());
    for piece in pieces {
        let rows = data.train.select(piece);
        let input = match below {
            Some(below) => pipe.recv(below, ACTIVATIONS).await?,
            None => rows.features,
        };
        let output = layer.forward(&input);
        pipe.spend(FORWARD).await;
        if let Some(above) = above {
            pipe.send(above, ACTIVATIONS, output).await?;
            kept.push((input, None));
        } else {
            let (part, delta) = cross_entropy(output, &rows.labels, batch)?;
            loss += part;
            kept.push((input, Some(delta)));
        }
    }

    // Messages with one tag keep their order, so each delta meets the input that it belongs to.
    let mut gradient = Array2::zeros(layer.weights.dim());
    for (input, delta) in kept {
        let delta = match delta {
            Some(delta) => delta,
            None => pipe.recv(stage + 1, DELTAS).await?,
        };
        gradient += &layer.gradient(&input, &delta);
        pipe.spend(BACKWARD).await;
        if let Some(below) = below {
            pipe.send(below, DELTAS, layer.backward(&input, &delta)).await?;
        }
    }
    Ok((loss, gradient))
}

async fn train(w: Worker, data: &Dataset, settings: Settings) -> Result<Vec<Layer>> {
    let (stages, count) = (usize::from(settings.stages), usize::from(settings.micro_batches));
    if !w.world_size().is_multiple_of(stages) {
        let why = format!("{} workers do not make pipelines of {stages} stages", w.world_size());
        return Err(Error::other(why));
    }
    // Two smaller worlds, each with ranks of its own: a row and a column of the picture above.
    let pipe = w.split(w.rank() / stages).await?;
    let peers = w.split(w.rank() % stages).await?;
    let mut layer = Layer::new(&widths(data, stages), pipe.rank(), SEED);

    for epoch in 0..settings.epochs {
        let mut epoch_loss = 0.0;
        for (ours, batch) in batches(&peers, (data.train.len(), BATCH), SEED, epoch)? {
            let pieces =
                (0..count).map(|i| &ours[ours.len() * i / count..ours.len() * (i + 1) / count]);
            let (loss, mut gradient) = pass(&pipe, &layer, data, pieces, batch).await?;
            epoch_loss += loss * batch as f32 / data.train.len() as f32;
            peers.allreduce(&mut gradient, Op::Sum).await?;
            layer.weights.scaled_add(-LEARNING_RATE, &gradient);
        }
        w.allreduce(&mut epoch_loss, Op::Sum).await?;
        if w.rank() == 0 {
            w.record("loss", epoch + 1, epoch_loss);
        }
    }

    let all = pipe.allgather(layer.weights).await?;
    let layers = all.iter().cloned().zip(1..);
    Ok(layers.map(|(weights, number)| Layer { weights, relu: number < stages }).collect())
}

/// The share of the workers' time in which they did not compute.
fn idle_share<T>(run: &Run<T>) -> f64 {
    let busy: Duration = run.workers().iter().map(|worker| worker.computing).sum();
    1.0 - busy.div_duration_f64(run.elapsed()) / run.workers().len() as f64
}

fn main() -> Result<()> {
    let Args { launch, settings } = Args::parse();
    let data = Dataset::load(&launch.files)?.standardised();
    let two_pipelines = 2 * usize::from(settings.stages);
    let run = launch.cluster(two_pipelines)?.run(async |w| train(w, &data, settings).await)?;

    if let Some(network) = run.output(0) {
        common::print_curve(&run, "loss", "epoch");
        println!("test accuracy {:.2}%", 100.0 * accuracy(network, &data.test)?);
        let bubble = f64::from(settings.stages - 1);
        let least = 100.0 * bubble / (f64::from(settings.micro_batches) + bubble);
        let idle = 100.0 * idle_share(&run);
        println!("idle {idle:.1}% of the time; filling and draining alone take {least:.1}%");
        println!("{}", launch.describe(&run));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::{Cluster, Network};

    use super::common::network::{backpropagate, distance, layers};
    use super::*;

    #[test]
    fn on_a_free_network_the_idle_share_is_that_of_the_formula() -> Result<()> {
        let data = Dataset::few_digits(BATCH + 16)?;
        for (stages, micro_batches) in [(1, 3), (2, 1), (3, 4), (4, 8)] {
            let settings = Settings { stages, micro_batches, epochs: 1 };
            let cluster = common::simulated(2 * usize::from(stages)).network(Network::ideal());
            let idle = idle_share(&cluster.run(async |w| train(w, &data, settings).await)?);
            let expected = f64::from(stages - 1) / f64::from(micro_batches + stages - 1);
            assert!((idle - expected).abs() < 1e-9, "{stages} stages: {idle}, not {expected}");
        }
        Ok(())
    }

    #[test]
    fn two_pipelines_of_three_stages_match_the_unsplit_network() -> Result<()> {
        // The second batch has five rows, so some of its micro-batches are empty.
        let data = Dataset::few_digits(BATCH + 5)?;
        let mut unsplit = layers(&widths(&data, 3), SEED);
        let of_epoch = |w: &Worker, epoch| batches(w, (data.train.len(), BATCH), SEED, epoch);
        let alone = common::simulated(1)
            .run(async |w| Ok([of_epoch(&w, 0)?, of_epoch(&w, 1)?].concat()))?;
        for (rows, batch) in &alone.outputs()[0] {
            let (_, gradients) = backpropagate(&unsplit, data.train.select(rows), *batch)?;
            for (layer, gradient) in unsplit.iter_mut().zip(&gradients) {
                layer.weights.scaled_add(-LEARNING_RATE, gradient);
            }
        }

        let settings = Settings { stages: 3, micro_batches: 4, epochs: 2 };
        let trainer = async |w| train(w, &data, settings).await;
        let run = common::simulated(6).run(trainer)?;
        for network in run.outputs() {
            assert_eq!(network.len(), 3);
            for (piped, whole) in network.iter().zip(&unsplit) {
                assert!(distance(&piped.weights, &whole.weights) < 1e-5);
                assert_eq!(piped.relu, whole.relu);
            }
        }
        assert_eq!(Cluster::threads(6).run(trainer)?.outputs(), run.outputs());
        Ok(())
    }

    #[test]
    fn workers_that_do_not_fill_their_pipelines_are_refused() -> Result<()> {
        let data = Dataset::few_digits(8)?;
        let settings = Settings { stages: 3, micro_batches: 2, epochs: 1 };
        let run = common::simulated(4).run(async |w| train(w, &data, settings).await);
        assert!(run.unwrap_err().to_string().contains("4 workers do not make pipelines of 3"));
        Ok(())
    }
}
