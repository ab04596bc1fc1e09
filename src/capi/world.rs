//! The C workers of this process, who share one run at a time.

use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::run::{self, Connection, FORKED};
use crate::{Cluster, Dynamic};

pub struct LocalWorkers {
    /// The number of workers in all processes.
    pub size: usize,
    pub processes: usize,
    /// The rank of this process's first worker.
    pub first_rank: usize,
    process_id: u32,
    cluster: Cluster<Dynamic>,
    state: Mutex<PresentRun>,
}

/// The lists have an element for each worker of this process.
struct PresentRun {
    /// The connections to the present run that their workers have not yet taken.
    unclaimed: Vec<Option<Connection>>,
    has_returned: Vec<bool>,
    /// The directory with which the present run was started.
    checkpoint_dir: Option<PathBuf>,
}

impl LocalWorkers {
    /// The world whose workers are all threads of this process.
    pub fn of_threads(workers: usize) -> Arc<Self> {
        Self::new(Cluster::threads(workers).into_dynamic(), 0, workers)
    }

    /// The world in which this process is one worker.
    pub fn of_process() -> Result<Arc<Self>> {
        #[cfg(feature = "mpi")]
        return Ok(Cluster::mpi().map(|mpi| Self::new(mpi.clone().into_dynamic(), mpi.rank(), 1))?);
        #[cfg(not(feature = "mpi"))]
        Ok(Self::of_threads(1))
    }

    fn new(cluster: Cluster<Dynamic>, first_rank: usize, local_workers: usize) -> Arc<Self> {
        let size = cluster.world_size();
        let state = Mutex::new(PresentRun {
            unclaimed: vec![None; local_workers],
            has_returned: vec![false; local_workers],
            checkpoint_dir: None,
        });
        let processes = size / local_workers;
        Arc::new(Self { size, processes, first_rank, process_id: process::id(), cluster, state })
    }

    /// Whether this process is the child of a `fork`, and the world is its parent's.
    pub fn is_inherited(&self) -> bool {
        self.process_id != process::id()
    }

    /// The worker's connection to the present run. The first worker to ask starts that run.
    pub fn join(&self, rank: usize, checkpoint_dir: Option<&Path>) -> Result<Connection> {
        // A lone worker needs nobody, so a child can start a run of its own for it.
        ensure!(!self.is_inherited() || self.size == 1, FORKED);
        let mut state = self.state.lock();
        let index = rank - self.first_rank;
        // A worker asks once in each run. If it has taken its connection, that run is over.
        if state.unclaimed[index].is_none() {
            state.checkpoint_dir = checkpoint_dir.map(Path::to_owned);
            let workers = state.unclaimed.len();
            let connections = run::start(&self.cluster, self.first_rank, workers, checkpoint_dir)?;
            let connections = connections.into_iter().zip(&state.has_returned);
            state.unclaimed = connections.map(|(one, gone)| (!gone).then_some(one)).collect();
        }
        if state.checkpoint_dir.as_deref() != checkpoint_dir {
            let others = &state.checkpoint_dir;
            let why = format!("is {checkpoint_dir:?} on rank {rank} and {others:?} on another");
            bail!("trainyard_checkpoint_dir {why}");
        }
        state.unclaimed[index].take().context("this worker has returned")
    }

    /// Notes that the worker's C function has returned. Its trainer then returns at once from this
    /// run and every later one, so that a worker that waits for it gets an error and not a hang.
    pub fn leave(&self, rank: usize) {
        let mut state = self.state.lock();
        let index = rank - self.first_rank;
        state.has_returned[index] = true;
        state.unclaimed[index] = None;
    }
}
