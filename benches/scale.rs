//! Memory and time at scale, each against a bound: `cargo bench --bench scale [-- CASE]`.

mod common;

use std::process::ExitCode;
use std::time::Duration;
use std::{panic, thread};

use common::{Bounds, KIB, MIB};
use trainyard::ndarray::Array2;
use trainyard::{Cluster, Consistency, Engine, Error, ErrorKind, Noise, Op, Result, Worker};

fn main() -> Result<ExitCode> {
    common::run_cases(&[
        ("adds-threads", |bounds| million_adds(bounds, "threads", &Cluster::threads(1))),
        ("adds-simulator", |bounds| million_adds(bounds, "simulator", &Cluster::simulated(1))),
        ("wide-allreduce", wide_allreduce),
        ("sizes", sizes),
        ("sharing", sharing),
        ("schedules", schedules),
        ("growth-threads", |bounds| growth(bounds, "threads", Cluster::threads)),
        ("growth-simulator", |bounds| {
            // With noise, workers do not move as one, so the event queue and the clocks have work
            // to do.
            growth(bounds, "simulator", |workers| {
                Cluster::simulated(workers).noise(Noise::log_normal(0.3))
            })
        }),
        ("leaks-threads", |bounds| leaks(bounds, "threads", &Cluster::threads(4))),
        ("leaks-simulator", |bounds| leaks(bounds, "simulator", &Cluster::simulated(4))),
    ])
}

/// A worker that adds faster than the table can take must be held back, not queued without end.
fn million_adds(bounds: &mut Bounds, engine: &str, cluster: &Cluster<impl Engine>) -> Result<()> {
    const ADDS: u32 = 1_000_000;
    const ONE_KIB: (usize, usize) = (1, 256);
    let run = cluster.run(async |worker| {
        let table = worker.table::<u32>("counts", ONE_KIB).open().await?;
        for _ in 0..ADDS {
            table.add_async(Array2::ones(ONE_KIB)).await?;
        }
        Ok(())
    })?;
    assert!(run.table::<u32>("counts")?.iter().all(|&count| count == ADDS), "adds were lost");
    let what = format!("{engine}: peak memory, a million async adds of 1 KiB");
    bounds.at_most(&what, common::peak_memory()? / MIB, 64.0, "MiB");
    Ok(())
}

fn wide_allreduce(bounds: &mut Bounds) -> Result<()> {
    const WORKERS: usize = 100_000;
    let run = Cluster::simulated(WORKERS).run(async |worker| {
        let mut ranks = vec![worker.rank(); 16];
        worker.allreduce(&mut ranks, Op::Sum).await?;
        Ok(ranks[15])
    })?;
    assert!(run.outputs().iter().all(|&sum| sum == WORKERS * (WORKERS - 1) / 2), "a sum is wrong");
    let what = "simulator: peak memory, an allreduce of 100,000 workers";
    bounds.at_most(what, common::peak_memory()? / MIB, 1024.0, "MiB");
    Ok(())
}

/// Prints how a whole run of ten allreduces of 64 bytes grows. Sizes rise, so each sets the peak.
fn sizes(_: &mut Bounds) -> Result<()> {
    for workers in [10, 100, 1000, 10_000, 100_000] {
        let run = || {
            Cluster::simulated(workers).run(async |worker| train(&worker, None, 10).await).map(drop)
        };
        let mut times = [common::seconds(run)?, common::seconds(run)?, common::seconds(run)?];
        times.sort_by(f64::total_cmp);
        let (time, memory) = (times[1] * 1e3, common::peak_memory()? / MIB);
        println!(
            "     simulator: {workers:>6} workers, ten steps: {time:>8.2} ms, {memory:>5.1} MiB"
        );
    }
    Ok(())
}

/// Threads that spin while they wait must leave the machine to others.
fn sharing(bounds: &mut Bounds) -> Result<()> {
    let before = common::processor_seconds()?;
    Cluster::threads(8).run(async |worker| {
        worker.sleep(Duration::from_secs(2 * u64::from(worker.rank() == 0))).await;
        worker.barrier().await
    })?;
    let used = common::processor_seconds()? - before;
    bounds.at_most("threads: processor time while 8 workers wait for 2 s", used * 1e3, 20.0, "ms");

    let run =
        || Cluster::threads(4).run(async |worker| train(&worker, None, 20_000).await).map(drop);
    let in_turn = common::seconds(|| (0..8).try_for_each(|_| run()))?;
    let at_once = common::seconds(|| {
        thread::scope(|scope| {
            let runs: Vec<_> = (0..8).map(|_| scope.spawn(run)).collect();
            runs.into_iter().try_for_each(|run| run.join().expect("a run does not panic"))
        })
    })?;
    bounds.at_most(
        "threads: eight runs at once, over eight in turn",
        at_once / in_turn,
        3.0,
        "times",
    );
    Ok(())
}

/// `explore` must be cheap enough for a unit test: 10,000 schedules a second.
fn schedules(bounds: &mut Bounds) -> Result<()> {
    const SCHEDULES: u64 = 10_000;
    let ten_calls = async |worker: Worker| {
        let table = worker.table::<f32>("model", (4, 4)).open().await?;
        let mut loss = 1.0;
        for _ in 0..3 {
            worker.spend(Duration::from_millis(1)).await;
            table.add(Array2::ones((4, 4))).await?;
            worker.allreduce(&mut loss, Op::Sum).await?;
            table.get().await?;
        }
        Ok(loss)
    };
    let mut best = f64::INFINITY;
    for _ in 0..5 {
        best = best.min(common::seconds(|| {
            let explored = Cluster::simulated(4).explore(SCHEDULES, ten_calls, |run| {
                assert_eq!(run.outputs(), [64.0; 4]);
                Ok(())
            })?;
            assert_eq!(explored.runs, SCHEDULES, "TRAINYARD_SEED must not be set");
            Ok(())
        })?);
    }
    let what = "simulator: exploring 10,000 schedules of four workers with ten calls each";
    bounds.at_most(what, best * 1e3, 1000.0, "ms");
    Ok(())
}

