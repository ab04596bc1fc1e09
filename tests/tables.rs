//! Opening, reading and adding to tables at any shard count, against a plain matrix.

mod common;

use common::{assert_error, assert_refused, local_engines, passes, real};
use proptest::{collection::vec, prelude::*};
use trainyard::half::f16;
use trainyard::ndarray::{Array2, Axis, array, s};
use trainyard::{Consistency, ErrorKind, Result};

fn reals(stream: usize, shape: (usize, usize)) -> Array2<f64> {
    Array2::from_shape_fn(shape, |(row, column)| real(stream, row * shape.1 + column))
}

#[test]
fn a_table_starts_from_zeros_or_from_rank_zeros_value() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let zeros = w.table::<i8>("zeros", (3, 2)).open().await?;
        assert_eq!(zeros.get().await?, Array2::<i8>::zeros((3, 2)));
        let table = w.table("set", (5, 2)).init(reals(w.rank(), (5, 2))).shards(3).open().await?;
        assert_eq!(table.get().await?, reals(0, (5, 2)));
        Ok(())
    })
}

#[test]
fn opening_a_name_again_gives_the_same_table_without_a_meeting() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let table = w.table::<i32>("t", (1, 1)).open().await?;
        if w.rank() == w.world_size() - 1 {
            table.add_async(array![[5]]).await?;
            let again = w.table::<i32>("t", (1, 1)).open().await?;
            assert_eq!(again.get().await?, array![[5]]);
        }
        Ok(())
    })
}

#[test]
fn any_shape_works_with_any_shard_count() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        for shape in [(0, 0), (0, 3), (3, 0), (1, 1), (2, 5), (7, 3)] {
            for shards in [1, 2, 3, 9] {
                let name = format!("{shape:?} in {shards}");
                let table = w.table::<usize>(&name, shape).shards(shards).open().await?;
                let delta = Array2::from_shape_fn(shape, |(row, column)| 10 * row + column + 1);
                table.add_async(&delta).await?;
                w.barrier().await?;
                let (expected, mut copy) = (delta * w.world_size(), Array2::ones(shape));
                table.get_into(&mut copy).await?;
                assert_eq!((table.shape(), &copy), (shape, &expected), "{name}");
                assert_eq!(table.get().await?, expected, "{name}");
                assert_eq!(table.peek().await?, expected, "{name}");
                assert_eq!(table.get_rows(&[]).await?.dim(), (0, shape.1), "{name}");
            }
        }
        Ok(())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, failure_persistence: None, ..Default::default() })]

    #[test]
    fn repeated_rows_in_any_order_act_as_on_a_plain_matrix(
        shards in 1..9usize,
        consistency in prop::sample::select(&[Consistency::Async, Consistency::Ssp(1), Consistency::Bsp][..]),
        steps in vec((vec(0..6usize, 0..10), vec(0..6usize, 0..10), any::<bool>()), 1..8),
    ) {
        let outcome = local_engines(&[1]).iter().try_for_each(|cluster| cluster.run(async |w| {
            let mut plain = reals(99, (6, 3));
            let builder = w.table("t", (6, 3)).init(&plain).consistency(consistency);
            let table = builder.shards(shards).open().await?;
            for (step, (added, read, awaited)) in steps.iter().enumerate() {
                let (delta, mut sum) = (reals(step, (added.len(), 3)), Array2::<f64>::zeros((6, 3)));
                for (&row, values) in added.iter().zip(delta.rows()) {
                    sum.row_mut(row).scaled_add(1.0, &values);
                }
                plain += &sum;
                match awaited {
                    true => table.add_rows(added, delta).await?,
                    false => table.add_rows_async(added, delta).await?,
                }
                assert_eq!(table.get_rows(read).await?, plain.select(Axis(0), read));
            }
            assert_eq!(table.get().await?, plain);
            Ok(())
        }).map(drop));
        outcome?;
    }
}

#[test]
fn matrices_of_any_layout_go_in_and_out_by_logical_index() -> Result<()> {
    let transposed = array![[1, 3, 5], [2, 4, 6]];
    let padded = array![[5, 0, 6], [3, 0, 4], [1, 0, 2]];
    passes(&[1], async |w| {
        for shards in [1, 2] {
            let builder = w.table::<i32>(&shards.to_string(), (3, 2)).shards(shards);
            let table = builder.init(transposed.clone().reversed_axes()).open().await?;
            table.add(transposed.t()).await?;
            table.add(transposed.to_shared().reversed_axes()).await?;
            table.add(padded.clone().slice_move(s![..;-1, ..;2])).await?;
            table.add_rows(&[2, 1, 0], padded.slice(s![.., ..;2])).await?;
            let mut column_major = Array2::zeros((2, 3)).reversed_axes();
            table.get_into(&mut column_major).await?;
            assert_eq!(column_major, array![[5, 10], [15, 20], [25, 30]]);
        }
        Ok(())
    })
}

