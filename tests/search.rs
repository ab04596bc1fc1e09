//! What the searches, the guards and the log promise, apart from the bugs that they find.

mod common;

use common::{assert_error, assert_refused, ms};
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};
use std::{env, future::poll_fn, process::Command, task::Poll, time::Duration};
use trainyard::half::f16;
use trainyard::ndarray::{Axis, array};
use trainyard::{
    Cluster, Crash, Engine, Error, ErrorKind, Network, Op, Recovery, Result, Run, Sim, Worker,
};

fn cluster() -> Cluster<Sim> {
    Cluster::simulated(3)
}

/// Rank 0 returns the order in which the three ranks' messages came.
async fn arrivals(w: Worker) -> Result<Vec<usize>> {
    w.send(0, 0, 0u8).await?;
    let mut order = Vec::new();
    while w.rank() == 0 && order.len() < 3 {
        order.push(w.recv_any::<u8>(0).await?.0);
    }
    Ok(order)
}

fn not_reversed(run: &Run<Vec<usize>>) -> Result<()> {
    if run.outputs()[0] == [2, 1, 0] { Err(Error::other("reversed")) } else { Ok(()) }
}

/// Five calls: a load, and two rounds of two.
async fn rounds(w: Worker) -> Result<u32> {
    let ((start, mut total), ()) = w.load_checkpoint().await?.unwrap_or(((0, 1), ()));
    for round in start..2 {
        w.spend(ms(10)).await;
        w.allreduce(&mut total, Op::Sum).await?;
        w.checkpoint(&(round + 1, total), &()).await?;
    }
    Ok(total)
}

