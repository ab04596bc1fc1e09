//! Key tables against a `BTreeMap` and against matrix tables, and uniform starting values.

mod common;

use common::{assert_error, assert_refused, bits, engines, fails, passes, real};
use std::collections::BTreeMap;
use trainyard::ErrorKind::{Checkpoint, Diverged, Mismatch, NotFinite};
use trainyard::half::f16;
use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Consistency, Recovery, Result, Updater, Worker};

const CONSISTENCIES: [Consistency; 3] = [Consistency::Async, Consistency::Bsp, Consistency::Ssp(1)];

/// Up to 11 keys, often none, with repeats and with both extremes.
fn keys(stream: usize) -> Vec<u64> {
    let key = |index| match bits(stream, index) % 60 {
        0..4 => 0,
        4..8 => u64::MAX,
        other => bits(0, other as usize),
    };
    (1..=(bits(stream, 0) % 14).saturating_sub(2) as usize).map(key).collect()
}

fn delta(stream: usize, rows: usize) -> Array2<i64> {
    Array2::from_shape_fn((rows, 2), |(row, column)| bits(stream, 2 * row + column) as i32 as i64)
}

#[test]
fn a_key_table_holds_what_a_map_does() -> Result<()> {
    passes(&[1, 3], async |w| {
        for (consistency, shards) in CONSISTENCIES.into_iter().flat_map(|one| [(one, 1), (one, 7)])
        {
            let table = w.key_table::<i64>(&format!("{consistency:?} {shards}"), 2);
            let (table, mut map) =
                (table.consistency(consistency).shards(shards).open().await?, BTreeMap::new());
            for step in 0..12 {
                for (rank, stream) in (0..w.world_size()).map(|rank| (rank, 100 * step + rank)) {
                    let (keys, delta) = (keys(stream), delta(stream, keys(stream).len()));
                    for (key, row) in keys.iter().zip(delta.rows()) {
                        *map.entry(*key).or_insert(array![0, 0]) += &row;
                    }
                    match step % 2 {
                        _ if rank != w.rank() => {}
                        0 => table.add(&keys, delta).await?,
                        _ => table.add_async(&keys, delta).await.and(table.flush().await)?,
                    }
                }
                w.barrier().await?;
                let asked = [keys(7 + step + w.rank()), vec![12345]].concat();
                let expected =
                    asked.iter().map(|key| map.get(key).cloned().unwrap_or(array![0, 0]));
                assert!(table.get(&asked).await?.rows().into_iter().eq(expected));
                let (stored, rows) = table.entries().await?;
                assert!(stored.iter().eq(map.keys()) && rows.rows().into_iter().eq(map.values()));
                assert_eq!(table.get(&[]).await?.dim(), (0, 2));
                w.barrier().await?;
            }
            assert!(map.contains_key(&0) && map.contains_key(&u64::MAX));
        }
        Ok(())
    })
}

#[test]
fn its_bits_are_those_of_a_matrix_under_every_updater_and_number_of_shards() -> Result<()> {
    let updaters = [
        Updater::add(),
        Updater::sgd(0.1),
        Updater::momentum(0.1, 0.9),
        Updater::adagrad(0.1),
        Updater::adam(0.1),
        Updater::adamw(0.1, 0.2),
        Updater::ftrl(0.1, 1.0, 0.5, 0.1),
    ];
    passes(&[3], async |w| {
        for (index, updater) in updaters.iter().enumerate() {
            let matrix =
                w.table::<f16>(&format!("matrix {index}"), (40, 3)).init_uniform(0.5, 3).shards(2);
            let matrix =
                matrix.consistency(Consistency::Bsp).updater(updater.clone()).open().await?;
            let keyed = w
                .key_table::<f16>(&format!("keys {index}"), 3)
                .init_uniform(0.5, 3)
                .shards(1 + index);
            let keyed = keyed.consistency(Consistency::Bsp).updater(updater.clone()).open().await?;
            for stream in (0..6).map(|step| 10 * step + w.rank()) {
                let keys = Vec::from_iter(keys(stream).iter().map(|key| key % 40));
                let cell = |(row, column)| f16::from_f64(real(stream, 3 * row + column));
                let delta = Array2::from_shape_fn((keys.len(), 3), cell);
                keyed.add(&keys, &delta).await?;
                matrix
                    .add_rows(&Vec::from_iter(keys.iter().map(|&key| key as usize)), delta)
                    .await?;
            }
            let all = keyed.get(&Vec::from_iter(0..40)).await?;
            assert_eq!(all.mapv(f16::to_bits), matrix.get().await?.mapv(f16::to_bits), "{updater}");
        }
        Ok(())
    })
}

