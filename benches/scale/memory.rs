//! Peak memory of large jobs.

use trainyard::ndarray::Array2;
use trainyard::{Cluster, Engine, Op, Result};

use crate::common::{self, Bounds, MIB};
use crate::trainer::exchange_numbers;

/// A worker that adds faster than the table can take must be held back, not queued without end.
pub fn million_adds(
    bounds: &mut Bounds,
    engine: &str,
    cluster: &Cluster<impl Engine>,
) -> Result<()> {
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
    bounds.at_most(&what, common::peak_memory()? / MIB, 16.0, "MiB");
    Ok(())
}

pub fn wide_allreduce(bounds: &mut Bounds) -> Result<()> {
    const WORKERS: usize = 100_000;
    let run = Cluster::simulated(WORKERS).run(async |worker| {
        let mut ranks = vec![worker.rank(); 16];
        worker.allreduce(&mut ranks, Op::Sum).await?;
        Ok(ranks[15])
    })?;
    assert!(run.outputs().iter().all(|&sum| sum == WORKERS * (WORKERS - 1) / 2), "a sum is wrong");
    let what = "simulator: peak memory, an allreduce of 100,000 workers";
    bounds.at_most(what, common::peak_memory()? / MIB, 420.0, "MiB");
    Ok(())
}

/// The figure includes the trainer's own 4 bytes for a part that it sends, and for one it receives.
pub fn alltoall(bounds: &mut Bounds) -> Result<()> {
    const WORKERS: usize = 2000;
    let before = common::resident_memory()?;
    Cluster::simulated(WORKERS).run(exchange_numbers)?;
    let bytes = (common::peak_memory()? - before) / (WORKERS * WORKERS) as f64;
    let what = "simulator: peak memory for each 4-byte part, alltoall of 2,000 workers";
    bounds.at_most(what, bytes, 16.0, "bytes");
    Ok(())
}
