//! A synchronous trainer gives the bits of a serial one, however the cluster is arranged.

mod common;

use common::{bits, engines, ms, real};
use trainyard::ndarray::{Array2, ArrayRef2, Axis};
use trainyard::{AllreduceAlgorithm::*, Cluster, Consistency, Dynamic, Noise, Op, Result};

const SHAPE: (usize, usize) = (7, 5);
const STEPS: usize = 12;

fn start() -> Array2<f32> {
    Array2::from_shape_fn(SHAPE, |(row, column)| real(row, column) as f32)
}

/// A step towards the worker's own target. It depends on the weights, so one stale read shows.
fn descent(weights: &ArrayRef2<f32>, rank: usize, step: usize) -> Array2<f32> {
    Array2::from_shape_fn(weights.dim(), |(row, column)| {
        0.1 * (real(rank * STEPS + step, row * SHAPE.1 + column) as f32 - weights[[row, column]])
    })
}

/// The rows of a sparse step; they often repeat.
fn rows_of(rank: usize, step: usize) -> Vec<usize> {
    (0..(rank + step) % 6).map(|i| bits(rank * STEPS + step, i) as usize % SHAPE.0).collect()
}

/// Applies the sum, in rank order, of `delta(weights, rank, step)` at each step.
fn serial(p: usize, delta: impl Fn(&Array2<f32>, usize, usize) -> Array2<f32>) -> Array2<u32> {
    let train = |weights: Array2<f32>, step| {
        (0..p).map(|rank| delta(&weights, rank, step)).reduce(|a, b| a + b).unwrap() + weights
    };
    (0..STEPS).fold(start(), train).mapv(f32::to_bits)
}

/// Every engine, then other thread counts, seeds and algorithms.
fn arrangements() -> Vec<Cluster<Dynamic>> {
    let mut clusters = engines(&[1, 3, 4]);
    clusters.extend([1, 2, 5, 8].map(|n| Cluster::threads(5).thread_count(n).into_dynamic()));
    let noisy = Cluster::simulated(5).noise(Noise::exponential()).straggler(0, 3.0);
    let algorithms = [Star, Tree, Ring, RecursiveDoubling, Rabenseifner];
    clusters.extend(algorithms.into_iter().zip(0..).map(|(algorithm, seed)| {
        noisy.clone().seed(seed).allreduce_algorithm(algorithm).into_dynamic()
    }));
    clusters
}

#[test]
fn an_allreduce_trainer_matches_a_serial_one() -> Result<()> {
    for cluster in arrangements() {
        let expected =
            serial(cluster.world_size(), |weights, rank, step| descent(weights, rank, step));
        cluster.run(async |w| {
            let mut weights = start();
            for step in 0..STEPS {
                w.spend(ms(1)).await;
                weights += &w.allreduce_owned(descent(&weights, w.rank(), step), Op::Sum).await?;
            }
            assert_eq!(weights.mapv(f32::to_bits), expected);
            Ok(())
        })?;
    }
    Ok(())
}

/// Trains on a `Bsp` table at several shard counts. Higher ranks run out of data sooner, and
/// every step for which `sparse` holds touches only some rows.
fn bsp_matches_serial(sparse: fn(usize, usize) -> bool) -> Result<()> {
    let delta = |weights: &Array2<f32>, rank, step| {
        let mut whole = Array2::zeros(SHAPE);
        if step < STEPS - rank && sparse(rank, step) {
            let rows = rows_of(rank, step);
            let delta = descent(&weights.select(Axis(0), &rows), rank, step);
            rows.iter().zip(delta.rows()).for_each(|(&r, d)| whole.row_mut(r).scaled_add(1.0, &d));
        } else if step < STEPS - rank {
            whole = descent(weights, rank, step);
        }
        whole
    };
    for cluster in arrangements() {
        let expected = serial(cluster.world_size(), delta);
        for shards in [1, 2, 3, 10] {
            cluster.run(async |w| {
                let table = w.table("weights", SHAPE).init(start()).consistency(Consistency::Bsp);
                let (table, rank) = (table.shards(shards).open().await?, w.rank());
                for step in 0..STEPS - rank {
                    w.spend(ms(1)).await;
                    if sparse(rank, step) {
                        let rows = rows_of(rank, step);
                        let delta = descent(&table.get_rows(&rows).await?, rank, step);
                        table.add_rows_async(&rows, delta).await?;
                    } else {
                        table.add_async(descent(&table.get().await?, rank, step)).await?;
                    }
                }
                table.finish().await?;
                assert_eq!(table.get().await?.mapv(f32::to_bits), expected, "{shards} shards");
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_dense_bsp_trainer_matches_a_serial_one() -> Result<()> {
    bsp_matches_serial(|_, _| false)
}

#[test]
fn a_sparse_bsp_trainer_matches_a_serial_one() -> Result<()> {
    bsp_matches_serial(|_, _| true)
}

#[test]
fn bsp_rounds_that_mix_whole_and_row_adds_match_a_serial_trainer() -> Result<()> {
    bsp_matches_serial(|rank, step| (rank + step) % 3 > 0)
}
