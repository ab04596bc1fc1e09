//! The flags of `trainyard plan` that describe the GPU.

use anyhow::{Result, ensure};
use trainyard::plan::{Gpu, Preset};

use super::with_flags;
use crate::cli::units;

#[derive(clap::Args)]
#[command(next_help_heading = "GPU")]
pub struct GpuArgs {
    /// a100, a100-40gb, h100, h200, b200 or gb200, which brings its network. The flags below change
    /// it, or describe another
    #[arg(long = "gpu", value_name = "NAME")]
    #[arg(value_parser = |name: &str| Preset::named(name).map_err(with_flags))]
    pub preset: Option<Preset>,
    /// Dense bf16 operations a second, such as 989TFLOPS
    #[arg(long, value_name = "FLOPS", value_parser = flops)]
    peak: Option<f64>,
    /// One GPU's memory, such as 141GB
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    memory: Option<f64>,
    /// The rate of that memory, such as 4.8TB/s
    #[arg(long, value_name = "RATE", value_parser = units::bandwidth)]
    memory_bandwidth: Option<f64>,
    /// The share of the peak that matrix products reach [default: that of --gpu, or of an H100]
    #[arg(long, value_name = "SHARE")]
    matrix_share: Option<f64>,
    /// The share that flash attention reaches [default: that of the framework on that GPU]
    #[arg(long, value_name = "SHARE")]
    pub attention_share: Option<f64>,
}

impl GpuArgs {
    pub fn gpu(&self) -> Result<Gpu> {
        ensure!(
            self.preset.is_some()
                || self.peak.and(self.memory).and(self.memory_bandwidth).is_some(),
            "give --gpu, such as h100, or describe a device with --peak, --memory and \
             --memory-bandwidth",
        );
        let base = self.preset.map_or(Gpu::H100, |preset| preset.gpu);
        Ok(Gpu {
            peak: self.peak.unwrap_or(base.peak),
            memory: self.memory.unwrap_or(base.memory),
            memory_bandwidth: self.memory_bandwidth.unwrap_or(base.memory_bandwidth),
            matrix_share: self.matrix_share.unwrap_or(base.matrix_share),
            ..base
        })
    }

    /// The device's name, as prose has it.
    pub fn name(&self) -> String {
        let name = self.preset.map_or("gpu", |preset| preset.name);
        name.split('-').next().unwrap_or(name).to_uppercase()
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
