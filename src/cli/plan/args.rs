//! The flags of `trainyard plan`, and the job and the clusters that they describe.

use std::fmt::Debug;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{BoolishValueParser, TypedValueParser};
use trainyard::plan::{Crashes, Fixed, Framework, MAX_GPUS, Machines, Measured, Precision};
use trainyard::plan::{Recompute, Sharding, Sizes, Transformer, Workload};

use super::gpu::GpuArgs;
use super::{name, reword};
use crate::cli::training::network::NetworkArgs;
use crate::cli::training::scenario::{self, Straggler, Variation, straggler};
use crate::cli::units;

const EXAMPLES: &str = "\
Examples:
  trainyard plan config.json --gpu h100 --gpus 512 --batch 1024 --sequence 4096 --framework megatron
  trainyard plan config.json --gpu h100 --gpus 256,512 --batch 1024 --sequence 4096 \\
      --tokens 2T --crash-every 8h --checkpoint-time 1m --restart-delay 10m --report plan.html
  trainyard plan --layers 32 --hidden 4096 --gpu a100 --gpus 64 --batch 512 --sequence 2048 \\
      --tensor 1 --pipeline 1 --sharding full --micro-batch 8 --recompute full --json";

const LAYOUT: &str = "Layout (what is left out is searched)";
const MAX_CONFIG_MIB: u64 = 16;

/// The arguments of `trainyard plan`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
#[command(mut_arg("network", |flag| flag.help(
    "dgx-a100, dgx-h100, dgx-b200, gb200-nvl72, or a file such as `trainyard calibrate` writes \
     [default: that of --gpu]"
)))]
pub struct PlanArgs {
    /// A Hugging Face config.json, or its folder
    config: Option<PathBuf>,
    /// The number of GPUs, or several, such as 128,256,512
    #[arg(long, value_name = "N,...", value_delimiter = ',', required = true)]
    #[arg(value_parser = units::count::<MAX_GPUS>)]
    gpus: Vec<usize>,
    /// Sequences in a step, over all GPUs
    #[arg(long, value_name = "N")]
    batch: usize,
    /// Tokens in a sequence
    #[arg(long, value_name = "N")]
    sequence: usize,
    /// megatron, torchtitan, nanotron, llm-foundry or transformers [default: typical times, and
    /// memory enough for each]
    #[arg(long, value_name = "NAME", value_parser = framework)]
    framework: Option<Framework>,
    /// The type of a layer's products: bf16 or fp8
    #[arg(long, value_name = "TYPE", value_parser = one_of(Precision::ALL), default_value = "bf16")]
    precision: Precision,
    /// Your own time for a step of the layout that the flags give, on the first of --gpus. It sets
    /// the level for all other layouts, which are then searched
    #[arg(long, value_name = "TIME", value_parser = units::time, allow_hyphen_values = true)]
    measured_step: Option<Duration>,
    /// Whether attention is flash attention
    #[arg(long, value_name = "yes|no", default_value = "yes", action = clap::ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    flash: bool,
    /// Say how many days this many tokens take, such as 300B or 15T
    #[arg(long, value_name = "N", value_parser = tokens)]
    tokens: Option<f64>,

    /// The number of layers
    #[arg(long, value_name = "N", help_heading = "Model")]
    layers: Option<usize>,
    /// The model's width
    #[arg(long, value_name = "N", help_heading = "Model")]
    hidden: Option<usize>,
    /// Attention heads [default: hidden / 128]
    #[arg(long, value_name = "N", help_heading = "Model")]
    heads: Option<usize>,
    /// Heads of keys and values [default: as many as --heads]
    #[arg(long, value_name = "N", help_heading = "Model")]
    kv_heads: Option<usize>,
    /// The width of the feed-forward layer [default: 4 × hidden]
    #[arg(long, value_name = "N", help_heading = "Model")]
    ffn: Option<usize>,
    /// The number of words [default: 50304]
    #[arg(long, value_name = "N", help_heading = "Model")]
    vocabulary: Option<usize>,

    #[command(flatten)]
    pub gpu: GpuArgs,

    /// GPUs that split each matrix
    #[arg(long, value_name = "N", help_heading = LAYOUT)]
    tensor: Option<usize>,
    /// Whether those also split the tokens between products [default: yes]
    #[arg(long, value_name = "yes|no", help_heading = LAYOUT)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    sequence_parallel: Option<bool>,
    /// GPUs that split each sequence
    #[arg(long, value_name = "N", help_heading = LAYOUT)]
    context: Option<usize>,
    /// GPUs that split a layer's experts
    #[arg(long, value_name = "N", help_heading = LAYOUT)]
    expert: Option<usize>,
    /// Stages that split the layers, on a 1F1B schedule
    #[arg(long, value_name = "N", help_heading = LAYOUT)]
    pipeline: Option<usize>,
    /// Separate runs of layers in each stage
    #[arg(long, value_name = "N", help_heading = LAYOUT)]
    interleave: Option<usize>,
    /// What the data-parallel replicas split: none (DDP), optimizer (ZeRO-1), full (FSDP, ZeRO-3) or
    /// hybrid (full inside each node)
    #[arg(long, value_name = "KIND", value_parser = one_of(Sharding::ALL), help_heading = LAYOUT)]
    sharding: Option<Sharding>,
    /// Sequences that a replica takes at once
    #[arg(long, value_name = "N", help_heading = LAYOUT)]
    micro_batch: Option<usize>,
    /// Which activations are made again for the backward pass: none, selective (attention's scores,
    /// or what torchtitan means by it) or full
    #[arg(long, value_name = "KIND", value_parser = one_of(Recompute::ALL), help_heading = LAYOUT)]
    recompute: Option<Recompute>,

