//! Jobs that go on with another number of workers, and the batches that they draw.

mod common;

use common::{assert_error, assert_refused, engines, passes, real};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use trainyard::ErrorKind::{Checkpoint, Limit};
use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Consistency, Dynamic, Recovery, Result, Sampler, Updater, Value, Worker};

/// Least squares with Adam in a table, up to step `end`. Returns the weights.
async fn regression(w: Worker, end: u64) -> Result<Array2<f64>> {
    let table = w.table::<f64>("weights", (3, 1)).shards(2).consistency(Consistency::Bsp);
    let table = table.updater(Updater::adam(0.05)).open().await?;
    let sampler = Sampler::new(100, 24, 1)?;
    w.load_checkpoint::<(), ()>().await?;
    for step in w.version()..end {
        let (weights, mut gradient) = (table.get().await?, Array2::zeros((3, 1)));
        for row in sampler.rows(&w, step) {
            let x = Array2::from_shape_fn((3, 1), |(column, _)| real(column, row));
            gradient.scaled_add((&x * &weights).sum() - x.sum(), &x);
        }
        table.add(gradient).await?;
        w.checkpoint(&(), &()).await?;
    }
    Ok(table.get().await?.to_owned())
}

/// Rank 0 of `cluster` makes a checkpoint with another engine, and all get its directory.
fn prepared(
    cluster: &Cluster<Dynamic>,
    dir: &Path,
    write: impl Fn(&Path) -> Result<()> + Sync,
) -> Result<PathBuf> {
    let run = cluster.run(async |w| {
        let mut path = dir.to_owned();
        if w.rank() == 0 {
            write(dir)?;
        }
        w.broadcast_value(&mut path, 0).await.map(|()| path)
    })?;
    Ok(run.into_outputs().remove(0))
}

fn assert_close(found: &Array2<f64>, expected: &Array2<f64>) {
    assert!((found - expected).iter().all(|error| error.abs() < 1e-9), "{found} is not {expected}");
}

#[test]
fn a_job_on_8_then_6_then_11_workers_reaches_the_uninterrupted_result() -> Result<()> {
    let expected =
        Cluster::simulated(8).run(async |w| regression(w, 12).await)?.into_outputs().remove(0);
    let dir = tempfile::tempdir()?;
    Cluster::simulated(8).checkpoint_dir(dir.path()).run(async |w| regression(w, 4).await)?;
    let six = Cluster::threads(6).checkpoint_dir(dir.path());
    assert_error(
        six.run(async |w| regression(w, 8).await),
        Checkpoint,
        &["8 workers", "allow_resize"],
    );
    six.allow_resize(true).run(async |w| regression(w, 8).await)?;
    let eleven = Cluster::simulated(11).checkpoint_dir(dir.path()).allow_resize(true);
    assert_close(&eleven.run(async |w| regression(w, 12).await)?.outputs()[10], &expected);

    for cluster in engines(&[3]) {
        let dir = tempfile::tempdir()?;
        let eight = |dir: &Path| {
            Cluster::simulated(8)
                .checkpoint_dir(dir)
                .run(async |w| regression(w, 4).await)
                .map(drop)
        };
        let path = prepared(&cluster, dir.path(), eight)?;
        let run = cluster
            .checkpoint_dir(path)
            .allow_resize(true)
            .run(async |w| regression(w, 12).await)?;
        assert_close(&run.outputs()[0], &expected);
    }
    Ok(())
}

#[test]
fn local_states_that_differ_are_loaded_all_together() -> Result<()> {
    for cluster in engines(&[2]) {
        let dir = tempfile::tempdir()?;
        let path = prepared(&cluster, dir.path(), |dir| {
            let save = async |w: Worker| {
                w.load_checkpoint::<(), ()>().await.and(w.checkpoint(&9, &w.rank()).await)
            };
            Cluster::simulated(3).checkpoint_dir(dir).run(save).map(drop)
        })?;
        let cluster = cluster.checkpoint_dir(path).allow_resize(true);
        let own = cluster.run(async |w| w.load_checkpoint::<u8, usize>().await);
        assert_error(own, Checkpoint, &["load_checkpoint_all"]);
        cluster.run(async |w| {
            assert_eq!(
                (w.load_checkpoint_all().await?, w.version()),
                (Some((9, vec![0, 1, 2])), 1)
            );
            w.checkpoint(&10, &(5 + w.rank())).await?;
            assert_eq!(w.load_checkpoint().await?, Some((10, 5 + w.rank())));
            if w.rank() == 1 {
                assert_eq!(w.load_checkpoint_all().await?, Some((10, vec![5, 6])));
            }
            Ok(())
        })?;
    }
    Cluster::simulated(2).recovery(Recovery::Replay).crash_everywhere(async |w| {
        let mut all = w.load_checkpoint_all::<(), u64>().await?.map_or(vec![1, 2], |((), all)| all);
        for _ in w.version()..3 {
            w.checkpoint(&(), &(all[0] + 2 * all[w.rank()])).await?;
            all = w.load_checkpoint_all::<(), u64>().await?.unwrap().1;
        }
        Ok(all)
    })?;
    Ok(())
}

