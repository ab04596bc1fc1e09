//! A bug that would hang a cluster, caught in the simulator: batches that do not divide evenly.

use trainyard::{Cluster, Op, Result, Worker};

async fn train(w: Worker) -> Result<f32> {
    let mut weight = 0.0;
    for _batch in w.share(400) {
        let mut gradient = weight - w.rank() as f32;
        w.allreduce(&mut gradient, Op::Mean).await?;
        weight -= 0.5 * gradient;
    }
    Ok(weight)
}

fn verdict(workers: usize) -> String {
    match Cluster::simulated(workers).run(train) {
        Ok(run) => format!("On {workers} workers: finished after {:?}", run.elapsed()),
        Err(error) => format!("On {workers} workers: {error}"),
    }
}

fn main() {
    println!("{}\n{}", verdict(8), verdict(7));
}

#[test]
fn the_readme_shows_what_this_prints() {
    let readme = include_str!("../README.md");
    for line in verdict(8).lines().chain(verdict(7).lines()) {
        assert!(readme.contains(line), "{line}");
    }
}
