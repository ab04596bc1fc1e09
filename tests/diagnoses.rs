//! What a failed run says: the main messages word for word, and the facts that the others name.

mod common;

use common::below;
use common::{assert_error, assert_refused, engines, fails, local_engines, ms, passes};
use futures::{channel::oneshot, future::select};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use trainyard::ErrorKind::{self, Deadlock, InvalidInput, Limit, Mismatch, Panic, TimeLimit};
use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Consistency, Error, Network, Noise, Op, Recovery, Result, Worker};

/// Asserts that four workers fail with exactly this message on every engine.
#[track_caller]
fn says(kind: ErrorKind, expected: &str, trainer: impl AsyncFn(Worker) -> Result<()> + Sync) {
    for cluster in engines(&[4]) {
        let message = assert_error(cluster.run(&trainer), kind, &[]);
        assert_eq!(without_time(&message), expected.trim_start());
    }
}

/// Outside the simulator, the time of a deadlock differs from run to run.
fn without_time(message: &str) -> String {
    match message.strip_prefix("deadlock at ").and_then(|rest| rest.split_once(':')) {
        Some((_, rest)) => format!("deadlock:{rest}"),
        None => message.to_owned(),
    }
}

async fn idle(_: Worker) -> Result<()> {
    Ok(())
}

#[test]
fn a_shape_mismatch_shows_who_called_what() {
    let site = below!(2);
    let trainer = async |w: Worker| {
        w.allreduce(&mut vec![0f32; if w.rank() == 2 { 640 } else { 650 }], Op::Sum).await
    };
    let expected = format!(
        "
workers disagree on collective #0
  ranks 0-1, 3  call allreduce (Sum, f32[650]) at {site}
  rank 2        calls allreduce (Sum, f32[640]) at {site}
Every worker must give a collective the same type, shape and arguments."
    );
    says(Mismatch, &expected, trainer);
}

#[test]
fn a_skipped_collective_shows_both_lines() {
    let (barrier, allreduce) = (below!(4), below!(6));
    let trainer = async |w: Worker| {
        w.barrier().await?;
        if w.rank() == 0 {
            w.barrier().await?;
        }
        w.allreduce(&mut 1u64, Op::Max).await
    };
    let expected = format!(
        "
workers disagree on collective #1
  rank 0     calls barrier at {barrier}
  ranks 1-3  call allreduce (Max, u64) at {allreduce}
Collectives are matched by their order: look for one that only some ranks make."
    );
    says(Mismatch, &expected, trainer);
}

#[test]
fn every_disagreement_on_a_collective_is_a_mismatch() {
    fails(&[3, 4], Mismatch, &["Sum", "Max", "rank 1", file!()], async |w| {
        w.allreduce(&mut 1, if w.rank() == 1 { Op::Max } else { Op::Sum }).await
    });
    fails(&[3, 4], Mismatch, &["f32[2]", "i32[2]"], async |w| match w.rank() {
        1 => w.allreduce(&mut [0i32; 2], Op::Sum).await,
        _ => w.allreduce(&mut [0f32; 2], Op::Sum).await,
    });
    fails(&[3, 4], Mismatch, &["u8[2, 3]", "u8[3, 2]"], async |w| {
        let shape = if w.rank() == 1 { (3, 2) } else { (2, 3) };
        w.allreduce(&mut Array2::<u8>::zeros(shape), Op::Sum).await
    });
    fails(&[3, 4], Mismatch, &["root 0", "root 1"], async |w| {
        w.broadcast(&mut 0u8, w.rank() % 2).await
    });
    fails(&[3, 4], Mismatch, &["u8[1]", "u8[2]"], async |w| {
        w.broadcast(&mut [0u8; 2][w.rank() % 2..], 0).await
    });
    fails(&[3, 4], Mismatch, &["broadcast_value"], async |w| match w.rank() {
        0 => w.broadcast_value(&mut "text".to_owned(), 0).await,
        _ => w.broadcast_value(&mut 0.5, 0).await,
    });
}

