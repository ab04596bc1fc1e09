//! Work that once grew with the square of a job, counted in allocated bytes and so without a clock.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Crash, Op, Outage, Recovery, Result};

thread_local! {
    /// The bytes that this thread has asked for. A simulated run has one thread, which is new.
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn under_replay_a_refresh_keeps_its_changes_and_not_the_table() -> Result<()> {
    const ROWS: usize = 100_000;
    let cluster = Cluster::simulated(1).recovery(Recovery::Replay).crash(Crash::at_call(0, 150));
    let run = cluster.run(async |w| {
        let table = w.table::<u8>("t", (ROWS, 1)).open().await?;
        let mut copy = Array2::zeros((ROWS, 1));
        for step in 0..100 {
            table.add_rows(&[step], array![[1]]).await?;
            table.refresh(&mut copy).await?;
        }
        Ok((copy.sum(), ALLOCATED.get()))
    })?;
    let (sum, allocated) = run.outputs()[0];
    assert_eq!(sum, 100);
    assert!(allocated < 20 * ROWS, "{allocated} bytes");
    Ok(())
}

#[test]
fn ten_times_the_outages_and_steps_take_ten_times_the_work() -> Result<()> {
    let allocated = |steps: u64| {
        let mut cluster = Cluster::simulated(2);
        for step in 0..steps {
            let during = Duration::from_secs(step)..Duration::from_millis(1000 * step + 500);
            cluster = cluster.outage(Outage::cut_off([1], during));
        }
        let run = cluster.run(async |w| {
            for _ in 0..steps {
                w.allreduce(&mut 1u8, Op::Sum).await?;
                w.sleep(Duration::from_millis(600)).await;
            }
            Ok(ALLOCATED.get())
        });
        run.map(|run| run.outputs()[0])
    };
    let (few, many) = (allocated(100)?, allocated(1000)?);
    assert!(many < 15 * few, "{few} and {many} bytes");
    Ok(())
}