#[test]
fn starting_rows_are_uniform_within_the_bound_and_reading_stores_nothing() -> Result<()> {
    passes(&[1], async |w| {
        let keys = Vec::from_iter(0..2000);
        let open = async |seed| {
            w.key_table::<f64>(&format!("{seed}"), 5).init_uniform(2.0, seed).open().await
        };
        let (rows, others) = (open(0).await?.get(&keys).await?, open(1).await?.get(&keys).await?);
        let mut tenths = [0.0; 10];
        rows.iter().for_each(|value| tenths[((value + 2.0) * 2.5) as usize] += 1.0);
        // One in a thousand fair samples exceeds each of these.
        assert!(
            tenths.iter().map(|count: &f64| (count - 1000.0).powi(2) / 1000.0).sum::<f64>() < 27.9
        );
        assert!((&rows * &others).mean().unwrap().abs() < 0.044);
        assert!(rows.column(0).dot(&rows.column(1)).abs() / 2000.0 < 0.1);
        assert_eq!(open(0).await?.entries().await?, (vec![], Array2::zeros((0, 5))));

        // The nearest `f16` to this bound lies above it.
        let halves = w.table::<f16>("halves", (20_000, 1)).init_uniform(0.3, 0).open().await?;
        assert!(halves.get().await?.iter().all(|value| value.to_f64().abs() <= 0.3));
        Ok(())
    })
}

/// It carries Adam's state and an unfinished round over each checkpoint.
async fn trainer(w: Worker, shards: usize, end: u64) -> Result<(Vec<u64>, Array2<f32>)> {
    let table = w
        .key_table::<f32>("t", 2)
        .init_uniform(1.0, 7)
        .shards(shards)
        .consistency(Consistency::Bsp);
    let table = table.updater(Updater::adamw(0.1, 0.01)).open().await?;
    w.key_table::<f32>("unused", 2)
        .updater(Updater::ftrl(1.0, 1.0, 1.0, 1.0))
        .shards(shards)
        .open()
        .await?;
    w.load_checkpoint::<(), ()>().await?;
    for round in w.version()..end {
        let keys = [keys(round as usize * 5 + w.rank()), vec![round]].concat();
        if round > 0 || w.rank() == 0 {
            table.add_async(&keys, delta(1, keys.len()).mapv(|x| x as f32 * 1e-9)).await?;
        }
        w.checkpoint(&(), &()).await?;
    }
    table.finish().await?;
    table.entries().await
}

#[test]
fn it_survives_crashes_and_resumes_from_disk_with_other_shards() -> Result<()> {
    let expected =
        Cluster::simulated(2).run(async |w| trainer(w, 1, 4).await)?.into_outputs().remove(0);
    for recovery in [Recovery::Replay, Recovery::Restart] {
        Cluster::simulated(2)
            .recovery(recovery)
            .crash_everywhere(async |w| trainer(w, 3, 4).await)?;
    }
    for cluster in engines(&[2]) {
        let dir = tempfile::tempdir()?;
        let cluster = cluster.checkpoint_dir(dir.path());
        cluster.run(async |w| trainer(w, 5, 2).await)?;
        cluster.run(async |w| trainer(w, 40, 3).await)?;
        assert_eq!(cluster.run(async |w| trainer(w, 2, 4).await)?.outputs()[0], expected);
        let as_matrix = async |w: Worker| {
            w.table::<f32>("t", (0, 2)).open().await.and(w.load_checkpoint::<(), ()>().await)
        };
        assert_error(cluster.run(as_matrix), Checkpoint, &["f32[keys, 2]"]);
    }
    Ok(())
}

