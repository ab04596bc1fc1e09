//! The cases in plain MPI, with its default settings. Every call reuses its buffers.

use std::thread;
use std::time::Instant;

use futures::executor::block_on;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use trainyard::Result;

use crate::{Case, PAUSE, PAUSES, cases, clock, floats, median, timing};

pub fn time_cases() -> Result<()> {
    let universe = mpi::initialize().expect("nothing else has initialised MPI");
    let world = universe.world();
    for case in cases(world.size() as usize) {
        let seconds = time(&world, case)?;
        if world.rank() == 0 {
            println!("{seconds}");
        }
    }
    Ok(())
}

fn time(world: &SimpleCommunicator, case: Case) -> Result<f64> {
    let size = world.size() as usize;
    match case {
        Case::Allreduce(bytes) => {
            let mut cells = floats(bytes);
            slowest(world, || sum_in_place(world, &mut cells))
        }
        Case::AfterPause | Case::AfterWaiting => {
            let all_pause = matches!(case, Case::AfterPause);
            Ok(median((0..PAUSES).map(|_| {
                if all_pause || world.rank() == 1 {
                    thread::sleep(PAUSE);
                }
                let own = clock();
                let last = largest(world, own);
                largest(world, clock() - if all_pause { own } else { last })
            })))
        }
        Case::Broadcast(bytes) => {
            let mut cells = floats(bytes);
            slowest(world, || world.process_at_rank(0).broadcast_into(&mut cells[..]))
        }
        Case::Allgather(bytes) => {
            let (part, mut all) = (floats(bytes), floats(size * bytes));
            slowest(world, || world.all_gather_into(&part[..], &mut all[..]))
        }
        Case::Alltoall(bytes) => {
            let (outgoing, mut incoming) = (floats(size * bytes), floats(size * bytes));
            slowest(world, || world.all_to_all_into(&outgoing[..], &mut incoming[..]))
        }
    }
}

fn slowest(world: &SimpleCommunicator, mut call: impl FnMut()) -> Result<f64> {
    block_on(timing::median(async |calls| {
        world.barrier();
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        Ok(largest(world, start.elapsed().as_secs_f64()))
    }))
}

fn largest(world: &SimpleCommunicator, own: f64) -> f64 {
    let mut largest = 0.0;
    world.all_reduce_into(&own, &mut largest, SystemOperation::max());
    largest
}

fn sum_in_place(world: &SimpleCommunicator, cells: &mut [f32]) {
    // Open MPI's `MPI_IN_PLACE`, for which rsmpi has no safe call.
    let in_place = std::ptr::without_provenance(1);
    let (start, len) = (cells.as_mut_ptr().cast(), cells.len() as i32);
    let (float, sum) = (f32::equivalent_datatype().as_raw(), SystemOperation::sum().as_raw());
    // SAFETY: there are `len` floats at `start`, and nothing else uses them meanwhile.
    unsafe { mpi::ffi::MPI_Allreduce(in_place, start, len, float, sum, world.as_raw()) };
}
