//! What recovery costs in memory and on disk, each against a bound:
//! `cargo bench --bench recovery [-- CASE]`.

#[allow(dead_code, reason = "each benchmark uses its own part of this module")]
mod common;

use std::fs::{self, File};
use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use common::{Bounds, MIB};
use parking_lot::Mutex;
use trainyard::ndarray::Array2;
use trainyard::{Cluster, Crash, Engine, Op, Recovery, Result};

const WORKERS: usize = 4;

fn main() -> Result<ExitCode> {
    common::run_cases(&[
        ("replies-threads", |bounds| replies(bounds, "threads", Cluster::threads(WORKERS))),
        ("replies-simulator", |bounds| replies(bounds, "simulator", Cluster::simulated(WORKERS))),
        ("flat-threads", |bounds| flat(bounds, "threads", Cluster::threads(WORKERS))),
        ("flat-simulator", |bounds| flat(bounds, "simulator", Cluster::simulated(WORKERS))),
        ("restarts", restarts),
        ("regroups", regroups),
        ("save-one-shard", |bounds| save(bounds, 1)),
        ("save-eight-shards", |bounds| save(bounds, 8)),
    ])
}

/// The heap in MiB just before each checkpoint, where the most replies are held.
/// A step is an allreduce of 1 MiB.
fn heaps(cluster: &Cluster<impl Engine>, rounds: u64, steps: usize) -> Result<Vec<f64>> {
    let heaps = Mutex::new(vec![0.0; rounds as usize]);
    cluster.run(async |worker| {
        worker.load_checkpoint::<(), ()>().await?;
        for round in worker.version()..rounds {
            for _ in 0..steps {
                worker.allreduce(&mut vec![1u8; MIB as usize], Op::Sum).await?;
            }
            // Between the barriers no worker holds a buffer of its own.
            worker.barrier().await?;
            if worker.rank() == 0 {
                heaps.lock()[round as usize] = common::heap_in_use()? / MIB;
            }
            worker.barrier().await?;
            worker.checkpoint(&(), &()).await?;
        }
        Ok(())
    })?;
    Ok(heaps.into_inner())
}

fn replies(bounds: &mut Bounds, engine: &str, cluster: Cluster<impl Engine>) -> Result<()> {
    const STEPS: usize = 200;
    let what = format!("{engine}: heap after {STEPS} replies of 1 MiB, no crash planned");
    bounds.at_most(&what, heaps(&cluster, 1, STEPS)?[0], 2.0, "MiB");
    let kept = heaps(&cluster.recovery(Recovery::Replay).crash(Crash::at_return(1)), 1, STEPS)?[0];
    assert!(kept >= STEPS as f64, "this measure does not see replies that are kept");
    let what = format!("{engine}: the same with a crash planned, one copy for {WORKERS} workers");
    bounds.at_most(&what, kept, STEPS as f64 + 10.0, "MiB");
    Ok(())
}

fn flat(bounds: &mut Bounds, engine: &str, cluster: Cluster<impl Engine>) -> Result<()> {
    const ROUNDS: u64 = 200;
    const STEPS: usize = 10;
    // Rank 0 takes the readings, so the others crash: one of them in every tenth round.
    let crash = |n: u64| Crash::at_version(1 + n as usize % 3, 10 * n + 5, 7, n as u32 / 3);
    let cluster =
        (0..ROUNDS / 10).map(crash).fold(cluster.recovery(Recovery::Replay), Cluster::crash);
    let heaps = heaps(&cluster, ROUNDS, STEPS)?;
    let highest = heaps.iter().copied().fold(0.0, f64::max);
    println!("     {engine}: {:.2} MiB at the first checkpoint, {highest:.2} at most", heaps[0]);
    let what = format!("{engine}: heap growth over {ROUNDS} checkpoints and 20 crashes");
    bounds.at_most(&what, highest - heaps[0], 1.0, "MiB");
    Ok(())
}

/// The time and the heap after every tenth of a run's events.
struct Tenths {
    events: u64,
    readings: Mutex<(u64, Vec<(Instant, f64)>)>,
}

impl Tenths {
    fn new(events: u64) -> Tenths {
        Tenths { events, readings: Mutex::new((0, Vec::with_capacity(11))) }
    }

    /// Counts one, and says whether there have been enough.
    fn count(&self) -> Result<bool> {
        let (seen, readings) = &mut *self.readings.lock();
        if seen.is_multiple_of(self.events / 10) && *seen <= self.events {
            readings.push((Instant::now(), common::heap_in_use()?));
        }
        *seen += 1;
        Ok(*seen > self.events)
    }

