//! The flags that describe a GPU.

use anyhow::{Result, bail};
use trainyard::plan::Gpu;

use crate::units;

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
    #[arg(long, value_name = "SHARE")]
    matrix_share: Option<f64>,
    /// The share that flash attention reaches [default: 0.31 on an A100, else 0.18]
    #[arg(long, value_name = "SHARE")]
    attention_share: Option<f64>,
}

impl GpuArgs {
    pub fn gpu(&self) -> Result<Gpu> {
        if self.gpu.is_none() && self.peak.and(self.memory).and(self.memory_bandwidth).is_none() {
            bail!(
                "give --gpu a100, a100-40gb or h100, or describe another device with --peak, \
                 --memory and --memory-bandwidth",
            );
        }
        let (_, base, _) = self.preset();
        Ok(Gpu {
            peak: self.peak.unwrap_or(base.peak),
            memory: self.memory.unwrap_or(base.memory),
            memory_bandwidth: self.memory_bandwidth.unwrap_or(base.memory_bandwidth),
            matrix_share: self.matrix_share.unwrap_or(base.matrix_share),
            attention_share: self.attention_share.unwrap_or(base.attention_share),
        })
    }

    /// The device's name, its figures before the flags change them, and its usual `--network`.
    pub fn preset(&self) -> (&'static str, Gpu, Option<&'static str>) {
        match self.gpu {
            Some(Preset::A100) => ("A100", Gpu::A100, Some("dgx-a100")),
            Some(Preset::A100Small) => ("A100", Gpu::A100_40GB, Some("dgx-a100")),
            Some(Preset::H100) => ("H100", Gpu::H100, Some("dgx-h100")),
            None => ("GPU", Gpu::H100, None),
        }
    }

    /// Whether its speeds are those whose error was measured.
    pub fn is_measured(&self) -> bool {
        self.peak.or(self.memory_bandwidth).or(self.matrix_share).or(self.attention_share).is_none()
    }
}

fn flops(text: &str) -> Result<f64, &'static str> {
    let text = text.trim().to_lowercase();
    let amount = ["flops", "flop/s"].iter().find_map(|end| text.strip_suffix(end)).unwrap_or(&text);
    units::amount(amount).ok_or("write a rate from 1GFLOPS to 1000PFLOPS, such as 989TFLOPS")
}
