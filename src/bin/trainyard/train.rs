//! `trainyard train`: one strategy on the engine of the user's choice.

use std::path::PathBuf;

use clap::ValueEnum;
use trainyard::{Cluster, Error, Result};

use crate::digits;
use crate::job::{Job, Settings};
use crate::outcome::{self, Outcome};
use crate::scenario::Scenario;
use crate::strategy::Strategy;

/// The arguments of `trainyard train`.
#[derive(clap::Args)]
pub struct Args {
    /// How workers combine what they learn
    #[arg(long, value_enum, default_value_t = Strategy::Allreduce)]
    strategy: Strategy,
    /// Where the workers run
    #[arg(long, value_enum, default_value_t = Engine::Threads)]
    engine: Engine,
    /// The number of workers [default: 8; under MPI, one a process]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// Keep checkpoints here, and resume from the newest
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Engine {
    /// Threads of this process
    Threads,
    /// The deterministic simulator
    Sim,
    /// One worker in each process that mpirun or srun starts
    Mpi,
}

/// Trains, and returns what belongs on standard output: nothing, under MPI, but on rank 0.
pub fn run(args: &Args) -> Result<Option<String>> {
    let workers = args.workers.unwrap_or(8);
    match args.engine {
        Engine::Threads => train(args, Cluster::threads(workers)).map(Some),
        Engine::Sim => train(args, Scenario::with_workers(workers).cluster()).map(Some),
        Engine::Mpi => train_under_mpi(args),
    }
}

#[cfg(feature = "mpi")]
fn train_under_mpi(args: &Args) -> Result<Option<String>> {
    let cluster = Cluster::mpi()?;
    let (rank, processes) = (cluster.rank(), cluster.world_size());
    if let Some(workers) = args.workers.filter(|&workers| workers != processes) {
        return Err(Error::other(format!(
            "--workers is {workers}, but MPI has one worker a process and started {processes}; \
             leave --workers out, or use `mpirun -n {workers}`"
        )));
    }
    Ok(Some(train(args, cluster)?).filter(|_| rank == 0))
}

#[cfg(not(feature = "mpi"))]
fn train_under_mpi(_: &Args) -> Result<Option<String>> {
    Err(Error::other(
        "this build has no MPI engine. Install MPI and libclang (on Debian, libopenmpi-dev and \
         libclang-dev), then build with `cargo build --release --features mpi`",
    ))
}

fn train(args: &Args, mut cluster: Cluster<impl trainyard::Engine>) -> Result<String> {
    let mut settings = Settings::default();
    if let Some(dir) = &args.checkpoint_dir {
        cluster = cluster.checkpoint_dir(dir);
        settings.checkpoint_every = Some(80);
    }
    let job = Job::new(digits::load()?, settings);
    let mut outcomes = [Outcome::measure(args.strategy, &job, &cluster)?];
    outcome::set_common_target(&mut outcomes);
    let [outcome] = outcomes;
    if args.json {
        return serde_json::to_string_pretty(&outcome).map_err(Error::other);
    }
    Ok(format!(
        "{} on {} workers: test accuracy {:.1}%, test log-loss {:.4}, {:.3} s",
        outcome.strategy,
        cluster.world_size(),
        100.0 * outcome.test_accuracy,
        outcome.test_log_loss,
        outcome.seconds
    ))
}
