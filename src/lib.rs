//! Find on a laptop what would go wrong with a distributed training job: hangs, silently wrong
//! training and lost checkpoints. Write the trainer once, as an async function. Test it in a
//! deterministic simulator, and run it unchanged on threads or under MPI.
//!
//! ```
//! use trainyard::{Cluster, Op, Result, Worker};
//!
//! async fn trainer(w: Worker) -> Result<f64> {
//!     let mut total: f64 = w.share(100).map(|i| i as f64).sum();
//!     w.allreduce(&mut total, Op::Sum).await?;
//!     Ok(total)
//! }
//!
//! assert_eq!(Cluster::simulated(8).run(trainer)?.outputs(), [4950.0; 8]);
//! assert_eq!(Cluster::threads(2).run(trainer)?.outputs(), [4950.0; 2]);
//! # Result::<()>::Ok(())
//! ```
//!
//! A pass shows that the code which the test has reached neither hangs nor disagrees between workers,
//! under the schedules and crashes that were tried. It does not show that the model learns, nor find a
//! bug that is the same on all workers.
//!
//! - [`Cluster`] holds the settings and runs a trainer; [`Run`] has the results.
//! - [`Cluster::explore`], [`Cluster::crash_everywhere`] and [`Cluster::check_determinism`] look
//!   for bugs.
//! - [`Worker`] is what a trainer calls: collectives, messages, checkpoints, time and recording.
//! - [`Table`] is a matrix that the workers share, with a chosen [`Consistency`]. A [`KeyTable`]
//!   has a row for any `u64`.
//! - [`Tensors`] are a model's named arrays in a checkpoint.
//! - [`kernels`] aggregates, selects and replicates, on arrays and inside tables.
//! - [`Network`] describes the simulated cluster, and [`calibration`] fits one to measurements.
//! - `plan` lays a transformer out on a cluster of GPUs, with the Cargo feature of that name.
//! - `report` draws runs as an HTML page, with the Cargo feature of that name.
//! - [`Error`] says what went wrong, on which ranks and at which line, and a [`Diagnosis`] has that as data.
//!
//! The default feature `cli` builds the `trainyard` program, which a library user turns off with
//! `default-features = false`. The feature `mpi` adds `Cluster::mpi`, `capi` the C functions, and
//! `anyhow` a conversion from that crate's error.
//! The package's `docs/` folder has a guide by task, and a reference page for each topic.

// The command line uses the library by its public names, as any program would.
#[cfg(feature = "cli")]
extern crate self as trainyard;

mod api;
#[cfg(feature = "capi")]
mod capi;
mod checkpoint;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod cluster;
mod collective;
mod coordinator;
mod diagnosis;
mod engine;
mod error;
#[cfg(any(feature = "capi", feature = "mpi"))]
mod exit;
pub mod kernels;
#[cfg(any(feature = "capi", feature = "mpi"))]
mod launcher;
mod network;
mod noise;
mod number;
mod observe;
mod payload;
#[cfg(feature = "plan")]
pub mod plan;
mod protocol;
mod redirection;
#[cfg(feature = "report")]
pub mod report;
mod sampler;
mod settings;
mod shard;
mod worker;

pub use api::{Call, Delay, KeyTable, KeyTableBuilder, Table, TableBuilder, Tensors, Worker};
pub use cluster::{Cluster, Dynamic, Engine, Explored, Mpi, Run, Sim, Threads};
pub use diagnosis::{CallInfo, Diagnosis, Difference, RankStatus};
pub use error::{Error, ErrorKind, Result};
pub use half;
pub use ndarray;
pub use network::{Link, LinkUsage, calibration};
pub use number::{Number, Op};
pub use observe::{Point, Span, SpanKind, WorkerStats};
pub use payload::{Buffer, IntoMatrix, Payload, Value};
pub use sampler::Sampler;
pub use settings::{
    AllreduceAlgorithm, Consistency, Crash, Network, Noise, Outage, Recovery, Updater,
};

/// What a binding to another language needs beside a [`Diagnosis`]: the simulator's searches for programs
/// that are no Rust function, and notes of its own on calls and messages.
pub mod binding {
    pub use crate::cluster::{Fingerprint, Purpose, Search, Subject};
    pub use crate::payload::Note;
}

/// The code in the manual is compiled and run with the tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/bindings.md")]
    struct Bindings;
    #[cfg(feature = "plan")]
    #[doc = include_str!("../docs/plan.md")]
    struct PlanPage;
    #[doc = include_str!("../docs/simulator.md")]
    struct Simulator;
    #[doc = include_str!("../docs/runs.md")]
    struct Runs;
    #[doc = include_str!("../docs/searches.md")]
    struct Searches;
    #[doc = include_str!("../docs/traces.md")]
    struct Traces;
    #[doc = include_str!("../docs/kernels.md")]
    struct Kernels;
    #[doc = include_str!("../docs/tables.md")]
    struct Tables;
    #[doc = include_str!("../docs/tensors.md")]
    struct Tensors;
    #[doc = include_str!("../docs/collectives.md")]
    struct Collectives;
    #[doc = include_str!("../docs/coming-from.md")]
    struct ComingFrom;
    #[doc = include_str!("../docs/network-files.md")]
    struct NetworkFiles;
    #[doc = include_str!("../docs/recovery.md")]
    struct Recovery;
    #[doc = include_str!("../docs/guide/rust-trainer.md")]
    struct RustTrainer;
    #[doc = include_str!("../docs/guide/mpi.md")]
    struct Mpi;
}