#[test]
fn the_same_collective_may_come_from_different_lines() -> Result<()> {
    passes(&[3, 4], async |w| {
        let sum = match w.rank() {
            0 => w.allreduce_owned(vec![1usize], Op::Sum).await?[0],
            _ => w.allreduce_owned([1usize], Op::Sum).await?[0],
        };
        assert_eq!(sum, w.world_size());
        Ok(())
    })
}

#[test]
fn a_disagreement_on_a_tables_settings_shows_both() {
    let site = below!(3);
    let trainer = async |w: Worker| {
        let mode = if w.rank() < 2 { Consistency::Bsp } else { Consistency::Ssp(2) };
        w.table::<f32>("weights", (10, 65)).consistency(mode).open().await.map(drop)
    };
    let expected = format!(
        r#"
workers disagree on collective #0
  ranks 0-1  call open on table "weights" (f32[10, 65], Bsp, 1 shard) at {site}
  ranks 2-3  call open on table "weights" (f32[10, 65], Ssp(2), 1 shard) at {site}
Every worker must open the same tables in the same order, with the same settings."#
    );
    says(Mismatch, &expected, trainer);
}

#[test]
fn every_disagreement_on_a_table_is_a_mismatch() {
    fails(&[3], Mismatch, &["\"a\"", "\"b\""], async |w| {
        w.table::<u8>(["a", "b", "a"][w.rank()], (1, 1)).open().await.map(drop)
    });
    fails(&[3], Mismatch, &["u8[1, 1]", "u8[2, 1]"], async |w| {
        w.table::<u8>("t", (1 + w.rank() % 2, 1)).open().await.map(drop)
    });
    fails(&[3], Mismatch, &["2 shards", "3 shards"], async |w| {
        w.table::<u8>("t", (1, 1)).shards(2 + w.rank() % 2).open().await.map(drop)
    });
    fails(&[3], Mismatch, &["u8", "i8"], async |w| match w.rank() {
        0 => w.table::<u8>("t", (1, 1)).open().await.map(drop),
        _ => w.table::<i8>("t", (1, 1)).open().await.map(drop),
    });
    fails(&[1, 3], Mismatch, &["\"t\"", "u8[1, 1]", "u8[2, 1]"], async |w| {
        w.table::<u8>("t", (1, 1)).open().await?;
        w.table::<u8>("t", (2, 1)).open().await.map(drop)
    });
}

#[test]
fn a_mismatch_is_found_even_if_a_worker_never_comes() {
    fails(&[3], Mismatch, &["barrier", "allreduce"], async |w| match w.rank() {
        0 => w.barrier().await,
        1 => w.allreduce(&mut 1, Op::Sum).await,
        _ => Ok(()),
    });
}

#[test]
fn a_mismatch_ends_the_run_as_soon_as_all_have_come() {
    let went_on = AtomicBool::new(false);
    let run = Cluster::simulated(2).run(async |w| {
        if w.rank() == 0 {
            return w.allreduce(&mut 1, Op::Sum).await;
        }
        let barrier = w.barrier();
        w.sleep(ms(10)).await;
        went_on.store(true, Ordering::Relaxed);
        barrier.await
    });
    assert_error(run, Mismatch, &["barrier", "allreduce"]);
    assert!(!went_on.into_inner());
}

#[test]
fn a_worker_with_fewer_batches_is_named_in_the_deadlock() {
    let site = below!(3);
    let trainer = async |w: Worker| {
        for _ in 0..if w.rank() == 0 { 6 } else { 7 } {
            w.allreduce(&mut vec![0f32; 650], Op::Sum).await?;
        }
        Ok(())
    };
    let expected = format!(
        "
deadlock: no worker can go on
  ranks 1-3  wait in allreduce #6 (Sum, f32[650]) at {site}
  rank 0     has returned, after 6 collectives
Every worker must make the same collectives in the same order: look for an early return, \
or a branch or a loop count that depends on the rank."
    );
    says(Deadlock, &expected, trainer);
}