/// Runs one test of this file in a process of its own; returns all that it printed.
fn child(test: &str, seed: &str) -> Result<String> {
    let mut command = Command::new(env::current_exe()?);
    command.args([test, "--exact"]).env_remove("RUST_TEST_NOCAPTURE").env("NO_COLOR", "1");
    let output = command.env("IS_CHILD", "1").env("TRAINYARD_SEED", seed).output()?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn is_child() -> bool {
    env::var_os("IS_CHILD").is_some()
}

#[test]
fn explore_checks_every_run_and_meets_every_order_even_on_an_ideal_network() -> Result<()> {
    for network in [Network::ethernet_10g(), Network::ideal()] {
        let orders = Mutex::new(Vec::new());
        let explored = cluster().network(network).explore(200, arrivals, |run| {
            orders.lock().unwrap().push(run.outputs()[0].clone());
            Ok(())
        })?;
        let orders = orders.into_inner().unwrap();
        assert_eq!((explored.runs, orders.len()), (200, 200));
        assert_eq!(BTreeSet::from_iter(orders).len(), 6);
    }
    Ok(())
}

#[test]
fn explore_has_a_run_under_way_on_each_core() -> Result<()> {
    let cores = std::thread::available_parallelism()?.get() as u64;
    let (missing, all_here) = (Mutex::new(cores), Condvar::new());
    let meet = |_: &Run<_>| {
        let mut missing = missing.lock().unwrap();
        *missing -= 1;
        all_here.notify_all();
        let waited = all_here.wait_timeout_while(missing, ms(60_000), |missing| *missing > 0);
        assert!(!waited.unwrap().1.timed_out());
        Ok(())
    };
    cluster().explore(cores, arrivals, meet).map(drop)
}

#[test]
fn with_one_parallel_run_each_is_checked_before_the_next_begins() -> Result<()> {
    let log = std::sync::Mutex::new(String::new());
    let note = |event| log.lock().unwrap().push(event);
    let trainer = async |_| {
        note('r');
        std::thread::sleep(std::time::Duration::from_millis(2));
        Ok(())
    };
    let check = |_: &Run<()>| {
        note('c');
        Ok(())
    };
    Cluster::simulated(1).parallel_runs(1).explore(20, trainer, check)?;
    assert_eq!(*log.lock().unwrap(), "rc".repeat(20));
    let none = Cluster::simulated(1).parallel_runs(0).explore(20, trainer, check);
    assert_eq!(none.unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}

#[test]
fn without_shrinking_explore_ends_with_the_run_that_fails() {
    let runs = |shrinks| {
        let runs = std::sync::atomic::AtomicU64::new(0);
        let cluster = cluster().parallel_runs(1).shrinking(shrinks);
        let found = cluster.explore(10, arrivals, |_| {
            runs.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            Err(trainyard::Error::other("always"))
        });
        assert!(found.is_err());
        runs.into_inner()
    };
    assert!(runs(false) == 1 && runs(true) > 1);
}

#[test]
fn the_schedule_of_a_failure_can_be_had_apart_from_its_cause() {
    let failing = async |_| Err::<(), _>(trainyard::Error::other("bad batch"));
    let error = Cluster::simulated(1).seed(7).explore(3, failing, |_| Ok(())).unwrap_err();
    let schedule = error.schedule().unwrap();
    assert!(schedule.ends_with("TRAINYARD_SEED=7") && !schedule.contains("bad batch"));
    assert!(error.to_string().ends_with(&format!("bad batch\n{schedule}")), "{error}");
    assert_eq!(Cluster::simulated(1).run(failing).unwrap_err().schedule(), None);
}

#[test]
fn explore_reports_the_lowest_failing_seed_from_the_clusters_own() {
    for first in [0, 100, 5000] {
        let explore = |seed, count| cluster().seed(seed).explore(count, arrivals, not_reversed);
        let lowest = (first..).find(|&seed| explore(seed, 1).is_err()).unwrap();
        let message = assert_error(explore(first, 500), ErrorKind::Other, &["reversed"]);
        assert_eq!(message.lines().last(), Some(&*format!("TRAINYARD_SEED={lowest}")));
        assert_eq!(message, explore(lowest, 1).unwrap_err().to_string());
    }
}

#[test]
fn the_seed_variable_runs_that_schedule_alone() -> Result<()> {
    let explore = |count| cluster().explore(count, arrivals, not_reversed);
    if is_child() {
        panic!("{:?}", explore(2).map(|explored| explored.runs));
    }
    let message = explore(500).unwrap_err().to_string();
    let seed: u64 = message.rsplit('=').next().unwrap().parse().unwrap();
    assert!(seed >= 2, "the child would reach seed {seed} without being told");
    let refusal = "TRAINYARD_SEED is \"soon\"; it must be a whole number";
    for (seed, expected) in
        [(&*seed.to_string(), &*message), ("0", "Ok(1)"), ("", "Ok(2)"), ("soon", refusal)]
    {
        let printed = child("the_seed_variable_runs_that_schedule_alone", seed)?;
        assert!(printed.contains(expected), "{printed}");
    }
    Ok(())
}

#[test]
fn a_failure_under_explore_keeps_its_kind_and_its_source() {
    let seed = "TRAINYARD_SEED=0";
    let missing = cluster().explore(9, rounds, |run| run.series("loss").map(drop));
    assert_refused(missing, &["loss", seed]);
    let asserted = cluster().explore(9, rounds, |_| panic!("too high"));
    assert_error(asserted, ErrorKind::Panic, &["too high", seed]);
    let stuck = cluster().explore(9, async |w| w.recv::<u8>(0, 0).await, |_| Ok(()));
    assert_error(stuck, ErrorKind::Deadlock, &["recv", seed]);
    let own = cluster().explore(9, rounds, |_| Err(Error::other(std::fmt::Error))).unwrap_err();
    assert!(std::error::Error::source(&own).is_some_and(|source| source.is::<std::fmt::Error>()));
}

#[test]
fn under_explore_a_planned_crash_must_fire_in_some_run_and_random_ones_let_runs_end() -> Result<()>
{
    let restarted_runs = |cluster: Cluster<Sim>| {
        let count = AtomicU64::new(0);
        cluster.explore(60, rounds, |run| {
            assert_eq!(run.outputs(), [9; 3]);
            count.fetch_add(run.workers().iter().any(|w| w.restarts > 0).into(), Relaxed);
            Ok(())
        })?;
        Ok(count.into_inner())
    };
    // Only the slow schedules last this long.
    assert!((1..60).contains(&restarted_runs(cluster().crash(Crash::at_time(1, ms(1000))))?));
    assert!(restarted_runs(cluster().random_crashes(ms(20)).restart_delay(ms(1)))? > 0);
    let never: Result<u64> = restarted_runs(cluster().crash(Crash::at_call(1, 5)));
    assert_refused(never, &["Crash::at_call(1, 5) never fired", "5 calls"]);
    Ok(())
}

#[test]
fn crash_everywhere_restarts_each_worker_twice_a_call_and_once_at_its_return() -> Result<()> {
    let starts = AtomicU64::new(0);
    let explored = cluster().recovery(Recovery::Replay).crash_everywhere(async |w| {
        starts.fetch_add(1, Relaxed);
        // A NaN in the output equals nothing, yet is no difference.
        Ok((rounds(w).await?, f32::NAN))
    })?;
    assert_eq!(explored.runs, 3 * (2 * 5 + 1));
    assert_eq!(starts.into_inner(), 3 + explored.runs * (3 + 1));
    Ok(())
}

#[test]
fn a_nan_hides_no_difference_in_an_output() {
    /// Runs a trainer that returns `output` of whether it has restarted after its checkpoint.
    fn search<T: PartialEq + Debug + Send + Sync>(output: impl Fn(f32) -> T + Sync) -> Result<u64> {
        let explored = cluster().recovery(Recovery::Replay).crash_everywhere(async |w| {
            let resumed = w.load_checkpoint::<(), ()>().await?.is_some();
            if !resumed {
                w.checkpoint(&(), &()).await?;
            }
            Ok(output(if resumed { 7.5 } else { 0.0 }))
        });
        Ok(explored?.runs)
    }
    let long = |first, middle| {
        let mut array = trainyard::ndarray::Array1::zeros(1000);
        (array[0], array[500]) = (first, middle);
        array
    };
    assert_error(search(|x| long(f32::NAN, x)), ErrorKind::Diverged, &["7.5"]);
    assert_error(search(|x| ("NaN", long(0.0, x))), ErrorKind::Diverged, &["7.5"]);
    assert_eq!(search(|_| long(f32::NAN, 1.0)).unwrap(), 15);

    #[derive(PartialEq)]
    struct Terse(f32, f32);
    impl Debug for Terse {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct("Terse").field("loss", &self.0).finish_non_exhaustive()
        }
    }
    assert_refused(search(|x| Terse(f32::NAN, x)), &["cannot be compared", "NaN"]);
}

#[test]
fn the_crash_that_a_failure_names_repeats_it() -> Result<()> {
    let forgetful = async |w: Worker| {
        let resumed = w.load_checkpoint::<(), ()>().await?.is_some();
        if !resumed {
            w.checkpoint(&(), &()).await?;
        }
        Ok(resumed && w.rank() == 2)
    };
    let words = ["the output of rank 2", ".crash(Crash::after_call(0, 1))"];
    assert_error(cluster().crash_everywhere(forgetful), ErrorKind::Diverged, &words);
    assert_eq!(
        cluster().crash(Crash::after_call(0, 1)).run(forgetful)?.outputs(),
        [false, false, true]
    );

    let broken = cluster().crash_everywhere(async |_| Err::<(), _>(Error::other("no data")));
    assert!(!assert_error(broken, ErrorKind::Other, &["no data"]).contains("Crash::"));
    Ok(())
}

#[test]
fn check_determinism_passes_seeded_races_and_names_the_first_difference() -> Result<()> {
    let jittery = Network::ethernet_10g().jitter(trainyard::Noise::exponential());
    cluster().network(jittery).check_determinism(arrivals)?;
    cluster().random_crashes(ms(10)).restart_delay(ms(1)).check_determinism(rounds)?;
    let differs = |words: &[&str], step: fn(&Worker, u64) -> trainyard::Delay| {
        let runs = AtomicU64::new(0);
        let result = Cluster::simulated(1).check_determinism(async |w| {
            step(&w, runs.fetch_add(1, Relaxed)).await;
            w.barrier().await
        });
        assert_error(result, ErrorKind::Diverged, words);
    };
    differs(&["in data", "spend", "wall clock"], |w, run| w.spend(ms(run)));
    differs(&["in order", "spend", "sleep"], |w, run| {
        if run == 0 { w.spend(ms(1)) } else { w.sleep(ms(1)) }
    });
    let stuck = cluster().check_determinism(async |w| w.recv::<u8>(0, 0).await);
    assert_error(stuck, ErrorKind::Deadlock, &["recv"]);
    Ok(())
}

#[test]
fn searches_refuse_a_checkpoint_dir_bad_settings_and_nothing_to_do() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (cluster, word) in [
        (cluster().checkpoint_dir(folder.path()), "checkpoint_dir"),
        (cluster().crash(Crash::at_call(3, 0)), "no rank 3"),
        (Cluster::simulated(0), "0 workers"),
    ] {
        assert_refused(cluster.explore(5, rounds, |_| Ok(())), &[word]);
        assert_refused(cluster.crash_everywhere(rounds), &[word]);
        assert_refused(cluster.check_determinism(rounds), &[word]);
    }
    assert_eq!(folder.path().read_dir()?.count(), 0);
    assert_refused(cluster().explore(0, rounds, |_| Ok(())), &["no schedules"]);
    Ok(())
}

