//! Model parallelism: softmax regression whose classes are split over the workers.
//!
//! Each worker sees every row, but holds only the weights and logits of its own classes: a tile.
//! Three numbers a row travel, however many classes there are. Weights and gradients never do.

mod common;

use clap::Parser;
use common::Launch;
use common::data::{Dataset, Examples};
use common::network::{Adam, Layer};
use trainyard::kernels::{select_in_tile, subtract_one_in_tile};
use trainyard::ndarray::{Array1, Array2, Axis};
use trainyard::{Op, Result, Worker};

const STEPS: u64 = 300;
const LEARNING_RATE: f32 = 0.1;

/// Each row's largest logit in any tile. With more workers than classes, a tile may be empty.
async fn row_maxima(w: &Worker, tile: &Array2<f32>) -> Result<Array1<f32>> {
    let mine = tile.fold_axis(Axis(1), f32::MIN, |largest, &x| largest.max(x));
    w.allreduce_owned(mine, Op::Max).await
}

/// The mean cross-entropy over all classes, and its gradient for this worker's tile of logits.
async fn cross_entropy(
    w: &Worker,
    mut tile: Array2<f32>,
    classes: usize,
    labels: &[u32],
) -> Result<(f32, Array2<f32>)> {
    let (first, rows) = (w.share(classes).start, labels.len() as f32);
    // With the largest logit at 0, no exponential overflows.
    tile -= &row_maxima(w, &tile).await?.insert_axis(Axis(1));

    // A label that lies in another tile selects 0, so the sum is the logit of the right class.
    let right = w.allreduce_owned(select_in_tile(&tile, first, classes, labels)?, Op::Sum);
    tile.mapv_inplace(f32::exp);
    let totals = w.allreduce_owned(tile.sum_axis(Axis(1)), Op::Sum).await?;
    let loss = (totals.ln() - right.await?).sum() / rows;

    tile /= &totals.insert_axis(Axis(1));
    subtract_one_in_tile(&mut tile, first, classes, labels)?;
    Ok((loss, tile / rows))
}

/// The share of rows whose label is the first class with the largest logit.
async fn accuracy(w: &Worker, tile: &Array2<f32>, classes: usize, labels: &[u32]) -> Result<f32> {
    let (first, maxima) = (w.share(classes).start, row_maxima(w, tile).await?);
    let guesses = tile.rows().into_iter().zip(maxima).map(|(row, largest)| {
        row.iter().position(|&x| x == largest).map_or(u32::MAX, |column| (first + column) as u32)
    });
    let guesses = w.allreduce_owned(Vec::from_iter(guesses), Op::Min).await?;
    let right = guesses.iter().zip(labels).filter(|(guess, label)| guess == label);
    Ok(right.count() as f32 / labels.len() as f32)
}

/// How well the model does on the test rows.
#[derive(Debug, PartialEq)]
struct Score {
    loss: f32,
    accuracy: f32,
}

async fn train(w: Worker, data: &Dataset, steps: u64) -> Result<Score> {
    let weights = Array2::zeros((data.feature_count() + 1, w.share(data.classes).len()));
    let mut adam = Adam::new(LEARNING_RATE, weights.len());
    let mut mine = Layer { weights, relu: false };

    let Examples { features, labels } = &data.train;
    for step in 1..=steps {
        let (loss, delta) = cross_entropy(&w, mine.forward(features), data.classes, labels).await?;
        let mut gradient = mine.gradient(features, &delta);
        mine.penalise(&mut gradient, 1.0 / labels.len() as f32);
        adam.step(&mut mine.weights, &gradient);
        if w.rank() == 0 {
            w.record("loss", step, loss);
        }
    }

    let (tile, labels) = (mine.forward(&data.test.features), &data.test.labels);
    let accuracy = accuracy(&w, &tile, data.classes, labels).await?;
    let (loss, _) = cross_entropy(&w, tile, data.classes, labels).await?;
    Ok(Score { loss, accuracy })
}

fn main() -> Result<()> {
    let launch = Launch::parse();
    let data = Dataset::load(&launch.files)?.standardised();
    let run = launch.cluster(3)?.run(async |w| train(w, &data, STEPS).await)?;

    if let Some(Score { loss, accuracy }) = run.output(0) {
        common::print_curve(&run, "loss", "step");
        println!("test loss {loss:.4}, test accuracy {:.2}%", 100.0 * accuracy);
        println!("{} classes over {}", data.classes, launch.describe(&run));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::Cluster;
    use trainyard::ndarray::{array, s};

    use super::common::network::distance;
    use super::*;

    #[test]
    fn loss_and_gradient_match_the_unsplit_formulas() -> Result<()> {
        // The exponentials of the last row are too large for an f32.
        let logits =
            array![[1., -2., 0.5, 3., 0.], [0., 0., 0., 0., 0.], [99., 1., 98., -9., 100.]];
        let labels = [3, 0, 2];
        let exponentials = logits.mapv(|x: f32| f64::from(x).exp());
        let mut expected = &exponentials / &exponentials.sum_axis(Axis(1)).insert_axis(Axis(1));
        let mut expected_loss = 0.0;
        for (row, label) in labels.into_iter().enumerate() {
            expected_loss -= expected[[row, label as usize]].ln() / 3.0;
            expected[[row, label as usize]] -= 1.0;
        }
        let expected = expected.mapv(|x| x as f32 / 3.0);

        // Seven workers leave two tiles empty.
        for workers in [1, 2, 5, 7] {
            common::simulated(workers).run(async |w| {
                let tile = logits.slice(s![.., w.share(5)]).to_owned();
                let (loss, gradient) = cross_entropy(&w, tile, 5, &labels).await?;
                assert!((f64::from(loss) - expected_loss).abs() < 1e-6);
                assert!(distance(&gradient, &expected.slice(s![.., w.share(5)])) < 1e-6);
                Ok(())
            })?;
        }
        Ok(())
    }

    #[test]
    fn a_tie_between_tiles_goes_to_the_first_class() -> Result<()> {
        let logits = array![[1.0, 0.0, 1.0], [1.0, 0.0, 1.0], [0.0, 1.0, 2.0], [0.0, 2.0, 1.0]];
        let run = common::simulated(2).run(async |w| {
            accuracy(&w, &logits.slice(s![.., w.share(3)]).to_owned(), 3, &[0, 0, 2, 2]).await
        })?;
        assert_eq!(run.outputs(), [0.75; 2]);
        Ok(())
    }

    #[test]
    fn it_learns_the_digits_alike_on_both_engines_and_with_spare_workers() -> Result<()> {
        let data = Dataset::few_digits(300)?;
        let trainer = async |w| train(w, &data, 10).await;
        let three = common::simulated(3).run(trainer)?.into_outputs();
        assert!(three[0].accuracy > 0.75, "{three:?}");
        assert_eq!(Cluster::threads(3).run(trainer)?.outputs(), three);
        let eleven = common::simulated(11).run(trainer)?.into_outputs();
        assert!((eleven[10].loss - three[0].loss).abs() < 1e-3, "{eleven:?} and {three:?}");
        Ok(())
    }
}
