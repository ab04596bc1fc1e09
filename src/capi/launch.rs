//! Running a C function as several workers in one process.

use std::ffi::{c_int, c_void};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};

use super::pointers::Callback;
use super::run::LocalWorkers;
use super::{caller, or_exit};
use crate::exit::report;
use crate::launcher;

/// The stack that C code is used to on a main thread. Rust's default is a quarter of it.
const STACK_BYTES: usize = 8 << 20;
/// This is a run's own limit. It is checked here too, before a thread is started for each worker.
const MOST_WORKERS: c_int = 1_000_000;

#[unsafe(no_mangle)]
unsafe extern "C" fn trainyard_launch(
    workers: c_int,
    entry: Callback,
    argument: *mut c_void,
) -> c_int {
    const NAME: &str = "trainyard_launch";
    or_exit(NAME, || {
        let is_allowed = (1..=MOST_WORKERS).contains(&workers);
        ensure!(is_allowed, "workers is {workers}; it must be 1 to {MOST_WORKERS}");
        let entry = entry.context("entry is a null pointer")?;
        check_launcher()?;
        let world = LocalWorkers::of_threads(workers.try_into()?);
        let address = argument.expose_provenance();
        let mut threads = Vec::new();
        for rank in 0..world.size {
            let world = world.clone();
            // SAFETY: the caller gives a function that may run on many threads with this argument.
            let enter = move || unsafe { entry(std::ptr::with_exposed_provenance_mut(address)) };
            let thread = thread::Builder::new()
                .name(format!("trainyard-c-{rank}"))
                .stack_size(STACK_BYTES)
                .spawn(move || or_exit(NAME, || caller::run_as_worker(world, rank, enter)));
            threads.push(thread.map_err(|why| anyhow!("no thread for rank {rank}: {why}"))?);
        }
        for thread in threads {
            thread.join().ok().context("a worker's thread panicked")?;
        }
        Ok(0)
    })
}

/// The threads of one process never join those of another. A build with MPI only warns of that,
/// since its processes can also work together through an `Init` outside `trainyard_launch`.
fn check_launcher() -> Result<()> {
    let started_alone = launcher::check_started_alone(|_| None);
    if !cfg!(feature = "mpi") {
        return Ok(started_alone?);
    }
    if started_alone.is_err() {
        report(
            "warning: this process is one of several, but the workers of trainyard_launch are its \
             own threads only, so each process trains alone",
        );
    }
    Ok(())
}
