//! Running a C function as several workers in one process.

use std::ffi::{c_int, c_void};
use std::thread;

use super::boundary::{Callback, guard};
use super::session::Seat;
use super::world::World;

/// What C code expects of a main thread; Rust's default is a quarter of it.
const STACK_BYTES: usize = 8 << 20;
/// The most that a run takes, checked here before a thread is started for each.
const MOST_WORKERS: c_int = 1_000_000;

#[unsafe(no_mangle)]
unsafe extern "C" fn trainyard_launch(
    workers: c_int,
    entry: Callback,
    argument: *mut c_void,
) -> c_int {
    const NAME: &str = "trainyard_launch";
    guard(NAME, || {
        if !(1..=MOST_WORKERS).contains(&workers) {
            return Err(format!("workers is {workers}; it must be 1 to {MOST_WORKERS}").into());
        }
        let entry = entry.ok_or("entry is a null pointer")?;
        let world = World::threads(workers as usize)?;
        let address = argument.expose_provenance();
        let mut threads = Vec::new();
        for rank in 0..world.size {
            let seat = Seat::new(world.clone(), rank);
            // SAFETY: the caller gives a function that may run on many threads with this argument.
            let enter = move || unsafe { entry(std::ptr::with_exposed_provenance_mut(address)) };
            let thread = thread::Builder::new()
                .name(format!("trainyard-c-{rank}"))
                .stack_size(STACK_BYTES)
                .spawn(move || guard(NAME, || seat.occupy(enter)));
            threads.push(thread.map_err(|why| format!("no thread for rank {rank}: {why}"))?);
        }
        for thread in threads {
            thread.join().map_err(|_| "a worker's thread panicked")?;
        }
        Ok(0)
    })
}
