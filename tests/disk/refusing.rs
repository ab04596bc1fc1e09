//! Files that do not fit the run or are not whole, and directories that cannot be used.

use std::path::PathBuf;
use std::{fs, thread};

use futures::future::try_join_all;
use tempfile::{TempDir, tempdir};
use trainyard::Consistency::{self, Async, Bsp};
use trainyard::ndarray::Array2;
use trainyard::{Cluster, ErrorKind, Number, Result, Run, Updater, Worker};

use crate::common::{assert_error, below, ms};
use crate::log::Log;
use crate::{allocator, assert_unusable, files, mend_checksum, name, sim};

/// Counts to `rounds` in a table. Returns the version that it resumed from, and the count.
async fn count(w: Worker, rounds: u64) -> Result<(u64, f32)> {
    let table = w.table::<f32>("count", (2, 3)).open().await?;
    let (start, ()) = w.load_checkpoint().await?.unwrap_or((0, ()));
    for round in start..rounds {
        table.add(Array2::from_elem((2, 3), 0.5)).await?;
        w.checkpoint(&(round + 1), &()).await?;
    }
    Ok((start, table.get().await?[[1, 2]]))
}

fn count_to(rounds: u64, dir: &TempDir) -> Result<(u64, f32)> {
    Ok(sim(2, dir).run(async |w| count(w, rounds).await)?.outputs()[0])
}

/// A directory with checkpoints 2 and 3 of `count`, and their paths.
fn counted() -> Result<(TempDir, PathBuf, PathBuf)> {
    let dir = tempdir()?;
    assert_eq!(count_to(3, &dir)?, (0, 3.0));
    let [previous, newest] = [2, 3].map(|version| dir.path().join(name(version)));
    Ok((dir, previous, newest))
}

#[test]
fn another_worker_count_or_split_is_refused() -> Result<()> {
    let (dir, _, newest) = counted()?;
    let three = sim(3, &dir).run(async |w| count(w, 4).await);
    assert_unusable(three, &newest, "by 2 workers, and this run has 3");
    let split = |color: fn(usize) -> usize, dir| {
        sim(2, dir).run(async |w| w.split(color(w.rank())).await.map(|_| count(w, 4))?.await)
    };
    assert_unusable(split(|_| 0, &dir), &newest, "split");
    assert_eq!(count_to(3, &dir)?, (3, 3.0));

    let dir = tempdir()?;
    split(|_| 0, &dir)?;
    assert_unusable(split(|rank| rank, &dir), dir.path().join(name(4)), "split");
    assert_unusable(count_to(4, &dir), dir.path().join(name(4)), "split");
    Ok(())
}

#[test]
fn a_table_of_another_shape_type_consistency_or_updater_is_refused_whenever_it_opens() -> Result<()>
{
    fn reopen<E: Number>(
        (dir, is_late): (&TempDir, bool),
        shape: (usize, usize),
        consistency: Consistency,
        updater: Updater,
    ) -> Result<Run<()>> {
        sim(2, dir).run(async |w| {
            if is_late {
                w.load_checkpoint::<u64, ()>().await?;
            }
            let table = w.table::<E>("count", shape).consistency(consistency);
            table.updater(updater.clone()).open().await?;
            w.load_checkpoint::<u64, ()>().await.map(drop)
        })
    }
    let (dir, _, newest) = counted()?;
    for how in [(&dir, false), (&dir, true)] {
        reopen::<f32>(how, (2, 3), Async, Updater::add())?;
        for (result, why) in [
            (reopen::<f32>(how, (3, 2), Async, Updater::add()), "[3, 2]"),
            (reopen::<i32>(how, (2, 3), Async, Updater::add()), "i32"),
            (reopen::<f32>(how, (2, 3), Bsp, Updater::add()), "Bsp"),
            (reopen::<f32>(how, (2, 3), Async, Updater::sgd(1.0)), "sgd"),
        ] {
            assert_error(result, ErrorKind::Checkpoint, &[&name(3), "\"count\"", why]);
        }
    }
    assert!(newest.exists());
    Ok(())
}

