//! The figures of a GPU, and what a kernel takes on it.

use super::limits::within;
use crate::{Error, Result};

const GIB: f64 = (1 << 30) as f64;

/// The least seconds that a kernel takes. Tiny products take 2.6 µs on an H100 and 4.1 on an A100.
const LEAST_KERNEL: f64 = 3e-6;
/// The share of the memory's rate that a kernel reaches. Thin products reach 0.83 and 0.69 of it.
const MEMORY_SHARE: f64 = 0.76;

/// A device. Describe another one by changing a preset: `Gpu { memory: 141e9, ..Gpu::H100 }`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gpu {
    /// Dense bf16 operations a second.
    pub peak: f64,
    /// Its memory, in bytes.
    pub memory: f64,
    /// The rate of that memory, in bytes a second.
    pub memory_bandwidth: f64,
    /// The share of the peak that matrix products reach.
    pub matrix_share: f64,
    /// The share of the peak that flash attention of 2023 reaches, counting only what the mask leaves.
    pub attention_share: f64,
    /// Whether it multiplies in fp8, at twice the peak.
    pub has_fp8: bool,
}

/// A device that is known by name.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Preset {
    /// Its name, as `--gpu` takes it.
    pub name: &'static str,
    /// Its figures.
    pub gpu: Gpu,
    /// The name of its usual network, for [`Network::named`](crate::Network::named).
    pub network: &'static str,
}

impl Preset {
    const ALL: [Self; 6] = [
        Self { name: "a100", gpu: Gpu::A100, network: "dgx-a100" },
        Self { name: "a100-40gb", gpu: Gpu::A100_40GB, network: "dgx-a100" },
        Self { name: "h100", gpu: Gpu::H100, network: "dgx-h100" },
        Self { name: "h200", gpu: Gpu::H200, network: "dgx-h100" },
        Self { name: "b200", gpu: Gpu::B200, network: "dgx-b200" },
        Self { name: "gb200", gpu: Gpu::GB200, network: "gb200-nvl72" },
    ];

    /// Finds a device, whatever the case of its name.
    ///
    /// # Errors
    /// `InvalidInput`, which lists the names.
    pub fn named(name: &str) -> Result<Self> {
        let plain = name.to_lowercase().replace('_', "-").replace("100-80gb", "100");
        Self::ALL.into_iter().find(|preset| preset.name == plain).ok_or_else(|| {
            let names = Self::ALL.map(|preset| preset.name).join(", ");
            Error::invalid(format!("`gpu` is {name:?}; it must be one of {names}"))
        })
    }
}

impl Gpu {
    /// An A100 with 80 GiB.
    pub const A100: Gpu = Gpu {
        peak: 312e12,
        memory: 80.0 * GIB,
        memory_bandwidth: 2.039e12,
        matrix_share: 0.81,
        attention_share: 0.31,
        has_fp8: false,
    };
    /// An A100 with 40 GiB.
    pub const A100_40GB: Gpu = Gpu { memory: 40.0 * GIB, memory_bandwidth: 1.555e12, ..Gpu::A100 };
    /// An H100 with 80 GiB.
    pub const H100: Gpu = Gpu {
        peak: 989e12,
        memory: 80.0 * GIB,
        memory_bandwidth: 3.35e12,
        matrix_share: 0.66,
        attention_share: 0.18,
        has_fp8: true,
    };
    /// An H200, which is an H100 with more and quicker memory.
    pub const H200: Gpu = Gpu { memory: 140.4 * GIB, memory_bandwidth: 4.8e12, ..Gpu::H100 };
    /// A B200 with 180 GB.
    pub const B200: Gpu = Gpu {
        peak: 2250e12,
        memory: 180e9,
        memory_bandwidth: 7.7e12,
        matrix_share: 0.59,
        ..Gpu::H100
    };
    /// One GPU of a GB200, with 186 GB.
    pub const GB200: Gpu =
        Gpu { peak: 2450e12, memory: 186e9, memory_bandwidth: 8e12, ..Gpu::B200 };

    /// The seconds of one kernel that has so many bf16 operations in matrix products and in
    /// attention, and that reads and writes so many bytes.
    ///
    /// Computing and moving data add up, as in the model to which the shares were fitted.
    pub fn kernel_seconds(&self, matrix: f64, attention: f64, bytes: f64) -> f64 {
        let computing = (matrix / self.matrix_share + attention / self.attention_share) / self.peak;
        let moving = bytes / (MEMORY_SHARE * self.memory_bandwidth);
        LEAST_KERNEL + computing + moving
    }

    /// Checks that these can be the figures of a device.
    ///
    /// # Errors
    /// `InvalidInput`, which names the figure that is out of its range.
    pub fn check(&self) -> Result<()> {
        within("peak", self.peak, 1e9..=1e18)?;
        within("memory", self.memory, 1.0..=1e15)?;
        within("memory_bandwidth", self.memory_bandwidth, 1.0..=1e15)?;
        within("matrix_share", self.matrix_share, 0.01..=1.0)?;
        within("attention_share", self.attention_share, 0.01..=1.0)
    }
}
