//! The small trainers that several cases run.

use std::time::Duration;

use trainyard::ndarray::Array2;
use trainyard::{Consistency, Op, Result, Worker};

/// Steps of a trainer that shares a small model: in a table with this consistency, or else by
/// allreduce.
pub async fn train(worker: &Worker, consistency: Option<Consistency>, steps: usize) -> Result<()> {
    const SHAPE: (usize, usize) = (4, 4);
    let table = match consistency {
        Some(consistency) => {
            Some(worker.table::<f32>("model", SHAPE).consistency(consistency).open().await?)
        }
        None => None,
    };
    for _ in 0..steps {
        worker.spend(Duration::from_millis(1)).await;
        let mut update = Array2::ones(SHAPE);
        if let Some(table) = &table {
            table.add_async(update).await?;
            table.get().await?;
        } else {
            worker.allreduce(&mut update, Op::Sum).await?;
        }
    }
    Ok(())
}

/// One alltoall whose parts are single `u32`s.
pub async fn exchange_numbers(worker: Worker) -> Result<()> {
    let (rank, workers) = (worker.rank() as u32, worker.world_size() as u32);
    let received = worker.alltoall((0..workers).map(|to| rank * workers + to).collect()).await?;
    let expected = (0..workers).map(|from| from * workers + rank);
    assert!(received.into_iter().eq(expected), "a part went astray");
    Ok(())
}
