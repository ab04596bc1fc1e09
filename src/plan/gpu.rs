//! The device: the figures of its data sheet, and the shares of them that real training reaches.

const GIB: f64 = (1 << 30) as f64;

/// How often a forward pass reads or writes each byte of its activations, outside matrix products.
/// It was fitted together with the GPUs' shares; `docs/plan.md` says on what.
pub const ACTIVATION_PASSES: f64 = 4.1;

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
    /// The share of the peak that flash attention reaches, counting only what the mask leaves.
    pub attention_share: f64,
}

impl Gpu {
    /// An A100 with 80 GiB.
    pub const A100: Gpu = Gpu {
        peak: 312e12,
        memory: 80.0 * GIB,
        memory_bandwidth: 2.039e12,
        matrix_share: 0.81,
        attention_share: 0.31,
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
    };
}
