//! The kernels that tables run in their shards, against ndarray on a plain matrix.

mod common;

use common::{assert_error, assert_refused, assert_waits, bits, engines, passes};
use trainyard::half::f16;
use trainyard::kernels::{
    ArgMax, ArgMin, CountNonZero, MASKED, Max, Mean, Min, Product, Sum, SumSquares, Variance,
};
use trainyard::ndarray::{Array1, Array2, ArrayView1, Axis, array};
use trainyard::{Consistency, ErrorKind, Result};

const SHARDS: [usize; 4] = [1, 2, 3, 9];
const CONSISTENCIES: [Consistency; 3] = [Consistency::Async, Consistency::Ssp(1), Consistency::Bsp];

/// Small whole numbers with many ties, whose sums are exact in any order.
fn matrix(shape: (usize, usize)) -> Array2<f64> {
    Array2::from_shape_fn(shape, |(row, column)| (bits(row, column) % 7) as f64 - 3.0)
}

fn extreme(cells: ArrayView1<f64>, pick: fn(f64, f64) -> f64) -> (f64, usize) {
    let best = cells.fold(cells[0], |best, &x| pick(best, x));
    (best, cells.iter().position(|&x| x == best).unwrap())
}

#[test]
fn every_aggregate_is_that_of_the_plain_matrix_at_any_shard_count() -> Result<()> {
    passes(&[1, 3], async |w| {
        let x = matrix((7, 4));
        for shards in SHARDS {
            let table =
                w.table(&format!("in {shards}"), x.dim()).init(&x).shards(shards).open().await?;
            macro_rules! check {
                ($($how:ident: $plain:expr,)*) => {$(
                    let plain: fn(ArrayView1<f64>) -> f64 = $plain;
                    let mut pairs = vec![(table.aggregate($how).await? as f64, plain(x.flatten().view()))];
                    for axis in [Axis(0), Axis(1)] {
                        let found = table.aggregate_axis(axis, $how).await?;
                        assert_eq!(found.len(), x.len() / x.len_of(axis));
                        pairs.extend(found.iter().map(|&x| x as f64).zip(x.map_axis(axis, plain)));
                    }
                    assert!(pairs.iter().all(|(a, b)| (a - b).abs() < 1e-13), "{:?} in {shards}: {pairs:?}", $how);
                )*};
            }
            check! {
                Sum: |x| x.sum(),
                SumSquares: |x| x.dot(&x),
                Product: |x| x.product(),
                Mean: |x| x.mean().unwrap(),
                Variance: |x| x.var(1.0),
                Min: |x| extreme(x, f64::min).0,
                Max: |x| extreme(x, f64::max).0,
                ArgMin: |x| extreme(x, f64::min).1 as f64,
                ArgMax: |x| extreme(x, f64::max).1 as f64,
                CountNonZero: |x| x.iter().filter(|&&x| x != 0.0).count() as f64,
            }
        }
        Ok(())
    })
}

#[test]
fn nan_masks_and_indices_past_the_width_act_across_shards() -> Result<()> {
    passes(&[1, 3], async |w| {
        let x =
            array![[1.0, 2.0], [3.0, 4.0], [5.0, f32::NAN], [f32::NAN, 8.0]].mapv(f16::from_f32);
        for shards in SHARDS {
            let table =
                w.table(&format!("in {shards}"), x.dim()).init(&x).shards(shards).open().await?;
            assert!(table.aggregate(Max).await?.is_nan());
            assert_eq!(table.aggregate(ArgMin).await?, 5);
            assert_eq!(table.aggregate_axis(Axis(0), ArgMin).await?, array![3, 2]);
            let selected = table.select_per_row(&[2, MASKED, 0, 1]).await?.mapv(f16::to_f32);
            assert_eq!(format!("{:?}", selected.to_vec()), "[NaN, 0.0, 5.0, 8.0]");
        }
        Ok(())
    })
}

