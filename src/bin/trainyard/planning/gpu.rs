//! The device: the figures of its data sheet, and the shares of them that real training reaches.

use trainyard::{Error, Result};

use crate::units;

const GIB: f64 = (1 << 30) as f64;

/// How often a forward pass reads or writes each byte of its activations, outside matrix products.
/// It was fitted together with the GPUs' shares; `docs/plan.md` says on what.
pub const ACTIVATION_PASSES: f64 = 4.1;
/// The median error of a step's time, on measured runs that the fit did not see.
pub const MEDIAN_ERROR: f64 = 0.033;
/// The error that nine in ten of those runs stay within. Closer layouts are not told apart.
pub const MARGIN: f64 = 0.11;

#[derive(Clone, Copy)]
pub struct Gpu {
    pub name: &'static str,
    /// The name of its usual network, for `--network`.
    pub network: Option<&'static str>,
    /// Dense bf16 operations a second.
    pub peak: f64,
    pub memory: f64,
    pub memory_bandwidth: f64,
    /// The share of the peak that matrix products reach.
    pub matrix_share: f64,
    /// The share of the peak that flash attention reaches, counting only what the mask leaves.
    pub attention_share: f64,
    /// Whether these are the figures whose error was measured.
    pub is_measured: bool,
}

const A100: Gpu = Gpu {
    name: "A100",
    network: Some("dgx-a100"),
    peak: 312e12,
    memory: 80.0 * GIB,
    memory_bandwidth: 2.039e12,
    matrix_share: 0.81,
    attention_share: 0.31,
    is_measured: true,
};
const A100_40GB: Gpu = Gpu { memory: 40.0 * GIB, memory_bandwidth: 1.555e12, ..A100 };
const H100: Gpu = Gpu {
    name: "H100",
    network: Some("dgx-h100"),
    peak: 989e12,
    memory_bandwidth: 3.35e12,
    matrix_share: 0.66,
    attention_share: 0.18,
    ..A100
};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    #[value(alias = "a100-80gb", alias = "a100_80gb")]
    A100,
    #[value(name = "a100-40gb", alias = "a100_40gb")]
    A100Small,
    #[value(alias = "h100-80gb", alias = "h100_80gb")]
    H100,
}

#[derive(clap::Args)]
#[command(next_help_heading = "GPU")]
pub struct GpuArgs {
    /// The device, which brings its network. The flags below change it, or describe another
    #[arg(long, value_name = "NAME", value_enum, ignore_case = true)]
    gpu: Option<Preset>,
    /// Dense bf16 operations a second, such as 989TFLOPS
    #[arg(long, value_name = "FLOPS", value_parser = flops)]
    peak: Option<f64>,
    /// One GPU's memory, such as 141GB
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    memory: Option<f64>,
    /// The rate of that memory, such as 4.8TB/s
    #[arg(long, value_name = "RATE", value_parser = units::bandwidth)]
    memory_bandwidth: Option<f64>,
    /// The share of the peak that matrix products reach [default: 0.81 on an A100, else 0.66]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    matrix_share: Option<f64>,
    /// The share that flash attention reaches [default: 0.31 on an A100, else 0.18]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    attention_share: Option<f64>,
}

impl GpuArgs {
    pub fn gpu(&self) -> Result<Gpu> {
        let base = match self.gpu {
            Some(Preset::A100) => A100,
            Some(Preset::A100Small) => A100_40GB,
            Some(Preset::H100) => H100,
            None if self.peak.and(self.memory).and(self.memory_bandwidth).is_some() => {
                Gpu { name: "GPU", network: None, ..H100 }
            }
            None => {
                return Err(Error::other(
                    "give --gpu a100, a100-40gb or h100, or describe another device with --peak, \
                     --memory and --memory-bandwidth",
                ));
            }
        };
        let speeds = [self.peak, self.memory_bandwidth, self.matrix_share, self.attention_share];
        Ok(Gpu {
            peak: self.peak.unwrap_or(base.peak),
            memory: self.memory.unwrap_or(base.memory),
            memory_bandwidth: self.memory_bandwidth.unwrap_or(base.memory_bandwidth),
            matrix_share: self.matrix_share.unwrap_or(base.matrix_share),
            attention_share: self.attention_share.unwrap_or(base.attention_share),
            is_measured: speeds.iter().all(Option::is_none),
            ..base
        })
    }
}

fn flops(text: &str) -> Result<f64, String> {
    let text = text.trim().to_lowercase();
    let amount = ["flops", "flop/s"].iter().find_map(|end| text.strip_suffix(end)).unwrap_or(&text);
    let rate = units::amount(amount).filter(|rate| (1e9..=1e18).contains(rate));
    rate.ok_or_else(|| "write a rate from 1GFLOPS to 1000PFLOPS, such as 989TFLOPS".into())
}

fn share(text: &str) -> Result<f64, String> {
    units::number(text, 0.01, 1.0)
}