    #[command(flatten)]
    pub network: NetworkArgs,
    /// Sites train apart, and average their weights once in this many steps [default: 1]
    #[arg(long, value_name = "STEPS", requires = "sites")]
    sync_every: Option<usize>,
    /// A GPU (from 0) and how many times slower it is; may be repeated [default: none]
    #[arg(long, value_name = "RANK:FACTOR", value_delimiter = ',', value_parser = straggler)]
    straggler: Vec<Straggler>,
    /// How computing times vary: a log-normal sigma, `exponential` or `none`
    #[arg(long, value_name = "SIGMA", value_parser = scenario::variation, default_value = "none")]
    noise: Variation,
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

impl PlanArgs {
    /// A model's folder stands for the configuration in it.
    pub fn config(&self) -> Option<PathBuf> {
        self.config.clone().map(|path| if path.is_dir() { path.join("config.json") } else { path })
    }

    pub fn workload(&self) -> Result<Workload> {
        let Self { layers, hidden, heads, kv_heads, ffn, vocabulary, .. } = *self;
        let sizes = Sizes { layers, hidden, heads, kv_heads, ffn, vocabulary };
        let model = match self.config() {
            Some(path) => read_config(&path, sizes).context(path.display().to_string())?,
            None => Transformer::gpt(sizes, self.sequence).map_err(reword)?,
        };
        let mut job = Workload::new(model, self.gpu.gpu()?, self.batch, self.sequence);
        job.framework = self.framework;
        job.precision = self.precision;
        job.attention_share = self.gpu.attention_share;
        job.measured = self.measured_step.map(|step| Measured { gpus: self.gpus[0], step });
        job.flash = self.flash;
        job.tokens = self.tokens;
        job.sync_every = self.sync_every.filter(|_| self.network.sites > 1).unwrap_or(1);
        if let (Some(every), Some(checkpoint)) = (self.crash_every, self.checkpoint_time) {
            job.crashes = Some(Crashes { every, checkpoint, restart: self.restart_delay });
        }
        Ok(job)
    }

    pub fn fixed(&self) -> Fixed {
        let Self { tensor, pipeline, interleave, sharding, micro_batch, recompute, .. } = *self;
        let Self { sequence_parallel, context, expert, .. } = *self;
        Fixed {
            tensor,
            sequence_parallel,
            context,
            expert,
            pipeline,
            interleave,
            sharding,
            micro_batch,
            recompute,
        }
    }

    /// The clusters come in order of their size.
    pub fn clusters(&mut self) -> Result<Vec<Machines>> {
        if let Some(preset) = self.gpu.preset {
            self.network.default_to(preset.network);
        }
        self.gpus.sort_unstable();
        self.gpus.dedup();
        scenario::check_stragglers(&self.straggler, self.gpus[self.gpus.len() - 1], "GPU")?;
        let mut clusters = Vec::new();
        for &gpus in &self.gpus {
            let mut machines = Machines::new(gpus, self.network.network(gpus, "--gpus")?);
            machines.sites = self.network.sites;
            machines.stragglers = scenario::slow_ones(&self.straggler, gpus);
            machines.noise = self.noise.clone().map(|(noise, _)| noise);
            machines.seed = self.seed;
            clusters.push(machines);
        }
        Ok(clusters)
    }

    /// What is assumed of the cluster, a line each.
    pub fn describe_cluster(&self, job: &Workload) -> Vec<String> {
        let mut lines = self.network.describe();
        for (rank, slowdown) in self.straggler.iter().flatten() {
            lines.push(format!("GPU {rank} is {slowdown} times slower"));
        }
        if let Some((_, name)) = &self.noise {
            lines.push(format!("computing times vary at random ({name})"));
        }
        if let Some(Crashes { every, checkpoint, restart }) = job.crashes {
            let [every, checkpoint, restart] =
                [every, checkpoint, restart].map(|time| units::show_span(time.as_secs_f64()));
            lines.push(format!(
                "a crash every {every} on average stops the job for {restart}; a checkpoint takes \
                 {checkpoint}"
            ));
        }
        lines
    }
}

fn read_config(path: &Path, sizes: Sizes) -> Result<Transformer> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take((MAX_CONFIG_MIB << 20) + 1);
    file.read_to_end(&mut bytes)?;
    let advice = "give the model's config.json, not its weights";
    ensure!(file.limit() > 0, "it is over the limit of {MAX_CONFIG_MIB} MiB; {advice}");
    Transformer::from_config(&encoding_rs::UTF_8.decode(&bytes).0, sizes).map_err(reword)
}

fn one_of<T: Copy + Debug + Send + Sync>(kinds: &'static [T]) -> impl TypedValueParser<Value = T> {
    move |text: &str| {
        let kind = kinds.iter().copied().find(|kind| name(kind).eq_ignore_ascii_case(text));
        kind.ok_or_else(|| format!("it must be one of {}", name(kinds)))
    }
}

fn framework(text: &str) -> Result<Framework, String> {
    Framework::named(text).map_err(super::with_flags)
}

fn tokens(text: &str) -> Result<f64, &'static str> {
    units::amount(text).ok_or("write a number from 1 to 1e18, such as 300B, 15T or 1.4e12")
}