#[test]
fn replicated_adds_of_all_workers_reach_every_cell_of_any_shape() -> Result<()> {
    passes(&[1, 3], async |w| {
        for (rows, columns) in [(0, 0), (0, 3), (3, 0), (1, 1), (7, 3)] {
            for (shards, consistency) in
                SHARDS.into_iter().flat_map(|s| CONSISTENCIES.map(|c| (s, c)))
            {
                let (name, x) = (
                    format!("{rows}x{columns} in {shards}, {consistency:?}"),
                    matrix((rows, columns)),
                );
                let table = w
                    .table(&name, x.dim())
                    .init(&x)
                    .shards(shards)
                    .consistency(consistency)
                    .open()
                    .await?;
                let [row, column] =
                    [columns, rows].map(|len| Array1::from_shape_fn(len, |i| (i + len) as f64));
                // Odd ranks go the other way round, so that a round holds both kinds.
                for axis in [w.rank() % 2, 1 - w.rank() % 2] {
                    table.add_replicated([&row, &column][axis].clone(), Axis(axis)).await?;
                }
                w.barrier().await?;
                let expected = x + (row + column.insert_axis(Axis(1))) * w.world_size() as f64;
                assert_eq!(table.get().await?, expected, "{name}");
                assert_eq!(table.aggregate(Sum).await?, expected.sum(), "{name}");
                for axis in [Axis(0), Axis(1)] {
                    assert_eq!(
                        table.aggregate_axis(axis, Sum).await?,
                        expected.sum_axis(axis),
                        "{name}"
                    );
                }
                let indices: Vec<u32> = (0..rows)
                    .map(|r| r.checked_rem(columns).map_or(MASKED, |c| c as u32))
                    .collect();
                let selected = Array1::from_shape_fn(rows, |r| {
                    *expected.get((r, indices[r] as usize)).unwrap_or(&0.0)
                });
                assert_eq!(table.select_per_row(&indices).await?, selected, "{name}");
            }
        }
        Ok(())
    })
}

#[test]
fn kernels_are_reads_that_wait_for_the_slowest_worker() -> Result<()> {
    passes(&[2], async |w| {
        for consistency in [Consistency::Bsp, Consistency::Ssp(0)] {
            let builder = w.table::<f64>(&format!("{consistency:?}"), (2, 1));
            let table = builder.consistency(consistency).shards(2).open().await?;
            if w.rank() == 1 {
                w.barrier().await?;
                table.add_replicated(array![10.0], Axis(0)).await?;
                continue;
            }
            table.add_async(array![[1.0], [2.0]]).await?;
            let (mut sum, rows) = (table.aggregate(Sum), table.aggregate_axis(Axis(1), Max));
            let selected = table.select_per_row(&[0, 0]);
            assert_waits(&w, &mut sum).await;
            w.barrier().await?;
            assert_eq!(
                (sum.await?, rows.await?, selected.await?),
                (23.0, array![11.0, 12.0], array![11.0, 12.0])
            );
        }
        Ok(())
    })
}

#[test]
fn only_the_answer_and_the_vector_travel() -> Result<()> {
    for cluster in engines(&[2]) {
        let run = cluster.run(async |w| {
            let table = w.table::<f64>("t", (100, 50)).open().await?;
            table.add_replicated(Array1::ones(50), Axis(0)).await?;
            table.aggregate(Sum).await?;
            table.aggregate_axis(Axis(0), Sum).await?;
            table.select_per_row(&[0; 100]).await.map(drop)
        })?;
        for stats in run.workers() {
            assert_eq!(stats.bytes_received, 8 * (1 + 50 + 100));
            assert!((8 * 50..=8 * (50 + 100)).contains(&stats.bytes_sent), "{stats:?}");
        }
    }
    Ok(())
}

#[test]
fn a_worker_goes_on_after_an_overflow_or_a_refusal() -> Result<()> {
    passes(&[1, 3], async |w| {
        let x = array![[i64::MAX, 1], [i64::MAX, 0], [-i64::MAX, 0]];
        let table = w.table("wide", (3, 2)).init(&x).shards(2).open().await?;
        assert_error(
            table.aggregate(Sum).await,
            ErrorKind::Overflow,
            &["\"wide\"", "table_kernels.rs", "i64"],
        );
        assert_error(table.aggregate_axis(Axis(1), Sum).await, ErrorKind::Overflow, &["i64"]);
        assert_eq!(table.aggregate_axis(Axis(0), Sum).await?, array![i64::MAX, 1]);
        assert_refused(table.aggregate_axis(Axis(2), Sum).await, &["\"wide\"", "axis 2"]);
        assert_refused(table.add_replicated(array![1, 1, 1], Axis(0)).await, &["of 2", "of 3"]);
        assert_refused(table.add_replicated(array![1, 1], Axis(2)).await, &["axis 2"]);
        assert_eq!(table.get().await?, x);

        let empty = w.table::<f64>("empty", (0, 2)).shards(2).open().await?;
        assert_refused(empty.aggregate(ArgMax).await, &["at least one cell"]);
        assert_refused(empty.aggregate_axis(Axis(0), ArgMax).await, &["at least one cell"]);
        assert_refused(empty.select_per_row(&[0]).await, &["0 rows", "found 1"]);
        assert!(empty.aggregate(Mean).await?.is_nan());
        Ok(())
    })
}