#[test]
fn a_stored_key_table_opens_whole() -> Result<()> {
    let (dir, name) = (tempfile::tempdir()?, "checkpoint-00000002.safetensors");
    std::fs::copy(
        format!("{}/tests/fixtures/checkpoint-v2/keys/{name}", env!("CARGO_MANIFEST_DIR")),
        dir.path().join(name),
    )?;
    let resumed =
        Cluster::simulated(2).checkpoint_dir(dir.path()).run(async |w| trainer(w, 2, 4).await)?;
    let whole = Cluster::simulated(2).run(async |w| trainer(w, 2, 4).await)?;
    assert_eq!(resumed.outputs(), whole.outputs());
    assert!(resumed.workers()[0].bytes_sent < whole.workers()[0].bytes_sent);
    Ok(())
}

#[test]
fn it_resumes_on_another_number_of_workers() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let count = async |w: Worker| {
        let table = w
            .key_table::<u8>("t", 1)
            .shards(w.world_size())
            .consistency(Consistency::Bsp)
            .open()
            .await?;
        w.load_checkpoint::<(), ()>().await?;
        table.add(&[w.rank() as u64], array![[1]]).await?;
        w.checkpoint(&(), &()).await.and(table.entries().await)
    };
    Cluster::simulated(2).checkpoint_dir(dir.path()).run(count)?;
    let resized = Cluster::threads(3).checkpoint_dir(dir.path()).allow_resize(true).run(count)?;
    assert_eq!(resized.outputs()[2], (vec![0, 1, 2], array![[2], [2], [1]]));
    Ok(())
}

#[test]
fn mistakes_are_refused_or_diagnosed_by_key() -> Result<()> {
    passes(&[1], async |w| {
        assert_refused(
            w.key_table::<u8>("t", 1).init_uniform(1.0, 0).open().await,
            &["needs floats"],
        );
        assert_refused(w.table::<f32>("t", (1, 1)).init_uniform(-1.0, 0).open().await, &["bound"]);
        assert_refused(
            w.key_table::<f16>("t", 1).init_uniform(1e6, 0).open().await,
            &["too large for f16"],
        );
        let table = w.key_table::<u8>("t", 2).open().await?;
        assert_refused(table.add(&[1, 2], array![[1, 1]]).await, &["[2, 2], a row for each key"]);
        table.finish().await?;
        assert_refused(table.add(&[1], array![[1, 1]]).await, &["finish"]);
        Ok(())
    })?;
    fails(&[1], Mismatch, &["already open as (u8[keys, 1]"], async |w| {
        w.key_table::<u8>("t", 1)
            .open()
            .await
            .and(w.table::<u8>("t", (0, 1)).open().await)
            .map(drop)
    });
    let doubled = async |w: Worker| {
        let table = w.key_table::<f32>("t", 1).open().await?;
        table.add(&[5, 77, 77], array![[1.0], [f32::MAX], [f32::MAX]]).await
    };
    assert_error(
        Cluster::simulated(1).check_finite(true).run(doubled),
        NotFinite,
        &["element [77, 0] inf"],
    );
    assert_refused(
        Cluster::simulated(1).check_finite(false).run(doubled)?.table::<f32>("t"),
        &["has keys"],
    );
    let forgetful = async |w: Worker| {
        let table = w.key_table::<u8>("t", 1).open().await?;
        w.load_checkpoint::<(), ()>().await?;
        for (cursor, _) in (w.version()..3).enumerate() {
            table.add(&[cursor as u64], array![[0]]).await.and(w.checkpoint(&(), &()).await)?;
        }
        Ok(())
    };
    assert_error(
        Cluster::simulated(1).crash_everywhere(forgetful),
        Diverged,
        &["the keys of table"],
    );
    Ok(())
}
