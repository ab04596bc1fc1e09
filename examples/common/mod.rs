//! What the examples share: their command line, their data, a network and a seeded generator.

// Each example compiles this module for itself, and uses a part of it.
#![allow(dead_code)]

pub mod data;
pub mod mixed;
pub mod network;
pub mod words;

use std::path::PathBuf;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use trainyard::{Cluster, Dynamic, Result, Run, Sim};

/// A generator that gives the same numbers on every machine. Streams of one seed are independent,
/// so a rank or a round makes a good `stream`.
pub fn generator(seed: u64, stream: u64) -> ChaCha8Rng {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    generator.set_stream(stream);
    generator
}

/// Holds the examples to two rules that are stricter than the defaults: each reduction is made from
/// one line, and no send relies on a buffer, so that their patterns also suit NCCL.
pub fn checked<E: trainyard::Engine>(cluster: Cluster<E>) -> Cluster<E> {
    cluster.check_call_lines(true).synchronous_sends(true)
}

/// A simulated cluster with those checks, for tests.
pub fn simulated(workers: usize) -> Cluster<Sim> {
    checked(Cluster::simulated(workers))
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Engine {
    Threads,
    Sim,
    #[cfg(feature = "mpi")]
    Mpi,
}

// The arguments of every example. One with more of its own takes these in by `#[command(flatten)]`.
#[derive(Debug, clap::Parser)]
pub struct Launch {
    /// Data to learn from, in place of the built-in data
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Where to run; `mpi` needs the Cargo feature of that name
    #[arg(long, default_value = "sim")]
    pub engine: Engine,
    /// How many workers; under MPI, there is one in each process
    #[arg(long, value_name = "N")]
    pub workers: Option<usize>,
    /// Store the trainer's checkpoints here, if it takes any, and resume from them; MPI needs it
    #[arg(long, value_name = "DIR")]
    pub checkpoint_dir: Option<PathBuf>,
}

impl Launch {
    /// The chosen engine, with `workers` workers unless `--workers` is given.
    pub fn cluster(&self, workers: usize) -> Result<Cluster<Dynamic>> {
        let workers = self.workers.unwrap_or(workers);
        let cluster = checked(match self.engine {
            Engine::Threads => Cluster::threads(workers).into_dynamic(),
            Engine::Sim => Cluster::simulated(workers).into_dynamic(),
            #[cfg(feature = "mpi")]
            Engine::Mpi => Cluster::mpi()?.into_dynamic(),
        });
        Ok(match &self.checkpoint_dir {
            Some(dir) => cluster.checkpoint_dir(dir),
            None => cluster,
        })
    }

    /// Such as "4 workers, 1.20s of simulated time".
    pub fn describe<T>(&self, run: &Run<T>) -> String {
        let clock = if self.engine == Engine::Sim { "simulated" } else { "wall" };
        format!("{} workers, {:.2?} of {clock} time", run.workers().len(), run.elapsed())
    }
}

/// Prints about ten points of a series, ending with its last. `step` is what its steps are called.
pub fn print_curve<T>(run: &Run<T>, series: &str, step: &str) {
    // A run of no steps has recorded nothing.
    let points = run.series(series).unwrap_or_default();
    for point in points.iter().rev().step_by(points.len().div_ceil(10).max(1)).rev() {
        println!("{step} {:>4}  {series} {:.4}", point.step, point.value);
    }
}
