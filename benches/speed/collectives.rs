//! Collectives on threads and in the simulator, and the start of a run.

use std::time::Instant;

use futures::executor::block_on;
use trainyard::{Cluster, Op, Result, Worker};

use crate::timing::{buffer, median, report, slowest, time};

/// Checks one allreduce of this size, and returns its buffer, zeroed.
async fn checked_allreduce(w: &Worker, bytes: usize) -> Result<Vec<f32>> {
    let mut cells = buffer(bytes / size_of::<f32>(), |_| w.rank() as f32 + 1.0);
    w.allreduce(&mut cells, Op::Sum).await?;
    let expected = (w.world_size() * (w.world_size() + 1) / 2) as f32;
    assert!(cells.iter().all(|&cell| cell == expected));
    cells.fill(0.0);
    Ok(cells)
}

pub fn on_threads() -> Result<()> {
    for workers in [2, 8] {
        let cluster = Cluster::threads(workers);
        for bytes in [4, 4096, 1 << 20, 64 << 20] {
            let run = cluster.run(async |w| {
                let mut cells = checked_allreduce(&w, bytes).await?;
                slowest(&w, async || w.allreduce(&mut cells, Op::Sum).await).await
            })?;
            report(&format!("allreduce/w{workers}/{bytes}"), run.outputs()[0]);
        }
        let bytes = 1 << 20;
        let run = cluster.run(async |w| {
            let mut cells = buffer(bytes / size_of::<f32>(), |_| w.rank() as f32 + 1.0);
            w.broadcast(&mut cells, 0).await?;
            assert!(cells.iter().all(|&cell| cell == 1.0));
            slowest(&w, async || w.broadcast(&mut cells, 0).await).await
        })?;
        report(&format!("broadcast/w{workers}/{bytes}"), run.outputs()[0]);
        let run = cluster.run(async |w| slowest(&w, async || w.barrier().await).await)?;
        report(&format!("barrier/w{workers}"), run.outputs()[0]);
    }
    Ok(())
}

/// All workers share one thread, so the wall time between two barriers of one is that of all.
pub fn simulated() -> Result<()> {
    for workers in [64, 1024] {
        let seconds = block_on(median(async |calls| {
            let run = Cluster::simulated(workers).run(async |w| {
                let mut cells = checked_allreduce(&w, 4096).await?;
                w.barrier().await?;
                let start = Instant::now();
                for _ in 0..calls {
                    w.allreduce(&mut cells, Op::Sum).await?;
                }
                w.barrier().await?;
                Ok(start.elapsed().as_secs_f64())
            })?;
            Ok(run.outputs()[0])
        }))?;
        report(&format!("sim/allreduce/w{workers}"), seconds);
    }
    Ok(())
}

pub fn start_up() -> Result<()> {
    time("startup/w4", || Cluster::threads(4).run(async |w| checked_allreduce(&w, 4).await))
}
