//! A run goes on from the disk as if it had never stopped.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, thread};

use tempfile::tempdir;
use trainyard::Consistency::{Async, Bsp, Ssp};
use trainyard::ndarray::array;
use trainyard::{Cluster, Crash, ErrorKind, Noise, Result, Worker};

use crate::common::{assert_error, assert_refused, bits};
use crate::everything::everything;
use crate::{files, name, sim};

fn uninterrupted(rounds: usize) -> Result<Vec<Vec<String>>> {
    Ok(Cluster::simulated(3).run(async |w| everything(w, rounds, 1, drop).await)?.into_outputs())
}

#[test]
fn a_run_resumed_after_every_round_on_other_engines_and_shards_ends_in_the_same_bits() -> Result<()>
{
    let dir = tempdir()?;
    for (done, shards) in [2, 1, 3, 9, 4, 1, 5, 2].into_iter().enumerate() {
        let resumed = |version| assert!(version >= done as u64, "it started at {version}");
        let trainer = async |w| everything(w, done + 1, shards, resumed).await;
        let run = match done % 3 {
            1 => Cluster::threads(3).checkpoint_dir(dir.path()).run(trainer)?,
            _ => sim(3, &dir).noise(Noise::exponential()).seed(done as u64).run(trainer)?,
        };
        assert_eq!(run.outputs(), uninterrupted(done + 1)?, "resumed from {done}");
    }
    assert_eq!(files(&dir)?, [name(7), name(8), "lock".into()]);
    Ok(())
}

#[test]
fn a_worker_that_crashes_in_a_resumed_run_comes_back_to_the_same_bits() -> Result<()> {
    let expected = uninterrupted(4)?;
    for crash in [
        Crash::at_call(1, 20),
        Crash::at_version(0, 2, 0, 0),
        Crash::at_version(2, 3, 1, 0),
        Crash::at_return(1),
    ] {
        let dir = tempdir()?;
        sim(3, &dir).run(async |w| everything(w, 2, 2, drop).await)?;
        let run = sim(3, &dir).crash(crash).run(async |w| everything(w, 4, 3, drop).await)?;
        assert_eq!(run.outputs(), expected);
    }
    Ok(())
}

#[test]
fn a_worker_that_had_finished_with_a_table_still_may_not_add() -> Result<()> {
    for consistency in [Async, Bsp, Ssp(2)] {
        let dir = tempdir()?;
        let trainer = async |w: Worker| {
            let table = w.table::<i8>("t", (1, 1)).consistency(consistency).open().await?;
            if w.load_checkpoint::<(), ()>().await?.is_some() {
                assert_refused(table.add(array![[1]]).await, &["finish"]);
            } else {
                table.finish().await?;
            }
            w.checkpoint(&(), &()).await.map(|()| w.version())
        };
        sim(2, &dir).run(trainer)?;
        assert_eq!(sim(2, &dir).run(trainer)?.outputs(), [2, 2]);
    }
    Ok(())
}

#[test]
fn a_process_killed_at_random_moments_resumes_and_ends_in_the_same_bits() -> Result<()> {
    const THIS_TEST: &str =
        "resuming::a_process_killed_at_random_moments_resumes_and_ends_in_the_same_bits";
    const DIR: &str = "TRAINYARD_TEST_CHILD_DIR";
    if let Some(dir) = env::var_os(DIR) {
        let shards = 1 + std::process::id() as usize % 3;
        let trainer = async |w: Worker| {
            let speaks = w.rank() == 0;
            let reached = |version| {
                if speaks {
                    println!("\nreached {version}");
                }
            };
            everything(w, 1000, shards, reached).await
        };
        return Cluster::threads(3).checkpoint_dir(dir).run(trainer).map(drop);
    }
    let dir = tempdir()?;
    let mut newest = 0;
    for life in 0..16 {
        let mut child = Command::new(env::current_exe()?)
            .args(["--exact", THIS_TEST, "--nocapture"])
            .env(DIR, dir.path())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let mut versions = lines
            .map_while(Result::ok)
            .filter_map(|line| line.strip_prefix("reached ")?.parse::<u64>().ok());
        let (loaded, start) = (versions.next(), Instant::now());
        let saved = versions.next();
        // Anywhere in the next round, however fast this machine is.
        thread::sleep(start.elapsed().mul_f64((bits(0, life) % 1200) as f64 / 1000.0));
        child.kill()?;
        child.wait()?;
        assert_eq!((loaded, saved), (Some(newest), Some(newest + 1)), "in life {life}");
        let promised = versions.last().unwrap_or(newest + 1);
        let on_disk = (promised..=promised + 1).rfind(|&v| dir.path().join(name(v)).exists());
        newest = on_disk.expect("a checkpoint that has returned is on disk");
    }
    let rounds = newest as usize + 2;
    let run = sim(3, &dir).run(async |w| everything(w, rounds, 2, drop).await)?;
    assert_eq!(run.outputs(), uninterrupted(rounds)?);
    Ok(())
}

#[test]
fn a_read_or_a_send_that_overlaps_the_load_is_a_mismatch() -> Result<()> {
    for sends in [false, true] {
        let folder = tempdir()?;
        let run = Cluster::simulated(2).checkpoint_dir(folder.path()).run(async |w| {
            let table = w.table::<f32>("t", (1, 1)).open().await?;
            let load = w.load_checkpoint::<(), ()>();
            if sends {
                w.send(0, 0, 1u8).await?
            } else {
                drop(table.get().await?)
            }
            load.await
        });
        assert_error(run, ErrorKind::Mismatch, &["overlaps load_checkpoint"]);
    }
    Ok(())
}

#[test]
fn a_last_checkpoint_that_is_dropped_is_still_written() -> Result<()> {
    let folder = tempdir()?;
    let cluster = Cluster::threads(3).checkpoint_dir(folder.path());
    let trainer = async |w: Worker| {
        let found = w.load_checkpoint::<u8, ()>().await?;
        drop(w.checkpoint(&7u8, &()));
        Ok(found)
    };
    assert_eq!(cluster.run(trainer)?.outputs(), [None; 3]);
    assert_eq!(cluster.run(trainer)?.outputs(), [Some((7, ())); 3]);
    Ok(())
}
