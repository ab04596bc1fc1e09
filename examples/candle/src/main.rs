//! A character-level transformer in candle, trained through trainyard. `docs/tensors.md` explains it.

mod adamw;
mod glue;
mod model;
mod plain;
mod sums;
#[cfg(test)]
mod tests;
mod text;
mod train;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use trainyard::Cluster;

use crate::text::Text;
use crate::train::{Settings, train};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Engine {
    Threads,
    Sim,
    #[cfg(feature = "mpi")]
    Mpi,
    /// One loop in candle alone, to compare with; it ignores the flags that concern workers
    Plain,
}

/// Trains a transformer to predict the next character of a text.
#[derive(Parser)]
struct Args {
    /// Any text, which may be compressed with gzip
    file: PathBuf,
    /// Where to run; `mpi` needs the Cargo feature of that name
    #[arg(long, default_value = "threads")]
    engine: Engine,
    /// How many workers; under MPI, there is one in each process
    #[arg(long, default_value_t = 2)]
    workers: usize,
    /// Save checkpoints here, and resume from the newest, on any number of workers
    #[arg(long, value_name = "DIR", required_if_eq("engine", "mpi"))]
    checkpoints: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

fn main() -> Result<()> {
    let Args { file, engine, workers, checkpoints, settings } = Args::parse();
    ensure!(settings.rate > 0.0 && settings.rate.is_finite(), "--rate must be a positive number");
    let text = Text::read(&file)?;
    let mut cluster = match engine {
        Engine::Threads => Cluster::threads(workers).into_dynamic(),
        Engine::Sim => Cluster::simulated(workers).into_dynamic(),
        #[cfg(feature = "mpi")]
        Engine::Mpi => Cluster::mpi()?.into_dynamic(),
        Engine::Plain => return plain::train(&text, settings).map(|weights| report(&weights)),
    };
    if let Some(dir) = checkpoints {
        cluster = cluster.checkpoint_dir(dir).allow_resize(true);
    }
    let run = cluster.run(async |w| Ok(train(w, &text, settings).await?))?;
    if let Some(weights) = run.output(0) {
        report(weights);
    }
    Ok(())
}

/// The checksum shows whether two runs ended in the same bits.
fn report(weights: &[f32]) {
    let mut checksum = flate2::Crc::new();
    weights.iter().for_each(|weight| checksum.update(&weight.to_le_bytes()));
    println!("{} weights, checksum {:08x}", weights.len(), checksum.sum());
}
