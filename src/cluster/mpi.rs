//! Running on an MPI cluster.

use super::{Cluster, Mpi};
use crate::engine::mpi::Process;
use crate::error::Result;

impl Cluster<Mpi> {
    /// One worker in each process that `mpirun` or `srun` has started. Needs the Cargo feature
    /// `mpi`.
    ///
    /// The first call initialises MPI, which is finalised when the process exits. All processes
    /// must make the same runs in the same order; a process makes them one at a time. Shard i of a
    /// table is in process i mod p, and only rank 0 touches the checkpoint directory and writes the
    /// trace.
    ///
    /// # Errors
    /// If something else in the process has initialised MPI, or this MPI allows no threads.
    pub fn mpi() -> Result<Self> {
        let process = Process::get()?;
        Ok(Self::new(process.size).with(|settings| settings.process = Some(process.rank)))
    }

    /// The rank of the worker in this process.
    pub fn rank(&self) -> usize {
        self.settings.process.unwrap_or_default()
    }
}