/// Steps of a trainer that shares a small model: in a table with this consistency, or else by
/// allreduce.
async fn train(worker: &Worker, consistency: Option<Consistency>, steps: usize) -> Result<()> {
    const SHAPE: (usize, usize) = (4, 4);
    let table = match consistency {
        Some(consistency) => {
            Some(worker.table::<f32>("model", SHAPE).consistency(consistency).open().await?)
        }
        None => None,
    };
    for _ in 0..steps {
        worker.spend(Duration::from_millis(1)).await;
        let mut update = Array2::ones(SHAPE);
        if let Some(table) = &table {
            table.add_async(update).await?;
            table.get().await?;
        } else {
            worker.allreduce(&mut update, Op::Sum).await?;
        }
    }
    Ok(())
}

/// Time must grow in step with the work, not with its square.
fn growth<E: Engine>(
    bounds: &mut Bounds,
    engine: &str,
    cluster: fn(usize) -> Cluster<E>,
) -> Result<()> {
    const REPEATS: usize = 5;
    const WORKERS: usize = 100;
    const STEPS: usize = 100;
    for (name, consistency) in [
        ("allreduce", None),
        ("Bsp", Some(Consistency::Bsp)),
        ("Ssp", Some(Consistency::Ssp(2))),
        ("Async", Some(Consistency::Async)),
    ] {
        // The small size is timed over ten runs. Every timing is then about as long, and as likely
        // to meet a busy spell on the machine. The sizes take turns, and each keeps its best time.
        let sizes = [(WORKERS, STEPS, 10), (10 * WORKERS, STEPS, 1), (WORKERS, 10 * STEPS, 1)];
        let mut best = [f64::INFINITY; 3];
        for _ in 0..REPEATS {
            for (best, (workers, steps, runs)) in best.iter_mut().zip(sizes) {
                let trainer = async |worker: Worker| train(&worker, consistency, steps).await;
                let time = common::seconds(|| {
                    (0..runs).try_for_each(|_| cluster(workers).run(trainer).map(drop))
                })?;
                *best = best.min(time / f64::from(runs));
            }
        }
        let [base, wider, longer] = best;
        for (from, unit, time) in [(WORKERS, "workers", wider), (STEPS, "steps", longer)] {
            let (before, after) = (base * 1e3, time * 1e3);
            let what = format!(
                "{engine}: {name}, {from} to {} {unit} ({before:.0} to {after:.0} ms)",
                10 * from
            );
            bounds.at_most(&what, time / base, 15.0, "times");
        }
    }
    Ok(())
}

/// A short run that ends in the given kind of failure, with calls in flight, or else in success.
fn run_to(cluster: &Cluster<impl Engine>, ending: Option<ErrorKind>) {
    let result = cluster.run(async |worker| {
        train(&worker, Some(Consistency::Bsp), 2).await?;
        let mut values = vec![1.0_f32; 1024];
        if worker.rank() == 1 {
            match ending {
                Some(ErrorKind::Panic) => panic!("a planned panic"),
                Some(ErrorKind::Mismatch) => values.push(1.0),
                Some(ErrorKind::Deadlock) => return Ok(()),
                Some(_) => return Err(Error::other("a planned error")),
                None => {}
            }
        }
        worker.allreduce(&mut values, Op::Sum).await
    });
    assert_eq!(result.err().map(|error| error.kind()), ending);
}

fn leaks(bounds: &mut Bounds, engine: &str, cluster: &Cluster<impl Engine>) -> Result<()> {
    let usage_after = |runs: usize| -> Result<[f64; 4]> {
        for run in 0..runs {
            let ending = match run % 100 {
                // Rarer than the others, since on threads a deadlock may take a second to find.
                0 => Some(ErrorKind::Deadlock),
                n => [
                    None,
                    Some(ErrorKind::Other),
                    None,
                    Some(ErrorKind::Panic),
                    Some(ErrorKind::Mismatch),
                ][n % 5],
            };
            run_to(cluster, ending);
        }
        // The kernel counts a thread for a moment after it has been joined.
        thread::sleep(Duration::from_millis(100));
        Ok([
            common::threads()?,
            common::open_files()?,
            common::heap_in_use()?,
            common::resident_memory()?,
        ])
    };

    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if panic.payload_as_str() != Some("a planned panic") {
            report(panic);
        }
    }));
    // The first runs start the shared thread pools and the allocator's arenas, which stay.
    let before = usage_after(200)?;
    let after = usage_after(2000)?;

    let limits = [
        ("threads", 1.0, 0.0, ""),
        ("open files", 1.0, 0.0, ""),
        ("heap", KIB, 32.0, "KiB"),
        ("resident memory", MIB, 4.0, "MiB"),
    ];
    for (i, (name, scale, bound, unit)) in limits.into_iter().enumerate() {
        let what = format!("{engine}: {name} gained in 2,000 runs, 3 in 5 of them failing");
        bounds.at_most(&what, (after[i] - before[i]) / scale, bound, unit);
    }
    Ok(())
}
