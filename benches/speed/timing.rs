//! The timing rule and the buffers, which are those of the peers' programs.

use std::hint::black_box;
use std::time::Instant;

use futures::executor::block_on;
use trainyard::{Op, Result, Worker};

const BATCH_SECONDS: f64 = 0.05;
const CASE_SECONDS: f64 = 2.0;

/// The median seconds per call over 3 to 9 batches. `batch` makes that many calls and times them.
pub async fn median(mut batch: impl AsyncFnMut(u32) -> Result<f64>) -> Result<f64> {
    batch(1).await?;
    let mut calls = 1;
    while batch(calls).await? < BATCH_SECONDS {
        calls *= 2;
    }
    let mut times = Vec::new();
    while times.len() < 3 || (times.len() < 9 && times.iter().sum::<f64>() < CASE_SECONDS) {
        times.push(batch(calls).await?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[(times.len() - 1) / 2].midpoint(times[times.len() / 2]) / f64::from(calls))
}

/// Times and reports a plain function.
pub fn time<T>(case: &str, mut call: impl FnMut() -> Result<T>) -> Result<()> {
    let seconds = block_on(median(async |calls| {
        let start = Instant::now();
        for _ in 0..calls {
            drop(black_box(call()?));
        }
        Ok(start.elapsed().as_secs_f64())
    }))?;
    report(case, seconds);
    Ok(())
}

/// The seconds per `call` that all workers make at once. A batch takes as long as its slowest
/// worker.
pub async fn slowest(w: &Worker, mut call: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    median(async |calls| {
        w.barrier().await?;
        let start = Instant::now();
        for _ in 0..calls {
            call().await?;
        }
        w.allreduce_owned(start.elapsed().as_secs_f64(), Op::Max).await
    })
    .await
}

pub fn report(case: &str, seconds: f64) {
    println!("trainyard,{case},{seconds:.4e}");
}

/// Memory that has been written to, on huge pages from 4 MiB up.
pub fn buffer<T>(len: usize, cell: impl FnMut(usize) -> T) -> Vec<T> {
    let mut cells: Vec<T> = Vec::with_capacity(len);
    #[cfg(target_os = "linux")]
    if len * size_of::<T>() >= 4 << 20 {
        let start = cells.as_mut_ptr().cast::<u8>();
        let skipped = start.align_offset(4096);
        // SAFETY: the range lies inside the allocation, and this advice does not change its
        // contents.
        unsafe {
            libc::madvise(
                start.add(skipped).cast(),
                len * size_of::<T>() - skipped,
                libc::MADV_HUGEPAGE,
            )
        };
    }
    cells.extend((0..len).map(cell));
    cells
}
