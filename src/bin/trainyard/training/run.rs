//! Runs one strategy on a cluster of any engine.

use std::path::Path;

use trainyard::{Cluster, Engine, Error, ErrorKind, Result, Run};

use super::job::Job;
use super::strategy::Strategy;
use super::trainer::{Trainer, Weights};
use crate::output;

/// Trains with `strategy`, behind a progress bar.
pub fn run(strategy: Strategy, job: &Job, cluster: &Cluster<impl Engine>) -> Result<Run<Weights>> {
    let title = strategy.title(cluster.world_size());
    let trainer = Trainer::new(strategy, job, cluster.world_size());
    let run = cluster.run(async |worker| trainer.train(&worker).await);
    run.map_err(|error| match error.kind() {
        ErrorKind::TimeLimit => {
            let flags = match job.settings.checkpoint_every {
                Some(_) => "--checkpoint-every, --crash-every, --restart-delay and --step-time",
                None => "--steps, --step-time, --latency and --bandwidth",
            };
            Error::other(format!("{title} cannot finish: {error}\nSee {flags}."))
        }
        _ => error,
    })
}

/// [`run`], with a trace that is written to `file` if the run finishes.
pub fn run_traced(
    strategy: Strategy,
    job: &Job,
    cluster: Cluster<impl Engine>,
    file: &Path,
) -> Result<Run<Weights>> {
    output::replace_with(file, |draft| run(strategy, job, &cluster.trace_to(draft)))
}
