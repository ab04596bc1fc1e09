//! A sharded optimiser, as in ZeRO: each of p workers keeps Adam's state for 1/p of the weights.
//!
//! An allreduce is a `reduce_scatter` and then an `allgather`. With the optimiser's step between
//! the two, the second half carries new weights instead of gradients, and the result is the same.

mod common;

use clap::Parser;
use common::Launch;
use common::data::Dataset;
use common::network::{Adam, Layer, accuracy, backpropagate, batches, layers};
use trainyard::{Op, Result, Worker};

const EPOCHS: u64 = 10;
const BATCH: usize = 100;
const LEARNING_RATE: f32 = 0.01;
const SEED: u64 = 0;

fn new_network(data: &Dataset) -> Vec<Layer> {
    layers(&[data.feature_count(), 64, data.classes], SEED)
}

/// All weights in one sequence, which is cut into shares without regard to layers.
fn weights(network: &mut [Layer]) -> impl Iterator<Item = &mut f32> {
    network.iter_mut().flat_map(|layer| &mut layer.weights)
}

/// This worker's part of a batch's loss and gradient, the latter in the order of [`weights`].
fn my_part(
    network: &[Layer],
    data: &Dataset,
    mine: &[usize],
    batch: usize,
) -> Result<(f32, Vec<f32>)> {
    let (loss, gradients) = backpropagate(network, data.train.select(mine), batch)?;
    Ok((loss, gradients.into_iter().flatten().collect()))
}

/// Returns the network, and how many bytes of state this worker's optimiser holds.
async fn train(w: Worker, data: &Dataset, epochs: u64) -> Result<(Vec<Layer>, usize)> {
    let mut network = new_network(data);
    let all: Vec<f32> = weights(&mut network).map(|weight| *weight).collect();
    let mut mine = all[w.share(all.len())].to_vec();
    let mut adam = Adam::new(LEARNING_RATE, mine.len());

    for epoch in 0..epochs {
        let mut epoch_loss = 0.0;
        for (rows, batch) in batches(&w, (data.train.len(), BATCH), SEED, epoch)? {
            let (loss, gradient) = my_part(&network, data, &rows, batch)?;
            epoch_loss += loss * batch as f32 / data.train.len() as f32;

            // Each worker gets the summed gradient of its own share alone, and updates that.
            let summed = w.reduce_scatter(gradient, Op::Sum).await?;
            adam.step(&mut mine, &summed);
            let shares = w.allgather(mine.clone()).await?;
            for (weight, new) in weights(&mut network).zip(shares.iter().flatten()) {
                *weight = *new;
            }
        }
        w.allreduce(&mut epoch_loss, Op::Sum).await?;
        if w.rank() == 0 {
            w.record("loss", epoch + 1, epoch_loss);
        }
    }
    Ok((network, adam.state_bytes()))
}

fn main() -> Result<()> {
    let launch = Launch::parse();
    let data = Dataset::load(&launch.files)?.standardised();
    let run = launch.cluster(4)?.run(async |w| train(w, &data, EPOCHS).await)?;

    if let Some((network, bytes)) = run.output(0) {
        common::print_curve(&run, "loss", "epoch");
        println!("test accuracy {:.2}%", 100.0 * accuracy(network, &data.test)?);
        let count = network.iter().map(|layer| layer.weights.len()).sum();
        let unsharded = Adam::new(LEARNING_RATE, count).state_bytes();
        println!("Adam's state is {bytes} bytes on rank 0; unsharded, it would be {unsharded}");
        println!("{}", launch.describe(&run));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::{Cluster, Updater, ndarray::array};

    use super::*;

    /// Every worker gets the whole gradient, and keeps all of Adam's state.
    async fn plain_adam(w: Worker, data: &Dataset, epochs: u64) -> Result<Vec<Layer>> {
        let mut network = new_network(data);
        let mut adam = Adam::new(LEARNING_RATE, weights(&mut network).count());
        let of_epoch = |epoch| batches(&w, (data.train.len(), BATCH), SEED, epoch);
        for (rows, batch) in (0..epochs).map(of_epoch).collect::<Result<Vec<_>>>()?.concat() {
            let (_, mut gradient) = my_part(&network, data, &rows, batch)?;
            w.allreduce(&mut gradient, Op::Sum).await?;
            adam.step(weights(&mut network), &gradient);
        }
        Ok(network)
    }

    fn bits(mut network: Vec<Layer>) -> Vec<u32> {
        weights(&mut network).map(|weight| weight.to_bits()).collect()
    }

    #[test]
    fn it_gives_the_same_bits_as_plain_adam_over_an_allreduce() -> Result<()> {
        let data = Dataset::few_digits(150)?;
        for workers in [1, 3, 7] {
            let plain = common::simulated(workers).run(async |w| plain_adam(w, &data, 2).await)?;
            let expected = bits(plain.into_outputs().remove(0));
            let trainer = async |w| Ok(bits(train(w, &data, 2).await?.0));
            let simulated = common::simulated(workers).run(trainer)?;
            let threaded = Cluster::threads(workers).run(trainer)?;
            assert!(simulated.outputs().iter().chain(threaded.outputs()).all(|b| *b == expected));
        }
        Ok(())
    }

    #[test]
    fn five_workers_learn_with_a_fifth_of_the_state_each() -> Result<()> {
        let data = Dataset::few_digits(300)?;
        let run = common::simulated(5).run(async |w| train(w, &data, 4).await)?;
        for (_, bytes) in run.outputs() {
            // Two f32 for each weight.
            assert_eq!(5 * bytes, 8 * (65 * 64 + 65 * 10));
        }
        assert!(accuracy(&run.outputs()[0].0, &data.test)? > 0.75);
        Ok(())
    }

    #[test]
    fn this_adam_takes_the_steps_of_a_tables_adam() -> Result<()> {
        let gradients = [array![[0.5, -2.0]], array![[-1.0, 1e-3]], array![[0.0, 4.0]]];
        let run = common::simulated(1).run(async |w| {
            let table = w.table("w", (1, 2)).updater(Updater::adam(0.1)).open().await?;
            for gradient in &gradients {
                table.add(gradient).await?;
            }
            table.get().await
        })?;
        let (mut adam, mut weights) = (Adam::new(0.1, 2), array![[0.0, 0.0]]);
        gradients.iter().for_each(|gradient| adam.step(&mut weights, gradient));
        assert!(common::network::distance(&weights, &run.outputs()[0]) < 1e-5);
        Ok(())
    }
}
