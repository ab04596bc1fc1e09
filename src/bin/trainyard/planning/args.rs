//! The flags of `trainyard plan`, and the job and the clusters that they describe.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use trainyard::{Error, Noise, Result};

use super::config;
use super::crashes::Crashes;
use super::gpu::{Gpu, GpuArgs};
use super::job::{Job, Machines};
use super::search::{Fixed, MAX_GPUS};
use super::transformer::{Design, MAX_LENGTH, Sizes, Transformer};
use crate::training::network::NetworkArgs;
use crate::training::scenario::{self, Spread, Straggler};
use crate::units::{self, count};

const EXAMPLES: &str = "\
Examples:
  trainyard plan config.json --gpu h100 --gpus 512 --batch 1024 --sequence 4096
  trainyard plan config.json --gpu h100 --gpus 256,512 --batch 1024 --sequence 4096 \\
      --tokens 2T --crash-every 8h --checkpoint-time 1m --restart-delay 10m --report plan.html
  trainyard plan --layers 32 --hidden 4096 --gpu a100 --gpus 64 --batch 512 --sequence 2048 \\
      --tensor 1 --pipeline 1 --sharding full --micro-batch 8 --recompute full --json";

const MAX_SIZES: usize = 64;
/// On a network without nodes, the most GPUs that split a matrix or hold one hybrid copy.
const USUAL_NODE: usize = 8;

/// The arguments of `trainyard plan`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(mut_arg("network", |flag| flag.help(
    "Nodes of eight GPUs, or a file such as `trainyard calibrate` writes [default: that of --gpu]"
)))]
pub struct Args {
    /// A Hugging Face config.json of a dense decoder, or its folder
    config: Option<PathBuf>,
    /// The number of GPUs, or several, such as 128,256,512
    #[arg(long, value_name = "N,...", value_delimiter = ',', required = true)]
    #[arg(value_parser = count::<MAX_GPUS>)]
    gpus: Vec<usize>,
    /// Sequences in a step, over all GPUs
    #[arg(long, value_name = "N", value_parser = count::<MAX_LENGTH>)]
    batch: usize,
    /// Tokens in a sequence
    #[arg(long, value_name = "N", value_parser = count::<MAX_LENGTH>)]
    sequence: usize,
    /// Whether attention is flash attention
    #[arg(long, value_name = "yes|no", default_value = "yes", action = clap::ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    flash: bool,
    /// Say how many days this many tokens take, such as 300B or 15T
    #[arg(long, value_name = "N", value_parser = tokens)]
    pub tokens: Option<f64>,
    #[command(flatten)]
    sizes: Sizes,
    #[command(flatten)]
    gpu: GpuArgs,
    #[command(flatten)]
    pub fixed: Fixed,
    #[command(flatten)]
    pub network: NetworkArgs,
    /// Sites train apart, and average their weights once in this many steps [default: 1]
    #[arg(long, value_name = "STEPS", value_parser = count::<MAX_LENGTH>, requires = "sites")]
    sync_every: Option<usize>,
    /// A GPU (from 0) and how many times slower it is; may be repeated [default: none]
    #[arg(long, value_name = "RANK:FACTOR", value_delimiter = ',')]
    #[arg(value_parser = scenario::straggler)]
    straggler: Vec<Straggler>,
    /// How computing times vary: a log-normal sigma, `exponential` or `none` [default: none]
    #[arg(long, value_name = "SIGMA", value_parser = scenario::spread)]
    noise: Option<Spread>,
    /// Decides the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The mean time between crashes in the whole cluster, such as 8h [default: no crashes]
    #[arg(long, value_name = "TIME", value_parser = scenario::crash_gap)]
    #[arg(requires = "checkpoint_time", allow_hyphen_values = true)]
    crash_every: Option<Duration>,
    /// How long training stops for a checkpoint
    #[arg(long, value_name = "TIME", value_parser = units::time)]
    #[arg(requires = "crash_every", allow_hyphen_values = true)]
    checkpoint_time: Option<Duration>,
    /// How long the job is down after a crash
    #[arg(long, value_name = "TIME", value_parser = units::time, default_value = "1s")]
    #[arg(requires = "crash_every", allow_hyphen_values = true)]
    restart_delay: Duration,
    /// Print JSON in place of the tables
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Write a page with the verdict, the tables and the timeline of the first layout
    #[arg(long, value_name = "FILE.html", help_heading = "Output")]
    pub report: Option<PathBuf>,
    /// Write a Perfetto trace of a step of the first layout
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub trace: Option<PathBuf>,
}

