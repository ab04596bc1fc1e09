//! The `trainyard` command line: its arguments, its logs and its exit status.
//!
//! It is in the library only so that the Python package can carry it too, and is no part of the API.

mod benchmarks;
mod calibrate;
mod common_args;
mod compare;
mod comparison;
mod data;
mod input;
mod model;
mod output;
mod plan;
mod predict;
mod progress;
mod text;
mod train;
mod training;
mod units;

use std::ffi::OsString;
use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use tracing::Level;
use tracing_subscriber::filter::{EnvFilter, LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;

const EXAMPLES: &str = "\
Examples:
  trainyard plan config.json --gpu h100 --gpus 512 --batch 1024 --sequence 4096
  trainyard calibrate nccl-tests.txt --output cluster.json
  trainyard compare --workers 2,4,8,16 --network cluster.json --report report.html
  trainyard train churn.csv --save churn.safetensors
  trainyard predict churn.safetensors new.csv

To find hangs, wrong training and lost checkpoints, run a PyTorch script with trainyard-run, from
the Python package, or test a Rust trainer with the library.

Logs go to standard error. Set RUST_LOG=info to see more of them.";

/// Find out on a laptop how a distributed training job would do on the cluster.
#[derive(Parser)]
#[command(name = "trainyard", version, after_help = EXAMPLES)]
enum CommandLine {
    /// Find how to lay a transformer out on a cluster of GPUs: what fits, and what is quickest
    Plan(plan::PlanArgs),
    /// Fit a simulated network to the output of nccl-tests or the OSU benchmarks
    Calibrate(calibrate::CalibrateArgs),
    /// Compare allreduce, parameter servers and local steps on a simulated cluster
    Compare(compare::CompareArgs),
    /// Run one of those strategies, on threads, in the simulator or under MPI
    Train(train::TrainArgs),
    /// Classify rows with a model that `train --save` wrote
    Predict(predict::PredictArgs),
}

fn run(flags: &ArgMatches) -> Result<()> {
    let text = match CommandLine::from_arg_matches(flags).unwrap_or_else(|error| error.exit()) {
        CommandLine::Compare(args) => Some(compare::run(&args)?),
        CommandLine::Train(args) => train::run(&args, flags)?,
        CommandLine::Predict(args) => return predict::run(&args),
        CommandLine::Calibrate(args) => Some(calibrate::run(&args)?),
        CommandLine::Plan(args) => Some(plan::run(args)?),
    };
    text.map_or(Ok(()), |text| output::print(format!("{text}\n").as_bytes()))
}

fn start_logging() {
    let wanted =
        EnvFilter::builder().with_default_directive(LevelFilter::WARN.into()).from_env_lossy();
    // The library logs the cause of a failed run, which `main` prints anyway.
    let is_asked_for = std::env::var_os(EnvFilter::DEFAULT_ENV).is_some();
    tracing_subscriber::fmt()
        .with_env_filter(wanted)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .finish()
        .with(filter_fn(move |event| is_asked_for || *event.level() != Level::ERROR))
        .init();
}

/// Runs the program, once in a process, and gives its exit status. The first argument is its name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let flags = CommandLine::command().get_matches_from(arguments);
    start_logging();
    let Err(error) = run(&flags) else { return 0 };
    // The library's error already holds the text of its cause, which `anyhow` would print again.
    output::remark(format_args!("error: {}", trainyard::Error::from(error)));
    1
}
