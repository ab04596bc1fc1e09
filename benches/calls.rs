//! What one small call costs each of 64 simulated workers, against bounds:
//! `cargo bench --bench calls [-- CASE]`.
//!
//! It counts allocations and, if valgrind is installed, instructions. Unlike times, neither depends
//! on what else the machine is doing. Each is counted for two lengths of run, and the difference
//! leaves out the cost of starting and ending.

#[allow(dead_code, reason = "each benchmark uses its own part of this module")]
mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, fs, io};

use common::Bounds;
use trainyard::ndarray::Array2;
use trainyard::{Call, Cluster, Error, Op, Result, Table, Worker};

const WORKERS: usize = 64;
/// The calls that each worker makes in the short run and in the long one.
const STEPS: [usize; 2] = [200, 1200];
/// Tells the copy of this program that runs under valgrind to make this many calls, and no more.
const STEPS_VARIABLE: &str = "TRAINYARD_BENCH_STEPS";
/// The most instructions for each kind of call. Compilers and C libraries differ by a few percent.
const ALLREDUCE: f64 = 4300.0;
const ADD: f64 = 7500.0;
const ALLOCATIONS_PER_CALL: f64 = 1.5;

fn main() -> Result<ExitCode> {
    common::run_cases(&[
        ("allreduce-scalar", |bounds| {
            measure(bounds, "allreduce of an f32", ALLREDUCE, allreduce_scalar)
        }),
        ("allreduce-vec", |bounds| {
            measure(bounds, "allreduce of a Vec of 4", ALLREDUCE, allreduce_vec)
        }),
        ("add-rows", |bounds| {
            measure(bounds, "add_rows of one row", ADD, |steps| {
                add_one_row(steps, |table, row, delta| table.add_rows(&[row], delta))
            })
        }),
        ("add-rows-async", |bounds| {
            measure(bounds, "add_rows_async of one row", ADD, |steps| {
                add_one_row(steps, |table, row, delta| table.add_rows_async(&[row], delta))
            })
        }),
    ])
}

fn allreduce_scalar(steps: usize) -> Result<()> {
    let trainer = async |worker: Worker| {
        for _ in 0..steps {
            let mut value = 1.0f32;
            worker.allreduce(&mut value, Op::Sum).await?;
            assert_eq!(value, WORKERS as f32);
        }
        Ok(())
    };
    Cluster::simulated(WORKERS).run(trainer).map(drop)
}

fn allreduce_vec(steps: usize) -> Result<()> {
    let trainer = async |worker: Worker| {
        let mut values = vec![0.0f32; 4];
        for _ in 0..steps {
            values.fill(1.0);
            worker.allreduce(&mut values, Op::Sum).await?;
            assert_eq!(values[3], WORKERS as f32);
        }
        Ok(())
    };
    Cluster::simulated(WORKERS).run(trainer).map(drop)
}

/// Each worker adds to a row of its own.
fn add_one_row(
    steps: usize,
    add: impl Fn(&Table<f32>, usize, &Array2<f32>) -> Call<'static, ()> + Sync,
) -> Result<()> {
    let run = Cluster::simulated(WORKERS).run(async |worker| {
        let table = worker.table::<f32>("counts", (WORKERS, 4)).open().await?;
        let delta = Array2::ones((1, 4));
        for _ in 0..steps {
            add(&table, worker.rank(), &delta).await?;
        }
        Ok(())
    })?;
    let counts = run.table::<f32>("counts")?;
    assert!(counts.iter().all(|&count| count == steps as f32), "adds were lost");
    Ok(())
}

/// `run(steps)` is a whole run in which each worker makes that many calls, each of at `most` so many instructions.
fn measure(bounds: &mut Bounds, call: &str, most: f64, run: fn(usize) -> Result<()>) -> Result<()> {
    if let Ok(steps) = env::var(STEPS_VARIABLE) {
        return run(steps.parse().map_err(Error::other)?);
    }
    let allocations = |steps| {
        let before = ALLOCATIONS.load(Relaxed);
        run(steps).map(|()| ALLOCATIONS.load(Relaxed) - before)
    };
    // What a process sets up only once must not count towards the short run.
    run(1)?;
    let what = format!("{call}: allocations for each call and worker");
    bounds.at_most(&what, per_call(allocations)?, ALLOCATIONS_PER_CALL, "");

    let what = format!("{call}: instructions for each call and worker");
    match Command::new("valgrind").arg("--version").output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            println!("     {what}: not counted, since valgrind is not on PATH");
        }
        _ => bounds.at_most(&what, per_call(instructions)?, most, ""),
    }
    Ok(())
}

fn per_call(count: impl Fn(usize) -> Result<u64>) -> Result<f64> {
    let [short, long] = STEPS;
    Ok((count(long)? as f64 - count(short)? as f64) / ((long - short) * WORKERS) as f64)
}

/// Runs this program again under callgrind. The copy inherits the variable that chooses the case.
fn instructions(steps: usize) -> Result<u64> {
    let dir = tempfile::tempdir()?;
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--tool=callgrind", "--callgrind-out-file=profile"]);
    valgrind.arg(env::current_exe()?).env(STEPS_VARIABLE, steps.to_string()).current_dir(&dir);
    let status = valgrind.status()?;
    if !status.success() {
        return Err(Error::other(format!("the run under valgrind failed ({status})")));
    }
    let profile = fs::read_to_string(dir.path().join("profile"))?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    total.ok_or_else(|| Error::other("callgrind's profile has no line of totals"))
}

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

/// The system's allocator, with a count of allocations. A reallocation counts as one.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: this pointer came from `System`, and the caller's promises cover the rest.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: this pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
