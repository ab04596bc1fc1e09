//! `trainyard train`: one strategy on the engine of the user's choice.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{ArgMatches, ValueEnum};
use trainyard::{Cluster, Dynamic, Value};

use crate::cli::common_args::CommonArgs;
use crate::cli::comparison::{RunFigures, Summary};
use crate::cli::training::job::Job;
use crate::cli::training::scenario::{DEFAULT_WORKERS, MAX_WORKERS, Scenario};
use crate::cli::training::strategy::Strategy;
use crate::cli::{model, output, training, units};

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

/// Trains, and returns what belongs on standard output. Under MPI, only rank 0 has anything.
pub fn run(args: &TrainArgs, flags: &ArgMatches) -> Result<Option<String>> {
    let TrainArgs { strategy, engine, ref common, .. } = *args;
    if let Some(flag) = Scenario::first_flag(flags).filter(|_| engine != EngineName::Sim) {
        bail!("--{flag} describes a simulated cluster; add --engine sim, or leave it out");
    }
    let mpi = (engine == EngineName::Mpi).then(|| join_mpi(args)).transpose()?;
    let local_workers = if mpi.is_some() { 1 } else { args.workers.unwrap_or(DEFAULT_WORKERS) };
    // Only the process with rank 0 writes files.
    let has_rank_0 = mpi.as_ref().is_none_or(|(_, rank)| *rank == 0);
    if has_rank_0 {
        common.check_outputs(args.save.as_ref())?;
    }
    let (job, encoder) = &common.prepare(local_workers, args.checkpoint_dir.is_some())?;
    let workers = |count| units::show_count(count, "worker");
    let (cluster, assumed) = if let Some((cluster, _)) = mpi {
        check_agreement(&cluster, strategy, job)?;
        ensure!(
            job.checkpoint_every.is_none() || args.checkpoint_dir.is_some(),
            "under MPI a failure ends the whole job, so --checkpoint-every needs a \
                 --checkpoint-dir to resume from; give one, or leave --checkpoint-every out"
        );
        let assumed = format!("{}, one in each MPI process", workers(cluster.world_size()));
        (cluster, vec![assumed])
    } else if engine == EngineName::Sim {
        let assumed = common.scenario.describe(&[local_workers], job.step_time);
        (job.cluster(local_workers)?.into_dynamic(), assumed)
    } else {
        let assumed = format!("{} on threads", workers(local_workers));
        (Cluster::threads(local_workers).into_dynamic(), vec![assumed])
    };

    let mut cluster = cluster.keep_timeline(common.has_timeline());
    if let Some(dir) = &args.checkpoint_dir {
        cluster = cluster.checkpoint_dir(dir).allow_resize(true);
    }
    let train = |cluster| training::run(strategy, job, &cluster);
    let run = match common.trace.as_ref().filter(|_| has_rank_0) {
        Some(file) => output::replace_with(file, |draft| train(cluster.trace_to(draft)))?,
        None => train(cluster)?,
    };
    let Some(weights) = run.output(0) else { return Ok(None) };

    let outcomes = vec![RunFigures::measure(strategy, job, &run)?];
    let summary = Summary::new(job, assumed, engine == EngineName::Sim, outcomes)?;
    if let Some(path) = &args.save {
        model::save(path, encoder, job.without_padding(weights))?;
    }
    let title = format!("Training with {strategy}");
    common.write_report(|| Ok(summary.report(&title).run(strategy, &run)))?;
    common.answer(&summary, summary.best()).map(Some)
}

/// The cluster that the launcher started, and this process's rank in it.
#[cfg(feature = "mpi")]
fn join_mpi(args: &TrainArgs) -> Result<(Cluster<Dynamic>, usize)> {
    let cluster = Cluster::mpi()?;
    let rank = cluster.rank();
    let processes = cluster.world_size();
    if let Some(workers) = args.workers.filter(|&workers| workers != processes) {
        bail!(
            "--workers is {workers}, but MPI has one worker a process and started {processes}; \
             leave --workers out, or use `mpirun -n {workers}`"
        );
    }
    Ok((cluster.into_dynamic(), rank))
}

#[cfg(not(feature = "mpi"))]
fn join_mpi(_: &TrainArgs) -> Result<(Cluster<Dynamic>, usize)> {
    bail!(
        "this build has no MPI engine. Install MPI and libclang (on Debian, libopenmpi-dev and \
         libclang-dev), then build with `cargo build --release --features mpi`"
    )
}

/// Fails in every process unless all have the same training rows, classes, settings and strategy.
///
/// Each process reads the data and its flags for itself, and takes its share of every batch by row
/// number. With different files or settings they would still train, and give a wrong model.
fn check_agreement(cluster: &Cluster<Dynamic>, strategy: Strategy, job: &Job) -> Result<()> {
    let mut own =
        format!("{} classes in {} --strategy {strategy}", job.data.classes, job.identity());
    own.extend(job.checkpoint_every.map(|steps| format!(" --checkpoint-every {steps}")));
    let run = cluster.run(async |worker| worker.allgather(Value(own.clone())).await)?;
    let jobs: Vec<_> = run.outputs()[0].iter().map(|job| &job.0).collect();
    let differing: Vec<_> = (1..jobs.len()).filter(|&rank| jobs[rank] != jobs[0]).collect();
    let Some(&rank) = differing.first() else { return Ok(()) };
    let count = format!("{} of {}", differing.len(), jobs.len());
    let examples = format!("  rank 0 has {}\n  rank {rank} has {}", jobs[0], jobs[rank]);
    bail!(
        "the processes have different data or flags: {count} differ from rank 0\n{examples}\n\
         Give every process the same flags and the whole of the same file; each takes its own share \
         of the rows."
    )
}

fn worker_count(text: &str) -> Result<usize, String> {
    if text.contains(',') {
        return Err("train takes one number; `trainyard compare` sweeps over several".into());
    }
    units::count::<MAX_WORKERS>(text)
}