fn check_finite_on(cluster: Cluster<impl Engine>) -> Result<()> {
    let calls = ["allreduce", "reduce_scatter", "add_async", "add_rows", "add_replicated", "open"];
    for call in calls {
        let trainer = async |w: Worker| {
            let x = if w.rank() == usize::from(call != "open") { f32::NEG_INFINITY } else { 1.0 };
            let start = array![[0.0, if call == "open" { x } else { 0.0 }]];
            let table = w.table("t", (1, 2)).init(start).open().await?;
            match call {
                "allreduce" => w.allreduce(&mut [f16::ONE, f16::from_f32(x)], Op::Sum).await,
                "reduce_scatter" => w.reduce_scatter(vec![0.0, x], Op::Sum).await.map(drop),
                "add_async" => table.add_async(array![[0.0, x]]).await,
                "add_rows" => table.add_rows(&[0], array![[0.0, x]]).await,
                "add_replicated" => table.add_replicated(array![0.0, x], Axis(0)).await,
                _ => Ok(()),
            }
        };
        cluster.run(trainer)?;
        let words = [if call == "open" { "rank 0" } else { "rank 1" }, call, "-inf", file!()];
        assert_error(cluster.clone().check_finite(true).run(trainer), ErrorKind::NotFinite, &words);
    }
    // Only reductions and tables are watched: a gathered NaN spoils nothing else.
    cluster.check_finite(true).run(async |w| w.allgather(f32::NAN).await).map(drop)
}

