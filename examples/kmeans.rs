//! k-means in Rabit's style: each pass is one lazily prepared allreduce, and ends in a checkpoint.
//!
//! Clusters the built-in digits, or the rows of a CSV file without its label column.

mod common;

use clap::Parser;
use common::data::Csv;
use common::{Launch, generator};
use rand::RngExt;
use serde::{Deserialize, Serialize};
use trainyard::ndarray::{Array1, Array2, ArrayView2, Axis, s};
use trainyard::{Error, Op, Result, Worker};

const MAX_PASSES: u64 = 300;

/// Everything that a worker needs to go on after a crash. It is the same on all of them.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Model {
    centres: Array2<f64>,
    /// The sum of the squared distances from each point to its centre, in the latest pass.
    inertia: f64,
    settled: bool,
}

async fn trainer(w: Worker, points: &Array2<f64>, k: usize, seed: u64) -> Result<Model> {
    let mine = points.slice(s![w.share(points.nrows()), ..]);
    let width = mine.ncols();

    // A worker that crashes starts again from the top, and gets the newest checkpoint here.
    let mut model = match w.load_checkpoint().await? {
        Some((model, ())) => model,
        None => {
            let centres = first_centres(&w, mine, k, seed).await?;
            Model { centres, inertia: f64::INFINITY, settled: false }
        }
    };

    while !model.settled && w.version() < MAX_PASSES {
        // The closure is the costly part. Recovery skips it if the others already have the result.
        let mut totals = Array2::zeros((k, width + 2));
        w.allreduce_with(&mut totals, Op::Sum, |totals| assign(mine, &model.centres, totals))
            .await?;

        let before = model.centres.clone();
        for (mut centre, total) in model.centres.outer_iter_mut().zip(totals.rows()) {
            if total[width] > 0.0 {
                centre.assign(&(&total.slice(s![..width]) / total[width]));
            }
        }
        model.settled = model.centres == before;
        model.inertia = totals.column(width + 1).sum();
        if w.rank() == 0 {
            w.record("inertia", w.version(), model.inertia);
        }
        w.checkpoint(&model, &()).await?;
    }
    Ok(model)
}

/// Adds to each centre's row of `totals` the points nearest to it, then their count, then their
/// squared distances.
fn assign(points: ArrayView2<f64>, centres: &Array2<f64>, totals: &mut Array2<f64>) {
    let width = points.ncols();
    for (point, distances) in points.outer_iter().zip(squared_distances(points, centres).rows()) {
        let nearest = (0..centres.nrows()).min_by(|&a, &b| distances[a].total_cmp(&distances[b]));
        let nearest = nearest.expect("there is a centre");
        totals.slice_mut(s![nearest, ..width]).scaled_add(1.0, &point);
        totals[[nearest, width]] += 1.0;
        totals[[nearest, width + 1]] += distances[nearest];
    }
}

/// A row for each point and a column for each centre: |p|² − 2p·c + |c|², by a matrix product.
fn squared_distances(points: ArrayView2<f64>, centres: &Array2<f64>) -> Array2<f64> {
    let norms = |rows: ArrayView2<f64>| rows.map_axis(Axis(1), |row| row.dot(&row));
    let distances = points.dot(&centres.t()) * -2.0 + norms(centres.view());
    (distances + norms(points).insert_axis(Axis(1))).mapv_into(|distance| distance.max(0.0))
}

/// k-means++: draws each centre with a chance in proportion to its squared distance from others.
async fn first_centres(
    w: &Worker,
    mine: ArrayView2<'_, f64>,
    k: usize,
    seed: u64,
) -> Result<Array2<f64>> {
    let mut random = generator(seed, w.rank() as u64);
    let mut centres = Array2::zeros((0, mine.ncols()));
    let mut weights = Array1::ones(mine.nrows());
    for _ in 0..k {
        // The highest of weight / exponential draw is a weighted draw, so each worker need only
        // put forward its own highest. One without points puts forward a sure loser.
        let bids = weights.iter().map(|weight: &f64| weight / -libm::log(random.random()));
        let offer = match bids.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((row, bid)) => (bid, mine.row(row).to_owned()),
            None => (f64::NEG_INFINITY, Array1::zeros(mine.ncols())),
        };
        let offers = w.allgather(offer).await?;
        let winner = offers.iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a worker");
        centres.push_row(winner.1.view())?;
        weights = squared_distances(mine, &centres).fold_axis(
            Axis(1),
            f64::INFINITY,
            |least, &distance| least.min(distance),
        );
    }
    Ok(centres)
}

/// Clusters the built-in digits, or the rows of a CSV file without its label column.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    launch: Launch,
    /// How many clusters
    #[arg(short, default_value_t = 10)]
    k: usize,
    /// How many times to start afresh; the lowest inertia counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    starts: u64,
}

fn main() -> Result<()> {
    let Arguments { launch, k, starts } = Arguments::parse();
    let csv = match &launch.files[..] {
        [] => Csv::digits()?,
        [file] => Csv::read(file)?,
        _ => return Err(Error::other("expected at most one file")),
    };
    let points = csv.features()?.mapv(f64::from);
    let (rows, width) = points.dim();
    if !(1..=rows).contains(&k) {
        return Err(Error::other(format!("expected 1 to {rows} clusters, found -k {k}")));
    }

    let mut inertias = Vec::new();
    for seed in 0..starts {
        let run = launch.cluster(4)?.run(async |w| trainer(w, &points, k, seed).await)?;
        if let Some(Model { inertia, .. }) = run.output(0) {
            let (passes, how) = (run.series("inertia")?.len(), launch.describe(&run));
            println!("start {seed}: inertia {inertia:.0} after {passes} passes ({how})");
            inertias.push(*inertia);
        }
    }
    if let Some(best) = inertias.into_iter().reduce(f64::min) {
        println!("{rows} points of {width} numbers in {k} clusters: lowest inertia {best:.0}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::Cluster;
    use trainyard::ndarray::array;

    use super::*;

    fn scattered(points: usize) -> Array2<f64> {
        let mut random = generator(1, 0);
        Array2::from_shape_simple_fn((points, 2), || random.random())
    }

    #[test]
    fn three_distant_pairs_give_their_midpoints_though_a_worker_has_no_points() -> Result<()> {
        let points = array![[0., 0.], [90., 1.], [0., 70.], [0., 2.], [92., 1.], [0., 74.]];
        let run = Cluster::threads(7).run(async |w| trainer(w, &points, 3, 0).await)?;
        let model = run.output(0).unwrap();
        for midpoint in [array![0., 1.], array![91., 1.], array![0., 72.]] {
            assert!(model.centres.outer_iter().any(|centre| centre == midpoint), "{model:?}");
        }
        assert_eq!(model.inertia, 2.0 * (1.0 + 1.0 + 4.0));
        Ok(())
    }

    #[test]
    fn inertia_never_rises() -> Result<()> {
        let points = scattered(400);
        let run = common::simulated(4).run(async |w| trainer(w, &points, 8, 0).await)?;
        let inertia: Vec<_> = run.series("inertia")?.iter().map(|point| point.value).collect();
        assert!(inertia.len() > 5 && inertia.is_sorted_by(|a, b| a >= b), "{inertia:?}");
        assert!(inertia.last() < inertia.first());
        Ok(())
    }

    #[test]
    fn a_crash_at_any_call_leaves_the_centres_unchanged() -> Result<()> {
        let points = scattered(40);
        let explored =
            common::simulated(3).crash_everywhere(async |w| trainer(w, &points, 3, 0).await)?;
        assert!(explored.runs > 40, "{explored:?}");
        Ok(())
    }
}