    fn report(self, bounds: &mut Bounds, what: &str) {
        let (_, readings) = self.readings.into_inner();
        let time = |from: usize| (readings[from + 3].0 - readings[from].0).as_secs_f64();
        let each = (readings[10].0 - readings[0].0) / self.events as u32;
        println!("     {} {what} of {WORKERS} workers: {each:.1?} each", self.events);
        bounds.at_most(
            &format!("{what}: time of the last three tenths over the first"),
            time(7) / time(0),
            1.5,
            "times",
        );
        let growth = (readings[10].1 - readings[1].1) / common::KIB;
        bounds.at_most(
            &format!("{what}: heap growth from the first tenth to the last"),
            growth,
            64.0,
            "KiB",
        );
    }
}

fn crashing(recovery: Recovery) -> Cluster<trainyard::Sim> {
    let cluster =
        Cluster::simulated(WORKERS).recovery(recovery).restart_delay(Duration::from_millis(1));
    cluster.random_crashes(Duration::from_secs(3))
}

fn restarts(bounds: &mut Bounds) -> Result<()> {
    let tenths = Tenths::new(10_000);
    crashing(Recovery::Restart).run(async |worker| {
        let table = worker.table::<f32>("model", (8, 8)).open().await?;
        worker.load_checkpoint::<(), ()>().await?;
        let is_enough = worker.rank() == 0 && tenths.count()?;
        while worker.allreduce_owned(u8::from(is_enough), Op::Max).await? == 0 {
            worker.spend(Duration::from_secs(1)).await;
            table.add(Array2::ones((8, 8))).await?;
            worker.checkpoint(&(), &()).await?;
        }
        Ok(())
    })?;
    tenths.report(bounds, "restarts");
    Ok(())
}

/// A worker crashes about once in 300 regroups.
fn regroups(bounds: &mut Bounds) -> Result<()> {
    let tenths = Tenths::new(100_000);
    let run = crashing(Recovery::Regroup).run(async |worker| {
        loop {
            let world = worker.regroup().await?;
            let is_enough = world.rank() == 0 && tenths.count()?;
            worker.spend(Duration::from_millis(10)).await;
            // The only error here is that of a lost worker.
            if let Ok(1) = world.allreduce_owned(u8::from(is_enough), Op::Max).await {
                return Ok(());
            }
        }
    })?;
    assert!(run.workers().iter().all(|worker| worker.restarts > 10), "workers must come and go");
    tenths.report(bounds, "regroups");
    Ok(())
}

/// Checkpoints and plain writes take turns, so that both meet the disk in the same state.
fn save(bounds: &mut Bounds, shards: usize) -> Result<()> {
    const SHAPE: (usize, usize) = (50_000, 1000);
    const REPEATS: usize = 7;
    // The system's temporary directory may be in memory.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let run = Cluster::threads(1).checkpoint_dir(dir.path()).run(async |worker| {
        let values = Array2::from_shape_fn(SHAPE, |(row, column)| (row * 31 + column) as f32);
        let table = worker.table::<f32>("model", SHAPE).init(&values).shards(shards);
        table.open().await?;
        worker.load_checkpoint::<(), ()>().await?;
        let bytes = bytemuck::cast_slice(values.as_slice().expect("it is in row order"));
        let (path, mut times) = (dir.path().join("plain"), [Vec::new(), Vec::new()]);
        for _ in 0..REPEATS {
            let start = Instant::now();
            worker.checkpoint(&(), &()).await?;
            times[0].push(start.elapsed().as_secs_f64());
            times[1].push(common::seconds(|| {
                let mut file = File::create(&path)?;
                file.write_all(bytes)?;
                Ok(file.sync_all()?)
            })?);
            fs::remove_file(&path)?;
            // Otherwise the next checkpoint's sync would pay for this removal.
            File::open(dir.path())?.sync_all()?;
        }
        Ok(times.map(|mut times| *times.select_nth_unstable_by(REPEATS / 2, f64::total_cmp).1))
    })?;
    let [saving, plain] = run.outputs()[0];
    println!("     medians: checkpoint {:.0} ms, plain {:.0} ms", saving * 1e3, plain * 1e3);
    let what = format!("saving a 200 MB table in {shards} shard(s), over a plain write and sync");
    bounds.at_most(&what, saving / plain, 2.0, "times");
    Ok(())
}
