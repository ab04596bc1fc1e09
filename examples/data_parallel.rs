//! Data parallelism: every worker holds a whole two-layer network, and takes a part of each batch.
//!
//! Each layer's gradient is a bucket. A call starts when it is made, so the output layer's bucket
//! travels while the hidden layer's is still being computed.

mod common;

use std::time::Duration;

use clap::Parser;
use common::Launch;
use common::data::Dataset;
use common::network::{Adam, Layer, accuracy, batches, cross_entropy};
use trainyard::half::bf16;
use trainyard::ndarray::Array2;
use trainyard::{Call, Op, Result, Worker};

const HIDDEN: usize = 64;
const BATCH: usize = 200;
const LEARNING_RATE: f32 = 1e-3;
const PENALTY: f32 = 1e-4;

/// Trains a two-layer network on the digits, or on a CSV file to train on and one to test on.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    settings: Settings,
    /// Divide the features by their largest value, instead of standardising them
    #[arg(long)]
    pixels: bool,
}

#[derive(Clone, Copy, Default, clap::Args)]
struct Settings {
    /// Passes over the training rows
    #[arg(long, default_value_t = 30)]
    epochs: u64,
    /// Decides the first weights and the order of the rows
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Send gradients as bf16, in half the bytes
    #[arg(long)]
    bf16: bool,
    /// Send nothing until the backward pass has ended
    #[arg(long)]
    no_overlap: bool,
}

/// Starts to sum a gradient over the workers. An `async fn` would send nothing until it is awaited.
fn send_bucket(
    w: &Worker,
    gradient: Array2<f32>,
    settings: Settings,
) -> Call<'static, Array2<f32>> {
    if settings.bf16 {
        w.allreduce_owned(gradient.mapv(bf16::from_f32), Op::Sum)
            .map_value(|sum| sum.mapv(bf16::to_f32))
    } else {
        w.allreduce_owned(gradient, Op::Sum)
    }
}

/// What the simulator charges for one matrix product: a nanosecond for each weight and row.
fn product(layer: &Layer, rows: usize) -> Duration {
    Duration::from_nanos((layer.weights.len() * rows) as u64)
}

async fn train(w: Worker, data: &Dataset, settings: Settings) -> Result<[Layer; 2]> {
    let widths = [data.feature_count(), HIDDEN, data.classes];
    let [mut hidden, mut output] = [0, 1].map(|index| Layer::new(&widths, index, settings.seed));
    let mut adam = Adam::new(LEARNING_RATE, hidden.weights.len() + output.weights.len());
    // One line sends both buckets, so only their names could show that a rank has swapped them.
    let (upper_bucket, lower_bucket) = (w.named("output layer"), w.named("hidden layer"));

    for epoch in 0..settings.epochs {
        let mut epoch_loss = 0.0;
        for (mine, batch) in batches(&w, (data.train.len(), BATCH), settings.seed, epoch)? {
            let mine = data.train.select(&mine);
            let active = hidden.forward(&mine.features);
            let (loss, delta) = cross_entropy(output.forward(&active), &mine.labels, batch)?;
            epoch_loss += loss * batch as f32 / data.train.len() as f32;
            w.spend(product(&hidden, mine.len()) + product(&output, mine.len())).await;

            let upper = output.gradient(&active, &delta);
            w.spend(product(&output, mine.len())).await;
            let rest_of_backward = async {
                let lower = hidden.gradient(&mine.features, &output.backward(&active, &delta));
                w.spend(product(&output, mine.len()) + product(&hidden, mine.len())).await;
                lower
            };
            let (upper, lower) = if settings.no_overlap {
                let lower = rest_of_backward.await;
                (send_bucket(&upper_bucket, upper, settings), lower)
            } else {
                (send_bucket(&upper_bucket, upper, settings), rest_of_backward.await)
            };
            let lower = send_bucket(&lower_bucket, lower, settings);
            let (mut upper, mut lower) = (upper.await?, lower.await?);

            hidden.penalise(&mut lower, PENALTY / batch as f32);
            output.penalise(&mut upper, PENALTY / batch as f32);
            let weights = hidden.weights.iter_mut().chain(&mut output.weights);
            adam.step(weights, lower.iter().chain(&upper));
        }
        w.allreduce(&mut epoch_loss, Op::Sum).await?;
        if w.rank() == 0 {
            w.record("loss", epoch + 1, epoch_loss);
        }
    }
    // All took the same steps from the same start, so no weights ever had to travel.
    w.ensure_same("hidden layer", &hidden.weights).await?;
    Ok([hidden, output])
}