#[test]
fn large_adds_are_exact_on_both_sides_of_the_thread_pools_thresholds() -> Result<()> {
    // A piece for the pool, and 2 MiB counted with and without the table's own values.
    for rows in [65_536, 131_072, 262_144].map(|n| [n - 1, n + 1]).concat() {
        let (start, delta) = (reals(0, (rows, 1)), reals(1, (rows, 1)));
        let expected = &start + &delta;
        passes(&[1], async |w| {
            let table = w.table("t", (rows, 1)).init(&start).open().await?;
            table.add_async(&delta).await?;
            assert!(table.get().await? == expected, "{rows} rows");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn integers_wrap_and_half_precision_rounds_once_per_update() -> Result<()> {
    passes(&[1], async |w| {
        let bytes = w.table::<i8>("bytes", (1, 1)).init(array![[100]]).open().await?;
        bytes.add_rows(&[0, 0], array![[100], [100]]).await?;
        assert_eq!(bytes.get().await?, array![[44]]);

        // From 2048 up, f16 holds even numbers only: a 1 added alone is lost.
        let [one, large] = [1.0, 2048.0].map(f16::from_f32);
        let halves = w.table("halves", (2, 1)).init(array![[large], [one]]).open().await?;
        halves.add_rows(&[0, 1, 0, 1], array![[one], [large], [one], [one]]).await?;
        assert_eq!(halves.get().await?.mapv(f16::to_f32), array![[2050.0], [2050.0]]);
        Ok(())
    })
}

#[test]
fn a_snapshot_and_its_table_do_not_change_each_other() -> Result<()> {
    passes(&[1], async |w| {
        let table = w.table::<i32>("t", (1, 2)).open().await?;
        let (before, mut scribbled) = (table.get().await?, table.get().await?);
        assert_eq!(before.as_ptr(), scribbled.as_ptr(), "one shard shares its memory");
        scribbled.fill(9);
        table.add(array![[1, 2]]).await?;
        assert_eq!(before, array![[0, 0]]);
        assert_eq!(table.get().await?, array![[1, 2]]);
        Ok(())
    })
}

#[test]
fn a_worker_reads_its_own_adds_in_the_order_of_its_calls() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let table = w.table::<usize>("t", (8, 1)).shards(3).open().await?;
        let mut calls = Vec::new();
        for _ in 0..100 {
            calls.push((table.add_rows(&[w.rank()], array![[1]]), table.get()));
        }
        for (earlier, (add, read)) in calls.into_iter().enumerate().rev() {
            assert_eq!(read.await?[[w.rank(), 0]], earlier + 1);
            add.await?;
        }
        Ok(())
    })
}

#[test]
fn no_add_is_lost_when_workers_return_at_once() -> Result<()> {
    for cluster in local_engines(&[3]) {
        for consistency in [Consistency::Async, Consistency::Ssp(2), Consistency::Bsp] {
            let run = cluster.run(async |w| {
                let table = w.table::<u32>("t", (2, 1)).consistency(consistency).shards(2);
                let table = table.open().await?;
                for _ in 0..600 * w.rank() {
                    table.add_async(array![[1], [2]]).await?;
                }
                Ok(())
            })?;
            assert_eq!(run.table::<u32>("t")?, array![[1800], [3600]], "{consistency:?}");
            assert_refused(run.table::<u32>("missing"), &["missing"]);
            assert_refused(run.table::<f32>("t"), &["u32", "f32"]);
        }
    }
    Ok(())
}

#[test]
fn a_refused_call_changes_neither_values_nor_clock() -> Result<()> {
    passes(&[1, 3], async |w| {
        let table = w.table::<usize>("t", (3, 2)).consistency(Consistency::Bsp).shards(2);
        let (table, ones) = (table.open().await?, Array2::<usize>::ones);
        if w.rank() == 0 {
            let range = ["\"t\"", "row 3 is out of range", file!()];
            assert_refused(table.get_rows(&[0, 3]).await, &range);
            assert_refused(table.add_rows(&[0, 3], ones((2, 2))).await, &range);
            assert_refused(table.add_rows_async(&[3], ones((1, 2))).await, &range);
            assert_refused(table.get_rows(&[usize::MAX]).await, &["out of range"]);
            for shape in [(2, 3), (1, 2), (3, 1), (0, 0)] {
                assert_refused(table.add(ones(shape)).await, &["add", "\"t\""]);
                assert_refused(table.add_async(ones(shape)).await, &["add_async"]);
                assert_refused(table.add_rows(&[0, 1], ones(shape)).await, &["add_rows"]);
                let mut out = ones(shape);
                assert_refused(table.get_into(&mut out).await, &["get_into"]);
                assert_eq!(out, ones(shape));
            }
        }
        table.add(ones((3, 2))).await?;
        assert_eq!(table.get().await?, ones((3, 2)) * w.world_size());
        Ok(())
    })
}

#[test]
fn workers_go_on_after_a_table_is_refused_for_its_settings_or_size() -> Result<()> {
    passes(&[1, 3], async |w| {
        let table = |shape| w.table::<f64>("t", shape);
        assert_refused(table((2, 2)).shards(0).open().await, &["shard"]);
        assert_refused(table((2, 2)).init(array![[1.0]]).open().await, &["\"t\""]);
        assert_error(table((2, 2)).shards(1_000_001).open().await, ErrorKind::Limit, &["shards"]);
        // The first size overflows; the second is more than any address space holds.
        for shape in [(usize::MAX, 2), (1 << 29, 1 << 29)] {
            assert_error(table(shape).open().await, ErrorKind::Limit, &["\"t\"", file!()]);
        }
        assert_eq!(table((1, 1)).open().await?.get().await?, array![[0.0]]);
        Ok(())
    })
}