#[test]
fn a_deadlock_between_a_table_and_a_barrier_shows_both_sides() {
    let (add, barrier) = (below!(4), below!(6));
    let trainer = async |w: Worker| {
        let table = w.table::<f32>("weights", (1, 2)).consistency(Consistency::Bsp).open().await?;
        for _ in 0..if w.rank() == 3 { 2 } else { 3 } {
            table.add(array![[1.0, 2.0]]).await?;
        }
        w.barrier().await
    };
    let expected = format!(
        "
deadlock: no worker can go on
  ranks 0-2  wait in add on table \"weights\" (f32[1, 2]) at {add}
  rank 3     waits in barrier #1 at {barrier}
Table \"weights\" waits for rank 3, which made 2 adds to it. \
A worker that is out of batches must keep step with empty adds, or call `finish`."
    );
    for cluster in local_engines(&[4]) {
        let message = assert_error(cluster.run(trainer), Deadlock, &[]);
        assert_eq!(without_time(&message), expected.trim_start());
    }
}

#[test]
fn the_simulator_dates_a_deadlock_and_reports_a_wait_on_something_outside() {
    let result = Cluster::simulated(2).run(async |w| {
        w.spend(Duration::from_micros(12_500)).await;
        if w.rank() == 1 {
            std::future::pending::<()>().await;
        }
        Ok(())
    });
    assert_error(result, Deadlock, &["deadlock at 12.5 ms", "rank 1", "outside"]);
}

#[test]
fn the_simulator_waits_for_a_channel_that_the_trainers_own_thread_feeds() -> Result<()> {
    for pause in [0, 0, 1, 20] {
        let run = Cluster::simulated(2).run(async |w| {
            let (sender, receiver) = futures::channel::oneshot::channel();
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(pause));
                sender.send(3u8)
            });
            w.allreduce_owned(receiver.await.expect("it is sent"), Op::Sum).await
        })?;
        assert_eq!(run.outputs(), [6, 6]);
    }
    let unfed = Cluster::simulated(1).run(async |_| {
        let (_sender, receiver) = futures::channel::oneshot::channel::<()>();
        Ok(receiver.await)
    });
    assert_error(unfed, Deadlock, &["a thread of the trainer's own"]);
    Ok(())
}

#[test]
fn many_messages_at_one_instant_are_no_busy_wait_but_empty_receives_are() -> Result<()> {
    let cluster = Cluster::simulated(2).network(trainyard::Network::ideal());
    cluster.run(async |w| {
        let later = w.sleep(Duration::from_secs(1));
        for index in 0..100_001u32 {
            match w.rank() {
                0 => assert_eq!(w.recv::<u32>(1, 0).await?, index),
                _ => w.send(0, 0, index).await?,
            }
        }
        later.await;
        Ok(())
    })?;
    let polling = Cluster::simulated(1).run(async |w| {
        let _later = w.sleep(Duration::from_secs(1));
        while w.recv_any_until::<u8>(0, w.now()).await?.is_none() {}
        Ok(())
    });
    assert_error(polling, trainyard::ErrorKind::TimeLimit, &["100,000 calls", "recv_any_until"]);
    Ok(())
}

#[test]
fn a_dropped_deadline_and_a_crash_to_come_do_not_put_off_a_deadlock() {
    let hour = Duration::from_secs(3600);
    let result =
        Cluster::simulated(1).recovery(Recovery::Replay).random_crashes(hour).run(async |w| {
            drop((w.recv_any_until::<u8>(0, hour), w.sleep(hour)));
            w.recv::<u8>(0, 0).await
        });
    assert_error(result, Deadlock, &["deadlock at 0 ns"]);
}

#[test]
fn on_threads_a_wait_for_something_outside_is_a_deadlock_only_together_with_a_call() -> Result<()> {
    let cluster = Cluster::threads(2);
    cluster.run(async |w| {
        if w.rank() == 0 {
            let (sender, outside) = oneshot::channel();
            std::thread::spawn(move || {
                std::thread::sleep(ms(300));
                sender.send(())
            });
            outside.await.map_err(Error::other)?;
        }
        w.barrier().await
    })?;
    let both = cluster.run(async |w| {
        select(w.recv::<u8>(0, 0), std::future::pending::<()>()).await;
        Ok(())
    });
    assert_error(both, Deadlock, &["ranks 0-1", "recv"]);
    Ok(())
}

