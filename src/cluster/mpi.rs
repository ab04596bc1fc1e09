//! Running on an MPI cluster.

use std::sync::OnceLock;

use super::builder::{Cluster, Mpi};
use crate::engine::mpi::{self, Process};
use crate::error::Result;
use crate::launcher;

impl Cluster<Mpi> {
    /// One worker in each process that `mpirun` or `srun` has started. Needs the Cargo feature
    /// `mpi`.
    ///
    /// The first call initialises MPI unless the program has, and MPI is finalised when the process
    /// exits. All processes must make the same runs in the same order; a process makes them one at
    /// a time. Shard i of a table is in process i mod p, and only rank 0 touches the checkpoint
    /// directory and writes the trace.
    ///
    /// # Errors
    /// `InvalidInput` if a launcher started several processes and MPI did not join them, as under
    /// another MPI's `mpirun`; if the program has initialised MPI below `MPI_THREAD_SERIALIZED`,
    /// or has finalised it; and in the child of a `fork`. `Other` if this MPI allows no threads.
    pub fn mpi() -> Result<Self> {
        // Looked at only once, before MPI starts: Open MPI overwrites `PMIX_RANK` as it does.
        static STARTED_ALONE: OnceLock<Result<()>> = OnceLock::new();
        let started_alone = STARTED_ALONE.get_or_init(|| launcher::check_started_alone(|_| None));
        let process = Process::get()?;
        if process.size == 1 {
            started_alone.clone()?;
        }
        Ok(Self::new(mpi::run, process.size).with(|settings| settings.process = Some(process.rank)))
    }

    /// The rank of the worker in this process.
    pub fn rank(&self) -> usize {
        self.settings.process.unwrap_or_default()
    }
}