#[test]
fn check_finite_watches_all_that_goes_into_a_reduction_or_a_table() -> Result<()> {
    check_finite_on(cluster())?;
    check_finite_on(Cluster::threads(3))
}

#[test]
fn check_finite_blames_the_reduction_whatever_its_preparation_started() {
    let result = Cluster::simulated(1).check_finite(true).run(async |w| {
        let prepare = |loss: &mut f32| {
            drop((w.spend(Duration::from_millis(1)), w.send(0, 0, 1u8)));
            *loss = f32::NAN;
        };
        w.allreduce_with(&mut 0.0, Op::Sum, prepare).await
    });
    assert_error(result, ErrorKind::NotFinite, &["allreduce (Sum", "NaN"]);
}

#[test]
fn a_run_may_reach_its_time_limit_but_not_pass_it() -> Result<()> {
    let needed = cluster().run(rounds)?.elapsed();
    cluster().time_limit(needed).run(rounds)?;
    let short = cluster().time_limit(needed - Duration::from_nanos(1)).run(rounds);
    assert_error(short, ErrorKind::TimeLimit, &["ranks 0-2", "checkpoint"]);
    let explored = cluster().time_limit(needed).explore(50, rounds, |_| Ok(()));
    assert_error(explored, ErrorKind::TimeLimit, &["allow for the slowest", "TRAINYARD_SEED="]);
    let endless = cluster().run(async |w| {
        w.sleep(Duration::MAX).await;
        Ok(())
    });
    assert_error(endless, ErrorKind::TimeLimit, &[]);
    Ok(())
}

#[test]
fn spinning_is_stopped_only_while_it_keeps_a_later_event_waiting() -> Result<()> {
    Cluster::simulated(1).run(async |w| {
        for _ in 0..101_000 {
            w.barrier().await?;
        }
        Ok(())
    })?;
    let spinning = Cluster::simulated(1).run(async |w| {
        let _later = w.sleep(ms(1));
        poll_fn(|context| {
            context.waker().wake_by_ref();
            if w.now() < ms(1) { Poll::Pending } else { Poll::Ready(Ok(())) }
        })
        .await
    });
    assert_error(spinning, ErrorKind::TimeLimit, &["rank 0", "yielded", "`sleep`"]);
    Ok(())
}

#[test]
fn a_replay_of_many_calls_at_one_instant_is_not_spinning() -> Result<()> {
    let run = Cluster::simulated(1).crash(Crash::at_return(0)).run(async |w| {
        let table = w.table::<u8>("t", (1, 1)).open().await?;
        let _later = w.sleep(ms(60_000));
        for _ in 0..2 {
            for _ in 0..51_000 {
                table.flush().await?;
            }
            w.sleep(ms(1)).await;
        }
        Ok(())
    })?;
    assert_eq!(run.workers()[0].restarts, 1);
    Ok(())
}

#[test]
fn one_line_of_set_up_puts_the_log_in_a_failing_tests_output() -> Result<()> {
    if is_child() {
        tracing_subscriber::fmt().with_test_writer().try_init().ok();
        let cluster = cluster().recovery(Recovery::Replay).crash(Crash::at_time(2, ms(1)));
        cluster.run(async |w| {
            w.spend(ms(5 + w.rank() as u64)).await;
            w.print("printed");
            w.sleep(ms(10)).await;
            tracing::warn!("the trainer's own");
            if w.rank() == 1 { Err(Error::other("out of data")) } else { Ok(()) }
        })?;
    }
    let printed = child("one_line_of_set_up_puts_the_log_in_a_failing_tests_output", "")?;
    println!("{printed}");
    for words in [
        ["crashes", "rank=2", "time=1ms"],
        ["printed", "rank=0", "time=5ms"],
        ["printed", "rank=1", "time=6ms"],
        ["the trainer's own", "rank=1", "time=16ms"],
        ["ERROR", "rank 1", "out of data"],
    ] {
        let lines = printed.lines().filter(|line| words.iter().all(|word| line.contains(word)));
        assert_eq!(lines.count(), 1, "{words:?}");
    }
    Ok(())
}
