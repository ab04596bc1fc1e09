//! What tensors in a checkpoint cost, each against a bound: `cargo bench --bench tensors [-- CASE]`.
//!
//! Under `mpirun`, with the feature `mpi`, it measures the memory of each process instead.

#[allow(dead_code, reason = "each benchmark uses its own part of this module")]
mod common;

use std::fs::{self, File};
use std::io::Write;
use std::process::ExitCode;

use common::Bounds;
use trainyard::ndarray::{ArcArray1, Array1};
use trainyard::{Cluster, Result, Tensors, Worker};

const MB: f64 = 1e6;

fn main() -> Result<ExitCode> {
    #[cfg(feature = "mpi")]
    if std::env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
        return processes();
    }
    common::run_cases(&[("save", save), ("five-gigabytes", five_gigabytes)])
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Eight workers each hold 120 MB of weights in 30 tensors. Saves alternate with plain writes.
fn save(bounds: &mut Bounds) -> Result<()> {
    const WORKERS: usize = 8;
    const ROUNDS: usize = 9;
    let dir = tempfile::tempdir()?;
    let before = common::resident_memory()?;
    let run = Cluster::threads(WORKERS).checkpoint_dir(dir.path()).run(async |w| {
        let layer = |layer| Array1::from_iter((0..1_000_000).map(|at| (at + layer) as f32));
        let mut model: Vec<ArcArray1<f32>> = (0..30).map(|index| layer(index).into()).collect();
        let (mut saves, mut writes) = (Vec::new(), Vec::new());
        w.load_checkpoint::<(), ()>().await?;
        for round in 0..ROUNDS {
            // A step of training, which has to copy whatever the last checkpoint still shares.
            model.iter_mut().for_each(|layer| layer[round] += 1.0);
            w.barrier().await?;
            if w.rank() == 0 {
                // Like a save, it replaces the file before the last.
                let path = |round| dir.path().join(format!("plain-{round}"));
                writes.push(common::seconds(|| {
                    let mut file = File::create(path(round + 2))?;
                    for layer in &model {
                        file.write_all(bytemuck::cast_slice(layer.as_slice().unwrap()))?;
                    }
                    file.sync_all()?;
                    Ok(if round < 2 { Ok(()) } else { fs::remove_file(path(round)) }?)
                })?);
            }
            w.barrier().await?;
            let (start, mut tensors) = (w.now(), Tensors::new());
            for (index, layer) in model.iter().enumerate() {
                tensors.insert(&format!("layer.{index}"), layer.clone());
            }
            w.checkpoint_tensors(&round, &(), tensors).await?;
            saves.push((w.now() - start).as_secs_f64());
        }
        Ok((saves, writes))
    })?;
    let (saves, writes) = run.into_outputs().remove(0);
    let (save, write) = (median(saves), median(writes));
    let what =
        format!("saving 120 MB on 8 workers: {save:.3} s, over a write and sync: {write:.3} s");
    bounds.at_most(&what, save / write, 2.5, "x");
    let extra = (common::peak_memory()? - before) / MB - WORKERS as f64 * 120.0;
    bounds.at_most("peak memory beyond the workers' own weights", extra, 160.0, "MB");
    Ok(())
}

/// Element `at` of a test vector, whose period divides no power of two.
fn element(at: usize) -> u8 {
    (at % 251) as u8
}

/// Saves a vector of `len` bytes in shares or, if there is a checkpoint, checks the own share of it.
async fn save_or_check(w: &Worker, len: usize) -> Result<()> {
    if let Some(((), (), tensors)) = w.load_checkpoint_tensors().await? {
        let own = tensors.get::<u8>("vector")?;
        assert!(own.as_slice().unwrap().iter().copied().eq(w.share(len).map(element)));
        return Ok(());
    }
    let mut tensors = Tensors::new();
    tensors.insert_share("vector", w.share(len).map(element).collect());
    w.checkpoint_tensors(&(), &(), tensors).await
}

/// More elements than 32 bits count. Two workers save it, and one loads it whole.
fn five_gigabytes(bounds: &mut Bounds) -> Result<()> {
    let (dir, len) = (tempfile::tempdir()?, 5_000_000_000u64 as usize);
    for workers in [2, 1] {
        let cluster = Cluster::threads(workers).allow_resize(true).checkpoint_dir(dir.path());
        cluster.run(async |w| save_or_check(&w, len).await)?;
    }
    let extra = (common::peak_memory()? - len as f64) / MB;
    bounds.at_most("peak memory beyond a tensor of 5 GB, saved and loaded", extra, 16.0, "MB");
    Ok(())
}

/// Each process has a share of 200 MB and a shard of 100 MB, which are saved and then loaded.
#[cfg(feature = "mpi")]
fn processes() -> Result<ExitCode> {
    let (cluster, dir) = (Cluster::mpi()?, tempfile::tempdir()?);
    let (cluster, before) = (cluster.checkpoint_dir(dir.path()), common::resident_memory()?);
    let mut bounds = Bounds::default();
    for what in ["saving", "loading"] {
        let run = cluster.run(async |w| {
            let count = w.world_size();
            let table = w.table::<f32>("t", (count * 25_000, 1000)).shards(count).open().await?;
            if what == "saving" {
                // This makes every shard resident.
                table.add_replicated(Array1::ones(1000), trainyard::ndarray::Axis(0)).await?;
            }
            save_or_check(&w, count * 200_000_000).await
        })?;
        let what = format!(
            "rank {}: peak memory beyond its own, after {what} in {:.1?}",
            cluster.rank(),
            run.elapsed()
        );
        bounds.at_most(&what, (common::peak_memory()? - before) / MB - 300.0, 32.0, "MB");
    }
    Ok(bounds.exit_code())
}