#[test]
fn what_cannot_be_divided_anew_is_named_with_its_cure() -> Result<()> {
    for (what, cure) in [
        ("unreceived messages", "Receive them"),
        ("unfinished Bsp round", "as many adds"),
        ("split world", "load_checkpoint_all"),
    ] {
        let dir = tempfile::tempdir()?;
        let trainer = async |w: Worker| {
            let world = if what == "split world" { w.split(0).await? } else { w.clone() };
            let table = world.table("t", (1, 1)).consistency(Consistency::Bsp).open().await?;
            w.load_checkpoint::<(), ()>().await?;
            match what {
                "unreceived messages" => w.send(0, 0, Value("hello".to_owned())).await?,
                _ if w.rank() == 0 => table.add_async(array![[1u8]]).await?,
                _ => {}
            }
            w.checkpoint(&(), &()).await
        };
        Cluster::simulated(2).checkpoint_dir(dir.path()).run(trainer)?;
        let resized = Cluster::simulated(3).checkpoint_dir(dir.path()).allow_resize(true);
        assert_error(resized.run(trainer), Checkpoint, &[what, cure]);
    }
    Ok(())
}

#[test]
fn without_crashes_regroup_gives_all_that_have_not_finished_and_shares_the_tables() -> Result<()> {
    passes(&[3], async |w| {
        let first = w.table::<u32>("first", (1, 1)).open().await?;
        let world = w.split(w.rank()).await?.regroup().await?;
        assert_eq!((world.rank(), world.id(), world.world_size()), (w.rank(), w.rank(), 3));
        world.table::<u32>("first", (1, 1)).open().await?.add(array![[1]]).await?;
        world.checkpoint(&(), &()).await?;
        assert_eq!((first.get().await?.sum(), w.version()), (3, 1));
        if w.rank() > 0 {
            let rest = w.regroup().await?;
            let second = rest.table("second", (1, 1)).consistency(Consistency::Bsp).open().await?;
            second.add(array![[rest.id()]]).await?;
            assert_eq!((rest.world_size(), second.get().await?.sum()), (2, 3));
        }
        Ok(())
    })
}

fn batches(
    sampler: &Sampler,
    workers: usize,
    steps: std::ops::Range<u64>,
) -> Result<Vec<Vec<usize>>> {
    let own =
        async |w: Worker| Ok(Vec::from_iter(steps.clone().map(|step| sampler.rows(&w, step))));
    let parts = Cluster::simulated(workers).run(own)?.into_outputs();
    Ok((0..parts[0].len())
        .map(|step| parts.iter().flat_map(|own| own[step].clone()).collect())
        .collect())
}

#[test]
fn each_epoch_takes_every_row_once_whatever_the_number_of_workers() -> Result<()> {
    for (rows, batch) in [(1, 1), (7, 100), (64, 8), (65, 8), (1000, 33)] {
        let sampler = Sampler::new(rows, batch, 5)?;
        let steps = sampler.steps_per_epoch();
        let all = batches(&sampler, 1, 0..2 * steps)?;
        assert_eq!(all, batches(&sampler, 5, 0..2 * steps)?);
        let mut epochs = Vec::from_iter(all.chunks(steps as usize).map(<[_]>::concat));
        assert!(rows == 1 || epochs[0] != epochs[1]);
        assert!(
            all[..steps as usize].iter().map(Vec::len).eq(epochs[0].chunks(batch).map(<[_]>::len))
        );
        epochs.iter_mut().for_each(|epoch| epoch.sort_unstable());
        assert_eq!(epochs, [(); 2].map(|()| Vec::from_iter(0..rows)));
    }
    Ok(())
}

#[test]
fn every_order_of_a_few_rows_is_as_likely() -> Result<()> {
    let mut counts = BTreeMap::new();
    batches(&Sampler::new(4, 4, 0)?, 1, 0..12_000)?
        .into_iter()
        .for_each(|order| *counts.entry(order).or_insert(0.0) += 1.0);
    let chi_squared: f64 = counts.values().map(|count: &f64| (count - 500.0).powi(2) / 500.0).sum();
    // One in a thousand fair samples exceeds this, with 23 degrees of freedom.
    assert!(counts.len() == 24 && chi_squared < 49.7, "{chi_squared}");
    Ok(())
}

/// These are promised for every later release.
#[test]
fn the_batches_never_change_and_take_no_memory() -> Result<()> {
    assert_eq!(batches(&Sampler::new(10, 4, 42)?, 2, 2..4)?, [vec![0, 2], vec![9, 0, 5, 6]]);
    let huge = batches(&Sampler::new(usize::MAX, 2, 7)?, 1, u64::MAX - 1..u64::MAX)?;
    assert_eq!(huge, [[12934740630796138573, 12087319055192000916]]);
    assert_refused(Sampler::new(0, 4, 0), &["0 rows"]);
    assert_refused(Sampler::new(4, 0, 0), &["batches of 0"]);
    assert_error(Sampler::new(usize::MAX, usize::MAX, 0), Limit, &["limit"]);
    Ok(())
}
