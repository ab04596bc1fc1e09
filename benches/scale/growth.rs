//! How time grows with the job: ten times the work must take far less than 100 times as long.

use std::time::{Duration, Instant};

use trainyard::ndarray::array;
use trainyard::{Cluster, Consistency, Engine, Outage, Result, Worker};

use crate::common::{self, Bounds, MIB};
use crate::trainer::{exchange_numbers, train};

/// For ten times the work.
pub const IN_STEP: f64 = 18.0;
/// For ten times the workers, whose state then outgrows one of the CPU's caches.
const PAST_A_CACHE: f64 = 32.0;

/// Prints how a whole run of ten allreduces of 64 bytes grows. Sizes rise, so each sets the peak.
pub fn sizes(_: &mut Bounds) -> Result<()> {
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

/// Time must grow in step with the work, not with its square.
pub fn workers_and_steps<E: Engine>(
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
        let cases = [(WORKERS, "workers", wider, PAST_A_CACHE), (STEPS, "steps", longer, IN_STEP)];
        for (from, unit, time, most) in cases {
            let (before, after) = (base * 1e3, time * 1e3);
            let what = format!(
                "{engine}: {name}, {from} to {} {unit} ({before:.0} to {after:.0} ms)",
                10 * from
            );
            bounds.at_most(&what, time / base, most, "times");
        }
    }
    Ok(())
}

/// Compares `seconds(10 * size)` with `seconds(size)`. As in [`workers_and_steps`], the small size
/// is timed over ten runs, the sizes take turns, and each keeps its best time.
pub fn tenfold(
    bounds: &mut Bounds,
    what: &str,
    size: usize,
    most: f64,
    seconds: impl Fn(usize) -> Result<f64>,
) -> Result<()> {
    let (mut small, mut large) = (f64::INFINITY, f64::INFINITY);
    for _ in 0..3 {
        small = small.min((0..10).map(|_| seconds(size)).sum::<Result<f64>>()? / 10.0);
        large = large.min(seconds(10 * size)?);
    }
    let (before, after) = (small * 1e3, large * 1e3);
    let what = format!("simulator: {size} to {} {what} ({before:.1} to {after:.1} ms)", 10 * size);
    bounds.at_most(&what, large / small, most, "times");
    Ok(())
}

/// The run that [`sizes`] times, at the step where the workers outgrow the processor's caches.
pub fn many_workers(bounds: &mut Bounds) -> Result<()> {
    tenfold(bounds, "workers", 1000, PAST_A_CACHE, |workers| {
        let trainer = async |worker| train(&worker, None, 10).await;
        common::seconds(|| Cluster::simulated(workers).run(trainer).map(drop))
    })
}

pub fn alltoall(bounds: &mut Bounds) -> Result<()> {
    tenfold(bounds, "alltoall parts", 100_000, IN_STEP, |parts| {
        common::seconds(|| Cluster::simulated(parts.isqrt()).run(exchange_numbers).map(drop))
    })
}

/// Times a whole run that opens its tables, of one cell each, and restores them from disk.
pub fn resumed_tables(bounds: &mut Bounds) -> Result<()> {
    const TABLES: usize = 10_000;
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    // Only the run that writes the checkpoint adds to the tables. Returns whether it resumed.
    let run = |count: usize| -> Result<bool> {
        let cluster = Cluster::simulated(1).checkpoint_dir(dir.path().join(count.to_string()));
        let run = cluster.run(async |worker| {
            let mut tables = Vec::new();
            for index in 0..count {
                tables.push(worker.table::<usize>(&format!("t{index}"), (1, 1)).open().await?);
            }
            let has_resumed = worker.load_checkpoint::<(), ()>().await?.is_some();
            if !has_resumed {
                for (index, table) in tables.iter().enumerate() {
                    table.add(array![[index]]).await?;
                }
                worker.checkpoint(&(), &()).await?;
            }
            assert_eq!(tables[count - 1].get().await?[[0, 0]], count - 1, "a table was lost");
            Ok(has_resumed)
        })?;
        Ok(run.outputs()[0])
    };
    run(TABLES)?;
    run(10 * TABLES)?;
    tenfold(bounds, "resumed tables", TABLES, IN_STEP, |count| {
        common::seconds(|| run(count).map(|has_resumed| assert!(has_resumed, "it began afresh")))
    })
}

/// A receive that is dropped after its message has come puts the message back, in its old order.
pub fn dropped_receives(bounds: &mut Bounds) -> Result<()> {
    for (order, is_reversed) in [("oldest", false), ("newest", true)] {
        tenfold(bounds, &format!("receives dropped, {order} first"), 10_000, IN_STEP, |count| {
            let trainer = async |worker| drop_receives(&worker, count, is_reversed).await;
            Ok(Cluster::simulated(2).run(trainer)?.outputs()[0])
        })?;
    }
    Ok(())
}

/// Rank 0 returns the seconds that it took to drop the receives and to take their messages again.
/// Both are timed, since a drop may leave work for the next receive.
async fn drop_receives(worker: &Worker, count: usize, is_reversed: bool) -> Result<f64> {
    const DATA: u32 = 0;
    const ALL_SENT: u32 = 1;
    if worker.rank() == 1 {
        for number in 0..count {
            worker.send(0, DATA, number).await?;
        }
        return worker.send(0, ALL_SENT, 0u8).await.map(|()| 0.0);
    }
    let mut receives: Vec<_> = (0..count).map(|_| worker.recv::<usize>(1, DATA)).collect();
    worker.recv::<u8>(1, ALL_SENT).await?;
    if is_reversed {
        receives.reverse();
    }
    let start = Instant::now();
    drop(receives);
    for number in 0..count {
        assert_eq!(worker.recv::<usize>(1, DATA).await?, number, "messages changed their order");
    }
    Ok(start.elapsed().as_secs_f64())
}

/// A step a second, each of which meets an outage of its own.
pub fn outages(bounds: &mut Bounds) -> Result<()> {
    tenfold(bounds, "outages and steps", 1000, IN_STEP, |steps| {
        let mut cluster = Cluster::simulated(4);
        for second in (0..steps as u64).map(Duration::from_secs) {
            let during = second..second + Duration::from_millis(500);
            cluster = cluster.outage(Outage::cut_off([1], during));
        }
        let trainer = async |worker: Worker| {
            for _ in 0..steps {
                worker.barrier().await?;
                worker.sleep(Duration::from_millis(600)).await;
            }
            Ok(())
        };
        common::seconds(|| cluster.run(trainer).map(drop))
    })
}