fn main() -> Result<()> {
    let Args { launch, settings, pixels } = Args::parse();
    let data = Dataset::load(&launch.files)?;
    let data = if pixels { data.scaled() } else { data.standardised() };
    let run =
        launch.cluster(4)?.check_finite(true).run(async |w| train(w, &data, settings).await)?;

    if let Some(network) = run.output(0) {
        common::print_curve(&run, "loss", "epoch");
        println!("test accuracy {:.2}%", 100.0 * accuracy(network, &data.test)?);
        let megabytes = run.workers()[0].bytes_sent as f64 / 1e6;
        println!("{}, {megabytes:.2} MB sent by each", launch.describe(&run));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::{AllreduceAlgorithm, Cluster, Engine, Network, Run};

    use super::common::network::{backpropagate, distance, layers};
    use super::*;

    fn epochs(epochs: u64) -> Settings {
        Settings { epochs, ..Settings::default() }
    }

    fn run(
        cluster: &Cluster<impl Engine>,
        data: &Dataset,
        settings: Settings,
    ) -> Result<Run<[Layer; 2]>> {
        cluster.run(async |w| train(w, data, settings).await)
    }

    #[test]
    fn seven_workers_match_one_with_the_whole_batch() -> Result<()> {
        // The second batch has three rows, so four of the workers have none of it.
        let data = Dataset::few_digits(BATCH + 3)?;
        let one = run(&common::simulated(1), &data, epochs(3))?;
        let seven = run(&common::simulated(7), &data, epochs(3))?;
        for (alone, shared) in one.outputs()[0].iter().zip(&seven.outputs()[6]) {
            assert!(distance(&alone.weights, &shared.weights) < 1e-5);
        }
        let (alone, shared) = (one.series("loss")?, seven.series("loss")?);
        assert!((alone[2].value - shared[2].value).abs() < 1e-5);
        assert_eq!(run(&Cluster::threads(7), &data, epochs(3))?.outputs(), seven.outputs());
        Ok(())
    }

    #[test]
    fn overlap_hides_one_allreduce_a_step_and_changes_no_bit() -> Result<()> {
        let data = Dataset::few_digits(BATCH)?;
        let (latency, bandwidth) = (Duration::from_micros(20), 1e9);
        let cluster = common::simulated(2)
            .network(Network::new(latency, bandwidth))
            .allreduce_algorithm(AllreduceAlgorithm::RecursiveDoubling);
        let overlapped = run(&cluster, &data, epochs(3))?;
        let in_turn = run(&cluster, &data, Settings { no_overlap: true, ..epochs(3) })?;

        // Two workers exchange the output layer's bucket once, at a byte a nanosecond.
        let allreduce = latency + Duration::from_nanos(4 * (HIDDEN as u64 + 1) * 10);
        assert_eq!(in_turn.elapsed() - overlapped.elapsed(), 3 * allreduce);
        assert_eq!(in_turn.outputs(), overlapped.outputs());
        Ok(())
    }

    #[test]
    fn bf16_saves_two_bytes_a_weight_and_learns_as_well() -> Result<()> {
        let (data, cluster) = (Dataset::few_digits(BATCH)?, common::simulated(2));
        let full = run(&cluster, &data, epochs(8))?;
        let half = run(&cluster, &data, Settings { bf16: true, ..epochs(8) })?;
        let weights: usize = full.outputs()[0].iter().map(|layer| layer.weights.len()).sum();
        let saved = full.workers()[0].bytes_sent - half.workers()[0].bytes_sent;
        assert_eq!(saved, 8 * 2 * weights as u64);
        let (full, half) = (full.series("loss")?, half.series("loss")?);
        assert!((full[7].value - half[7].value).abs() < 1e-3);
        assert!(half.is_sorted_by(|earlier, later| later.value < earlier.value));
        Ok(())
    }

    #[test]
    fn the_backward_pass_agrees_with_finite_differences() -> Result<()> {
        let (rows, network) = (Dataset::few_digits(6)?.train, layers(&[64, 4, 10], 0));
        let (_, gradients) = backpropagate(&network, rows.clone(), 6)?;
        for (index, gradient) in gradients.iter().enumerate() {
            for (cell, slope) in gradient.indexed_iter() {
                let loss = |step: f32| -> Result<f32> {
                    let mut moved = network.clone();
                    moved[index].weights[cell] += step;
                    Ok(backpropagate(&moved, rows.clone(), 6)?.0)
                };
                let measured = (loss(1e-3)? - loss(-1e-3)?) / 2e-3;
                assert!((measured - slope).abs() < 1e-3, "{cell:?}: {measured} and {slope}");
            }
        }
        Ok(())
    }

    #[test]
    fn a_file_that_cannot_be_learnt_from_is_refused_with_the_place() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let files = [folder.path().join("rows.csv")];
        for (text, cause) in [
            ("label,x\n", "rows.csv: there is no row of data"),
            ("label,x\n1,2\n0,NaN\n", "line 3, column 2: expected a finite number"),
            ("1,2\n3,-1\n", "line 2, column 2: expected a class"),
            ("1,2\n3\n", "line: 2"),
            ("1;2\n", "no row of data"),
            ("1,2\n", "has only 1"),
        ] {
            std::fs::write(&files[0], text)?;
            let error = Dataset::load(&files).err().expect(text).to_string();
            assert!(error.contains(cause), "{error}");
        }
        Ok(())
    }
}
