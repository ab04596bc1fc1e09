//! `trainyard train`: one strategy on the engine of the user's choice.

use std::path::PathBuf;

use clap::{ArgMatches, ValueEnum};
use trainyard::{Cluster, Error, Result};

use crate::common_args::{CommonArgs, Prepared};
use crate::comparison::outcome::RunFigures;
use crate::comparison::summary::Summary;
use crate::training::run;
use crate::training::scenario::{DEFAULT_WORKERS, MAX_WORKERS, Scenario};
use crate::training::strategy::Strategy;
use crate::{model, units};

const EXAMPLES: &str = "\
Examples:
  trainyard train churn.csv --label churned --save churn.safetensors
  trainyard train --strategy ssp --engine sim --workers 16 --straggler 3:2.5 --trace ssp.json
  mpirun -n 4 trainyard train --engine mpi --checkpoint-dir checkpoints";

/// The arguments of `trainyard train`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct TrainArgs {
    /// How workers combine what they learn
    #[arg(long, value_enum, default_value_t = Strategy::Allreduce, ignore_case = true)]
    strategy: Strategy,
    /// Where the workers run
    #[arg(long, value_enum, default_value_t = EngineName::Threads)]
    engine: EngineName,
    /// The number of workers [default: 8; under MPI, one a process]
    #[arg(long, value_name = "N", value_parser = worker_count)]
    workers: Option<usize>,
    /// Keep checkpoints here, and resume from the newest
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// Write the model and its preprocessing, for `trainyard predict`
    #[arg(long, value_name = "MODEL")]
    save: Option<PathBuf>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum EngineName {
    /// Threads of this process
    Threads,
    /// The deterministic simulator
    Sim,
    /// One worker in each process that mpirun or srun starts
    Mpi,
}

/// Trains, and returns what belongs on standard output: nothing, under MPI, but on rank 0.
pub fn run(args: &TrainArgs, flags: &ArgMatches) -> Result<Option<String>> {
    let scenario = &args.common.scenario;
    if let Some(flag) = Scenario::first_flag(flags).filter(|_| args.engine != EngineName::Sim) {
        return Err(Error::other(format!(
            "--{flag} describes a simulated cluster; add --engine sim, or leave it out"
        )));
    }
    let workers = args.workers.unwrap_or(DEFAULT_WORKERS);
    match args.engine {
        EngineName::Threads => {
            let assumed = vec![format!("{} on threads", units::show_workers(workers))];
            let cluster = Cluster::threads(workers).into_dynamic();
            train(args, &prepare(args, workers, true)?, cluster, true, assumed)
        }
        EngineName::Sim => {
            let prepared = prepare(args, workers, true)?;
            let cluster = scenario.cluster(workers, &prepared.job)?.into_dynamic();
            let assumed = scenario.describe(&[workers], &prepared.job);
            train(args, &prepared, cluster, true, assumed)
        }
        EngineName::Mpi => train_under_mpi(args),
    }
}

#[cfg(feature = "mpi")]
fn train_under_mpi(args: &TrainArgs) -> Result<Option<String>> {
    let cluster = Cluster::mpi()?;
    let rank = cluster.rank();
    let processes = cluster.world_size();
    if let Some(workers) = args.workers.filter(|&workers| workers != processes) {
        return Err(Error::other(format!(
            "--workers is {workers}, but MPI has one worker a process and started {processes}; \
             leave --workers out, or use `mpirun -n {workers}`"
        )));
    }
    let assumed = vec![format!("{}, one in each MPI process", units::show_workers(processes))];
    let prepared = prepare(args, 1, rank == 0)?;
    crate::training::agreement::check(&cluster, args.strategy, &prepared.job)?;
    train(args, &prepared, cluster.into_dynamic(), rank == 0, assumed)
}

#[cfg(not(feature = "mpi"))]
fn train_under_mpi(_: &TrainArgs) -> Result<Option<String>> {
    Err(Error::other(
        "this build has no MPI engine. Install MPI and libclang (on Debian, libopenmpi-dev and \
         libclang-dev), then build with `cargo build --release --features mpi`",
    ))
}

/// Reads the data for this process's workers. Only the process with rank 0 writes files.
fn prepare(args: &TrainArgs, workers: usize, has_rank_0: bool) -> Result<Prepared> {
    if has_rank_0 {
        args.common.check_outputs(args.save.as_ref())?;
    }
    args.common.prepare(workers, args.checkpoint_dir.is_some())
}

fn train(
    args: &TrainArgs,
    prepared: &Prepared,
    cluster: Cluster<trainyard::Dynamic>,
    has_rank_0: bool,
    assumed: Vec<String>,
) -> Result<Option<String>> {
    let common = &args.common;
    let job = &prepared.job;
    let mut cluster = cluster.keep_timeline(common.has_timeline());
    if let Some(dir) = &args.checkpoint_dir {
        cluster = cluster.checkpoint_dir(dir).allow_resize(true);
    }
    let run = match common.trace.as_ref().filter(|_| has_rank_0) {
        Some(file) => run::run_traced(args.strategy, job, cluster, file)?,
        None => run::run(args.strategy, job, &cluster)?,
    };
    let Some(weights) = run.output(0) else { return Ok(None) };

    let outcomes = vec![RunFigures::measure(args.strategy, job, &run)?];
    let is_simulated = args.engine == EngineName::Sim;
    let summary = Summary::new(job, &prepared.understood, assumed, is_simulated, outcomes)?;
    if let Some(path) = &args.save {
        model::save(path, &prepared.encoder, job.without_padding(weights))?;
    }
    let name = args.strategy.to_string();
    common.write_report(|| Ok(summary.report(&format!("Training with {name}")).run(name, &run)))?;
    common.answer(prepared, &summary, summary.best()).map(Some)
}

fn worker_count(text: &str) -> Result<usize, String> {
    if text.contains(',') {
        return Err("train takes one number; `trainyard compare` sweeps over several".into());
    }
    units::count::<MAX_WORKERS>(text)
}