impl Args {
    pub fn config(&self) -> Option<PathBuf> {
        self.config.as_deref().map(config::locate)
    }

    pub fn job(&self) -> Result<Job> {
        let model = match self.config() {
            Some(path) => config::read(&path, self.sizes)?,
            None => Transformer::new(self.sizes, Design::gpt(self.sequence))?,
        };
        let Self { batch, sequence, flash: has_flash, .. } = *self;
        let sync_every = self.sync_every.filter(|_| self.network.sites() > 1).unwrap_or(1);
        Ok(Job { model, gpu: self.gpu.gpu()?, batch, sequence, has_flash, sync_every })
    }

    /// From the smallest to the largest.
    pub fn clusters(&mut self, gpu: &Gpu) -> Result<Vec<Machines>> {
        if let Some(name) = gpu.network {
            self.network.default_to(name);
        }
        self.gpus.sort_unstable();
        self.gpus.dedup();
        if self.gpus.len() > MAX_SIZES {
            return Err(Error::other(format!(
                "--gpus has more than the limit of {MAX_SIZES} sizes"
            )));
        }
        let (most, mut named) = (self.gpus[self.gpus.len() - 1], HashSet::new());
        for (rank, _) in scenario::slow_ones(&self.straggler) {
            if rank >= most {
                return Err(Error::other(format!(
                    "--straggler names GPU {rank}, but the GPUs are numbered 0 to {}",
                    most - 1
                )));
            } else if !named.insert(rank) {
                return Err(Error::other(format!("--straggler names GPU {rank} twice")));
            }
        }
        self.gpus.iter().map(|&gpus| self.machines(gpus)).collect()
    }

    fn machines(&self, gpus: usize) -> Result<Machines> {
        let (sites, node) = (self.network.sites(), self.network.site()?.workers_per_node());
        let unit = sites.saturating_mul(node.unwrap_or(1));
        if sites > 1 && !gpus.is_multiple_of(unit) {
            return Err(Error::other(format!(
                "{gpus} GPUs do not make {sites} equal sites; make --gpus a multiple of {unit}"
            )));
        }
        let stragglers = scenario::slow_ones(&self.straggler).filter(|&(rank, _)| rank < gpus);
        Ok(Machines {
            gpus,
            sites,
            node: node.unwrap_or(USUAL_NODE),
            network: self.network.network(gpus)?,
            stragglers: stragglers.collect(),
            noise: match self.noise {
                None | Some(Spread::None) => None,
                Some(Spread::LogNormal(sigma)) => Some(Noise::log_normal(sigma)),
                Some(Spread::Exponential) => Some(Noise::exponential()),
            },
            seed: self.seed,
        })
    }

    pub fn crashes(&self) -> Option<Crashes> {
        Some(Crashes {
            every: self.crash_every?.as_secs_f64(),
            checkpoint: self.checkpoint_time?.as_secs_f64(),
            restart: self.restart_delay.as_secs_f64(),
        })
    }

    /// What is assumed of the cluster, a line each.
    pub fn describe_cluster(&self) -> Vec<String> {
        let mut lines = self.network.describe();
        let slow = scenario::slow_ones(&self.straggler);
        lines.extend(slow.map(|(rank, by)| format!("GPU {rank} is {by} times slower")));
        lines.extend(match self.noise {
            None | Some(Spread::None) => None,
            Some(Spread::LogNormal(sigma)) => {
                Some(format!("computing times vary at random (log-normal, sigma {sigma})"))
            }
            Some(Spread::Exponential) => {
                Some("computing times vary at random (exponential)".into())
            }
        });
        lines.extend(self.crashes().map(|Crashes { every, checkpoint, restart }| {
            let [every, checkpoint, restart] = [every, checkpoint, restart].map(units::show_span);
            format!(
                "a crash every {every} on average stops the job for {restart}; a checkpoint takes \
                 {checkpoint}"
            )
        }));
        lines
    }
}

fn tokens(text: &str) -> Result<f64, String> {
    let tokens = units::amount(text).filter(|tokens| (1.0..=1e18).contains(tokens));
    tokens.ok_or_else(|| "write a number from 1 to 1e18, such as 300B, 15T or 1.4e12".into())
}
