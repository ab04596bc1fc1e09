//! Checks that all MPI processes are about to train the same job.
//!
//! Each process reads the data and its flags for itself, and takes its share of every batch by row
//! number. With different files or settings they would still train, and give a wrong model.

use trainyard::{Cluster, Error, Mpi, Result, Value};

use super::job::Job;
use super::strategy::Strategy;

/// Fails in every process unless all have the same training rows, classes, settings and strategy.
pub fn check(cluster: &Cluster<Mpi>, strategy: Strategy, job: &Job) -> Result<()> {
    let checkpoints =
        job.settings.checkpoint_every.map(|steps| format!(" --checkpoint-every {steps}"));
    let own = format!(
        "{} classes in {} --strategy {strategy}{}",
        job.data.classes,
        job.identity(),
        checkpoints.unwrap_or_default()
    );
    let run = cluster.run(async |worker| worker.allgather(Value(own.clone())).await)?;
    let jobs = &run.outputs()[0];
    let mut differing = (1..jobs.len()).filter(|&rank| jobs[rank].0 != jobs[0].0);
    let Some(rank) = differing.next() else { return Ok(()) };
    Err(Error::other(format!(
        "the processes have different data or flags: {} of {} differ from rank 0\n  \
         rank 0 has {}\n  rank {rank} has {}\n\
         Give every process the same flags and the whole of the same file; each takes its own share \
         of the rows.",
        1 + differing.count(),
        jobs.len(),
        jobs[0].0,
        jobs[rank].0
    )))
}