#[test]
fn a_worker_that_is_only_slow_is_not_reported() -> Result<()> {
    // Each pause is well over the time that threads take to notice a deadlock.
    let pause = || std::thread::sleep(ms(300));
    passes(&[3], async |w| {
        if w.rank() == 0 {
            pause();
            w.compute(ms(1), pause).await;
            w.sleep(ms(300)).await;
        }
        w.barrier().await
    })
}

#[test]
fn a_diagnosis_fits_a_screen_however_the_workers_differ() {
    let cluster = Cluster::simulated(10_000);
    let all_differ = cluster.run(async |w| w.broadcast(&mut 0u8, w.rank()).await);
    let half_leave = cluster.run(async |w| match w.rank() % 2 {
        0 => w.barrier().await,
        _ => Ok(()),
    });
    for (result, kind) in [(all_differ, Mismatch), (half_leave, Deadlock)] {
        let message = assert_error(result, kind, &["rank", file!()]);
        assert!(message.lines().count() <= 24 && message.len() < 2000, "{message}");
    }
}

#[test]
fn a_panic_names_the_rank_and_keeps_its_message() {
    says(Panic, "rank 2: the trainer panicked before its first call: the loss is NaN", async |w| {
        assert!(w.rank() != 2, "the loss is {}", f32::NAN);
        w.barrier().await
    });
    fails(&[1, 3], Panic, &["rank 0", "bad batch"], async |w| {
        let rank = w.rank();
        w.compute(ms(1), move || assert!(rank != 0, "bad batch")).await;
        w.barrier().await
    });
    fails(&[1], Panic, &["rank 0"], async |_| std::panic::panic_any(7));
}

#[test]
fn a_trainers_own_error_names_the_rank() {
    says(ErrorKind::Other, "rank 1: no such file: part-1.csv", async |w| match w.rank() {
        1 => Err(Error::other("no such file: part-1.csv")),
        _ => w.barrier().await,
    });
}

#[test]
fn a_bad_row_names_the_call_the_table_and_the_line() {
    let site = below!(4);
    let trainer = async |w: Worker| {
        let table = w.table::<f32>("embeddings", (1000, 1)).open().await?;
        let row = if w.rank() == 3 { 1000 } else { 0 };
        table.add_rows(&[row], array![[1.0]]).await
    };
    let expected = format!(
        "rank 3: add_rows on table \"embeddings\" at {site}: \
         row 1000 is out of range; the table has 1000 rows"
    );
    says(InvalidInput, &expected, trainer);
}

#[test]
fn a_sleep_without_end_exhausts_simulated_time() {
    let result = Cluster::simulated(2).run(async |w| {
        w.sleep(Duration::MAX).await;
        w.barrier().await
    });
    assert_error(result, TimeLimit, &["simulated time has run out"]);
}

#[test]
fn settings_that_make_no_sense_are_errors_from_run() {
    assert_refused(Cluster::threads(0).run(idle), &["worker"]);
    assert_refused(Cluster::threads(2).thread_count(0).run(idle), &["thread"]);
    assert_refused(Cluster::simulated(0).run(idle), &["worker"]);
    let two = || Cluster::simulated(2);
    assert_refused(two().straggler(2, 1.5).run(idle), &["straggler", "2"]);
    for bad in [-1.0, f64::NAN] {
        assert_refused(two().straggler(0, bad).run(idle), &[&bad.to_string()]);
        assert_refused(two().noise(Noise::log_normal(bad)).run(idle), &["sigma"]);
    }
    for bad in [0.0, -1.0, f64::NAN] {
        assert_refused(two().network(Network::new(ms(1), bad)).run(idle), &["bandwidth"]);
    }
    assert_error(Cluster::threads(1_000_001).run(idle), Limit, &["workers"]);
    assert_error(Cluster::simulated(usize::MAX).run(idle), Limit, &["workers"]);
}
