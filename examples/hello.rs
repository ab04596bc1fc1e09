//! A first trainer: four workers add to a shared table, then sum their parts of 1 to 100.

use trainyard::ndarray::array;
use trainyard::{Cluster, Op, Result, Worker};

/// Every worker runs this function. They differ only in their rank.
async fn trainer(w: Worker) -> Result<usize> {
    // A table is a matrix that all workers share. This one has a row for each.
    let squares = w.table("squares", (w.world_size(), 1)).open().await?;
    squares.add_rows(&[w.rank()], array![[w.rank() * w.rank()]]).await?;

    // An allreduce waits for everyone's number, and gives each worker the total.
    let mut sum: usize = w.share(100).map(|i| i + 1).sum();
    w.allreduce(&mut sum, Op::Sum).await?;

    // All have come this far, so all their adds are in.
    if w.rank() == 0 {
        println!("the table holds {}", squares.get().await?.column(0));
    }
    Ok(sum)
}

fn main() -> Result<()> {
    let simulated = Cluster::simulated(4).run(trainer)?;
    let threaded = Cluster::threads(4).run(trainer)?;
    for (engine, run) in [("in the simulator", simulated), ("on threads", threaded)] {
        if let Some(sum) = run.output(0) {
            println!("{engine}, 1 + 2 + ... + 100 = {sum}, after {:?}", run.elapsed());
        }
    }
    Ok(())
}

#[test]
fn every_worker_gets_the_sum_and_fills_its_row() -> Result<()> {
    let run = Cluster::simulated(3).run(trainer)?;
    assert_eq!(run.outputs(), [5050; 3]);
    assert_eq!(run.table::<usize>("squares")?, array![[0], [1], [4]]);
    Ok(())
}

#[test]
fn a_worker_that_leaves_early_is_reported_as_a_deadlock() {
    let one_leaves = async |w: Worker| if w.rank() == 2 { Ok(0) } else { trainer(w).await };
    let error = Cluster::simulated(3).run(one_leaves).unwrap_err();
    assert_eq!(error.kind(), trainyard::ErrorKind::Deadlock);
    for part in ["ranks 0-1", "hello.rs:", "rank 2", "has returned"] {
        assert!(error.to_string().contains(part), "{error}");
    }
}
