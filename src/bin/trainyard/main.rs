//! The `trainyard` command line: its arguments, its logs and its exit status.

mod compare;
mod data;
mod digits;
mod job;
mod outcome;
mod resume;
mod scenario;
mod softmax;
mod strategy;
mod train;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};
use trainyard::{Error, Result};

use crate::compare::Comparison;
use crate::job::{Job, Settings};
use crate::scenario::Scenario;

/// Try distributed training strategies on a simulated cluster.
#[derive(Parser)]
#[command(
    version,
    after_help = "Logs go to standard error. Set RUST_LOG=info to see more of them."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a classifier of handwritten digits in five ways, on 8 simulated workers of which one is slow
    Compare {
        /// Print a JSON list, one object per strategy, in place of the table
        #[arg(long)]
        json: bool,
    },
    /// Train in one way, on threads, in the simulator or under MPI
    Train(train::Args),
}

impl Command {
    /// Does the work, and returns what belongs on standard output.
    fn run(self) -> Result<Option<String>> {
        match self {
            Self::Compare { json } => {
                let job = Job::new(digits::load()?, Settings::default());
                let comparison = Comparison::run(&job, &Scenario::default())?;
                if json {
                    serde_json::to_string_pretty(comparison.rows()).map(Some).map_err(Error::other)
                } else {
                    Ok(Some(comparison.to_string()))
                }
            }
            Self::Train(args) => train::run(&args),
        }
    }
}

fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        // A reader such as `head` has seen all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt()
        .with_env_filter(
            EnvFilter::builder().with_default_directive(LevelFilter::WARN.into()).from_env_lossy(),
        )
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .init();

    match arguments.command.run().and_then(|text| text.as_deref().map_or(Ok(()), print)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // If standard error is closed too, the exit status is all that is left to say it with.
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
