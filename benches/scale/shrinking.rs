//! The time that `explore` takes to find a race and shrink its schedule.

use std::time::Duration;

use trainyard::ndarray::array;
use trainyard::{Cluster, Error, Op, Result, Worker};

use crate::common::{self, Bounds};

/// The races of `tests/planted_bugs.rs`, alone and after a hundred harmless steps.
pub fn races(bounds: &mut Bounds) -> Result<()> {
    let names = ["a missing barrier", "a deadline", "an order of arrival", "a branch on the clock"];
    for ((race, name), steps) in names.iter().enumerate().flat_map(|race| [(race, 0), (race, 100)])
    {
        let trainer = async |worker: Worker| {
            for _ in 0..steps {
                worker.spend(Duration::from_millis(1)).await;
                worker.allreduce(&mut 1u8, Op::Max).await?;
            }
            racy(&worker, race).await
        };
        let (cluster, mut schedule) = (Cluster::simulated(4), String::new());
        let usual = cluster.run(trainer)?.into_outputs();
        let time = common::seconds(|| {
            let same = |outputs: &[f32]| {
                (outputs == usual).then_some(()).ok_or(Error::other("they differ"))
            };
            let error =
                cluster.explore(100, trainer, |run| same(run.outputs())).expect_err("it is a race");
            schedule = error.schedule().unwrap_or_default().to_owned();
            Ok(())
        })?;
        let faults = schedule.lines().filter(|line| line.starts_with("  ")).count();
        bounds.at_most(&format!("{name} after {steps} steps: faults left"), faults as f64, 2.0, "");
        bounds.at_most("  time to find and shrink it", time * 1e3, 100.0, "ms");
    }
    Ok(())
}

async fn racy(worker: &Worker, race: usize) -> Result<f32> {
    let (start, is_first, mut total) = (worker.now(), worker.rank() == 0, 0.0);
    match race {
        0 => {
            let table = worker.table::<f32>("total", (1, 1)).open().await?;
            table.add(array![[1.0]]).await?;
            total = table.get().await?.sum();
        }
        1 if is_first => {
            let message = worker.recv_any_until(0, start + Duration::from_millis(25)).await?;
            total = message.map_or(0.0, |(_, loss)| loss);
        }
        1 if worker.rank() == 3 => worker.send(0, 0, 0.5f32).await?,
        1 => {}
        2 => {
            worker.send(0, 0, [1e8f32, 1.0, -1e8, 1.0][worker.rank()]).await?;
            for _ in (0..4).filter(|_| is_first) {
                total += worker.recv_any::<f32>(0).await?.1;
            }
        }
        _ => {
            for _ in 0..6 {
                worker.spend(Duration::from_millis(10)).await;
                if worker.now() > start + Duration::from_millis(35) {
                    worker.allreduce(&mut total, Op::Sum).await?;
                }
            }
            worker.barrier().await?;
        }
    }
    Ok(total)
}
