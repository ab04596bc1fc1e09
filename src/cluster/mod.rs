//! What a user starts a run with and gets back from it, and the searches that make many runs.

mod builder;
#[cfg(feature = "mpi")]
mod mpi;
mod run;
mod search;
mod simulated;
mod trial;

pub use builder::{Cluster, Dynamic, Engine, Mpi, Sim, Threads};
pub use run::Run;
pub use search::{Explored, Fingerprint, Purpose, Search, Subject};
