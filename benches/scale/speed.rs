//! Times that must stay below a fixed figure, or below that of a comparable job.

use std::thread;
use std::time::Duration;

use trainyard::ndarray::Array2;
use trainyard::{Cluster, Op, Result, Worker};

use crate::common::{self, Bounds};
use crate::trainer::train;

/// Threads that spin while they wait must leave the machine to others.
pub fn sharing(bounds: &mut Bounds) -> Result<()> {
    let before = common::processor_seconds()?;
    Cluster::threads(8).run(async |worker| {
        worker.sleep(Duration::from_secs(2 * u64::from(worker.rank() == 0))).await;
        worker.barrier().await
    })?;
    let used = common::processor_seconds()? - before;
    bounds.at_most("threads: processor time while 8 workers wait for 2 s", used * 1e3, 20.0, "ms");

    let run =
        || Cluster::threads(4).run(async |worker| train(&worker, None, 20_000).await).map(drop);
    let in_turn = common::seconds(|| (0..8).try_for_each(|_| run()))?;
    let at_once = common::seconds(|| {
        thread::scope(|scope| {
            let runs: Vec<_> = (0..8).map(|_| scope.spawn(run)).collect();
            runs.into_iter().try_for_each(|run| run.join().expect("a run does not panic"))
        })
    })?;
    bounds.at_most(
        "threads: eight runs at once, over eight in turn",
        at_once / in_turn,
        3.0,
        "times",
    );
    Ok(())
}

/// `explore` must be cheap enough for a unit test.
pub fn schedules(bounds: &mut Bounds) -> Result<()> {
    const SCHEDULES: u64 = 10_000;
    let ten_calls = async |worker: Worker| {
        let table = worker.table::<f32>("model", (4, 4)).open().await?;
        let mut loss = 1.0;
        for _ in 0..3 {
            worker.spend(Duration::from_millis(1)).await;
            table.add(Array2::ones((4, 4))).await?;
            worker.allreduce(&mut loss, Op::Sum).await?;
            table.get().await?;
        }
        Ok(loss)
    };
    let mut best = f64::INFINITY;
    for _ in 0..5 {
        best = best.min(common::seconds(|| {
            let explored = Cluster::simulated(4).explore(SCHEDULES, ten_calls, |run| {
                assert_eq!(run.outputs(), [64.0; 4]);
                Ok(())
            })?;
            assert_eq!(explored.runs, SCHEDULES, "TRAINYARD_SEED must not be set");
            Ok(())
        })?);
    }
    let what = "simulator: exploring 10,000 schedules of four workers with ten calls each";
    bounds.at_most(what, best * 1e3, 800.0, "ms");
    Ok(())
}