#[test]
fn state_of_another_type_is_refused() -> Result<()> {
    let (dir, ..) = counted()?;
    let global = sim(2, &dir).run(async |w| w.load_checkpoint::<Vec<f32>, ()>().await);
    assert_error(global, ErrorKind::Checkpoint, &["global", "checkpoint 3", "Vec<f32>"]);
    let local = sim(2, &dir).run(async |w| w.load_checkpoint::<u64, String>().await);
    assert_error(local, ErrorKind::Checkpoint, &["local", "checkpoint 3", "String"]);
    Ok(())
}

#[test]
fn a_damaged_newest_file_falls_back_with_a_warning_and_is_then_replaced() -> Result<()> {
    let log = Log::start();
    let (dir, previous, newest) = counted()?;
    let whole = fs::read(&newest)?;
    fs::write(&newest, &whole[..whole.len() - 1])?;
    assert_eq!(count_to(3, &dir)?, (2, 3.0));
    assert_eq!(fs::read(&newest)?, whole);
    let warnings = log.warnings_about(&newest);
    assert!(warnings.contains("checksum") && warnings.contains(previous.to_str().unwrap()));
    Ok(())
}

#[test]
fn a_table_that_may_have_been_renamed_is_an_error_with_both_names() -> Result<()> {
    let resume = |before_load: &[&str], after_load: &[&str], checkpoints: u64| -> Result<_> {
        let (dir, _, newest) = counted()?;
        let run = sim(2, &dir).run(async |w| {
            let open = |name: &&str| w.table::<f32>(name, (2, 3)).open();
            try_join_all(before_load.iter().map(open)).await?;
            w.load_checkpoint::<u64, ()>().await?;
            try_join_all(after_load.iter().map(open)).await?;
            for _ in 0..checkpoints {
                w.checkpoint(&0, &()).await?;
            }
            Ok(())
        });
        Ok((run, newest))
    };
    for (run, newest) in [resume(&["total"], &[], 2)?, resume(&[], &["total"], 0)?] {
        assert_unusable(run, newest, r#"table "total", and holds table "count""#);
    }
    resume(&["added"], &["count"], 1)?.0.map(drop)
}

#[test]
fn with_no_whole_file_left_the_run_fails_and_the_files_stay() -> Result<()> {
    let (dir, previous, newest) = counted()?;
    let (older, whole) = (fs::read(&previous)?, fs::read(&newest)?);
    fs::write(&previous, "")?;
    let header = br#"{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    let foreign = [&(header.len() as u64).to_le_bytes()[..], header, &[7]].concat();
    for (bytes, why) in [
        (&whole[..whole.len() / 2], "cut short"),
        (&foreign, "3.safetensors is damaged, or is not a trainyard checkpoint"),
        (&older, "holds checkpoint 2"),
    ] {
        fs::write(&newest, bytes)?;
        let words = ["no whole checkpoint", &name(2), &name(3), why];
        assert_error(count_to(4, &dir), ErrorKind::Checkpoint, &words);
        assert_eq!(fs::read(&newest)?, bytes);
    }
    Ok(())
}

#[test]
fn a_newer_format_is_refused_and_not_passed_over() -> Result<()> {
    let (dir, _, newest) = counted()?;
    let replace = |bytes: &mut [u8], old: &str, new: &str| {
        let at = bytes.windows(old.len()).position(|window| window == old.as_bytes());
        bytes[at.expect("it is there")..][..old.len()].copy_from_slice(new.as_bytes());
    };
    let mut bytes = fs::read(&newest)?;
    replace(&mut bytes, r#"checkpoint":"2""#, r#"checkpoint":"3""#);
    fs::write(&newest, &bytes)?;
    assert_eq!(count_to(2, &dir)?, (2, 2.0), "with the old checksum it is only damage");
    // The second file has a type of tensor that this release has never heard of.
    for dtype in ["F32", "Q32"] {
        replace(&mut bytes, "F32", dtype);
        mend_checksum(&mut bytes);
        fs::write(&newest, &bytes)?;
        assert_unusable(count_to(4, &dir), &newest, "newer format 3");
        assert_eq!(fs::read(&newest)?, bytes);
    }
    Ok(())
}

#[test]
fn a_file_that_the_system_cannot_read_is_not_passed_over() -> Result<()> {
    let (dir, _, newest) = counted()?;
    fs::remove_file(&newest)?;
    fs::create_dir(&newest)?;
    assert_unusable(count_to(4, &dir), &newest, "cannot be read");
    Ok(())
}

#[test]
fn a_lack_of_memory_is_not_taken_for_damage() -> Result<()> {
    const SIZE: usize = 1_000_003;
    let dir = tempdir()?;
    let trainer = async |w: Worker| {
        w.load_checkpoint::<(), ()>().await?;
        w.checkpoint(&(), &()).await?;
        w.table::<u8>("large", (1, SIZE)).open().await?;
        w.checkpoint(&(), &()).await
    };
    sim(1, &dir).run(trainer)?;
    allocator::refuse(SIZE);
    assert_unusable(sim(1, &dir).run(trainer), dir.path().join(name(2)), "no memory");
    Ok(())
}

#[test]
fn a_directory_serves_one_run_at_a_time_and_is_free_after_a_failure() -> Result<()> {
    let (dir, ..) = counted()?;
    let outer = sim(1, &dir).run(async |_| {
        thread::scope(|scope| scope.spawn(|| count_to(4, &dir)).join().expect("no panic"))
    });
    assert_unusable(outer, &dir, "in use");
    assert_eq!(count_to(4, &dir)?, (3, 4.0));
    Ok(())
}

#[test]
fn a_directory_is_made_and_what_else_is_in_it_is_left_alone() -> Result<()> {
    let parent = tempdir()?;
    let dir = parent.path().join("not/yet");
    let cluster = Cluster::threads(2).checkpoint_dir(&dir);
    cluster.run(async |w| count(w, 1).await)?;
    for other in ["checkpoint-1.safetensors", "checkpoint.tmp", "notes"] {
        fs::write(dir.join(other), "something else")?;
    }
    assert_eq!(cluster.run(async |w| count(w, 4).await)?.outputs(), [(1, 4.0); 2]);
    assert_eq!(files(dir)?, [&name(3), &name(4), "checkpoint-1.safetensors", "lock", "notes"]);
    Ok(())
}

/// Permissions would not stop root, so these put something in the way.
#[test]
fn a_directory_that_cannot_be_written_is_an_error_and_the_last_checkpoint_is_unharmed() -> Result<()>
{
    let (dir, _, newest) = counted()?;
    let under_a_file = newest.join("dir");
    let run = Cluster::simulated(2).checkpoint_dir(&under_a_file).run(async |w| count(w, 1).await);
    assert_unusable(run, under_a_file, "cannot be made");
    let unfinished = dir.path().join("checkpoint.tmp");
    fs::create_dir(&unfinished)?;
    assert_unusable(count_to(4, &dir), &unfinished, "cannot be written");
    fs::remove_dir(unfinished)?;
    assert_eq!(count_to(4, &dir)?, (3, 4.0));
    Ok(())
}

#[test]
fn a_failed_write_names_the_line_of_rank_0_whoever_comes_first() -> Result<()> {
    for late in [0, 1] {
        let dir = tempdir()?;
        let site = below!(8);
        let run = sim(2, &dir).run(async |w| {
            w.load_checkpoint::<(), ()>().await?;
            fs::create_dir_all(dir.path().join("checkpoint.tmp"))?;
            if w.rank() == late {
                w.sleep(ms(10)).await;
            }
            match w.rank() {
                0 => w.checkpoint(&(), &()).await,
                _ => w.checkpoint(&(), &()).await,
            }
        });
        assert_error(run, ErrorKind::Checkpoint, &["cannot be written", &site]);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_an_error_and_the_last_checkpoints_are_unharmed() -> Result<()> {
    let (dir, previous, newest) = counted()?;
    let before = (fs::read(&previous)?, fs::read(&newest)?);
    let unfinished = dir.path().join("checkpoint.tmp");
    std::os::unix::fs::symlink("/dev/full", &unfinished)?;
    assert_unusable(count_to(4, &dir), unfinished, "No space left");
    assert_eq!(files(&dir)?, [name(2), name(3), "lock".into()]);
    assert_eq!((fs::read(&previous)?, fs::read(&newest)?), before);
    assert_eq!(count_to(4, &dir)?, (3, 4.0));
    Ok(())
}
