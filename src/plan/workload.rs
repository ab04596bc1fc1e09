//! What is to be trained, and the cluster that it is to be trained on.

use std::time::Duration;

use super::limits::{MAX_GPUS, MAX_LENGTH, within};
use super::{Crashes, Framework, Gpu, Transformer};
use crate::error::require;
use crate::{Cluster, Network, Noise, Result, Sim};

/// Bytes in a bf16 number: a weight, a gradient or an activation.
pub const BF16: f64 = 2.0;
/// On a network without nodes, the most GPUs that split a matrix or hold one hybrid copy.
const USUAL_NODE: usize = 8;

/// The type in which a layer's products are done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// All are in bf16.
    #[default]
    Bf16,
    /// The dense products are in fp8. Weights, activations and traffic stay in bf16.
    Fp8,
}

impl Precision {
    /// This lists every kind.
    pub const ALL: &[Self] = &[Self::Bf16, Self::Fp8];
}

/// The time of a step that the user has measured.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    /// The size of the cluster that it ran on.
    pub gpus: usize,
    /// Its time.
    pub step: Duration,
}

/// A model that is trained with Adam, on one kind of GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Workload {
    /// What is trained.
    pub model: Transformer,
    /// The device that every rank has.
    pub gpu: Gpu,
    /// The sequences in a step, over all GPUs.
    pub batch: usize,
    /// The tokens in a sequence.
    pub sequence: usize,
    /// Without one, the times are typical ones, and a layout must fit under every known framework.
    pub framework: Option<Framework>,
    /// It is bf16 by default.
    pub precision: Precision,
    /// The share of the peak that flash attention reaches, in place of the framework's on that GPU.
    pub attention_share: Option<f64>,
    /// It sets the level of all times. See [`search`](super::search()).
    pub measured: Option<Measured>,
    /// Whether attention is flash attention, as it is by default.
    pub flash: bool,
    /// Sites sum their gradients if this is 1, the default. Otherwise they train apart, and average
    /// their weights once in this many steps.
    pub sync_every: usize,
    /// With these, each prediction says how often to checkpoint.
    pub crashes: Option<Crashes>,
    /// With the tokens of the whole training, each prediction says how many days they take.
    pub tokens: Option<f64>,
}

impl Workload {
    /// Each step trains on `batch` sequences of `sequence` tokens.
    pub fn new(model: Transformer, gpu: Gpu, batch: usize, sequence: usize) -> Self {
        Self {
            model,
            gpu,
            batch,
            sequence,
            framework: None,
            precision: Precision::Bf16,
            attention_share: None,
            measured: None,
            flash: true,
            sync_every: 1,
            crashes: None,
            tokens: None,
        }
    }

    /// The share of the peak that flash attention reaches.
    pub fn reached_attention_share(&self) -> f64 {
        let usual = self.gpu.attention_share * self.pace().attention_speed;
        // No kernel of attention is quicker than a plain product.
        self.attention_share
            .unwrap_or(usual.min(self.gpu.matrix_share.max(self.gpu.attention_share)))
    }

    /// The constants that give the times.
    pub(super) fn pace(&self) -> &Framework {
        self.framework.as_ref().unwrap_or(&Framework::TYPICAL)
    }

    /// Those under which a layout must fit.
    pub(super) fn frameworks(&self) -> &[Framework] {
        self.framework.as_ref().map_or(Framework::ALL, std::slice::from_ref)
    }

    /// The time of a step's model FLOPs, at the peak of so many GPUs.
    pub(super) fn seconds_at_peak(&self, gpus: usize) -> f64 {
        let tokens = self.batch as f64 * self.sequence as f64;
        let peak = self.gpu.peak * if self.precision == Precision::Fp8 { 2.0 } else { 1.0 };
        tokens * self.model.flops_per_token(self.sequence) / (gpus as f64 * peak)
    }

    pub(super) fn check(&self) -> Result<()> {
        within("batch", self.batch, 1..=MAX_LENGTH)?;
        within("sequence", self.sequence, 1..=MAX_LENGTH)?;
        within("sync_every", self.sync_every, 1..=MAX_LENGTH)?;
        within("tokens", self.tokens, 1.0..=1e18)?;
        self.gpu.check()?;
        self.pace().check()?;
        within("attention_share", self.attention_share, 0.01..=1.0)?;
        require(self.precision == Precision::Bf16 || self.gpu.has_fp8, || {
            "`precision` is fp8, which this GPU does not have".into()
        })?;
        within("crash_every", self.crashes.map(|crashes| crashes.every.as_secs_f64()), 1e-3..=1e12)
    }
}

/// A cluster of one size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Machines {
    /// The number of GPUs, over all sites.
    pub gpus: usize,
    /// The number of equal sites, which only data parallelism crosses. It is 1 by default; set it
    /// to match a network from [`Network::sites`].
    pub sites: usize,
    /// What joins the GPUs.
    pub network: Network,
    /// Ranks, each with how many times slower it is.
    pub stragglers: Vec<(usize, f64)>,
    /// How computing times vary.
    pub noise: Option<Noise>,
    /// It decides the noise.
    pub seed: u64,
}

impl Machines {
    /// One site of GPUs that all keep the same pace.
    pub fn new(gpus: usize, network: Network) -> Self {
        Self { gpus, sites: 1, network, stragglers: Vec::new(), noise: None, seed: 0 }
    }

    /// The GPUs in a node.
    pub(super) fn node(&self) -> usize {
        self.network.workers_per_node().unwrap_or(USUAL_NODE)
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { gpus, sites, .. } = *self;
        within("gpus", gpus, 1..=MAX_GPUS)?;
        within("sites", sites, 1..=MAX_GPUS)?;
        for &(rank, slowdown) in &self.stragglers {
            within("straggler", rank, 0..=gpus - 1)?;
            within("straggler", slowdown, 1e-3..=1e6)?;
        }
        let unit = sites.saturating_mul(self.network.workers_per_node().unwrap_or(1));
        require(sites == 1 || gpus.is_multiple_of(unit), || {
            format!("{gpus} GPUs do not make {sites} equal sites; make `gpus` a multiple of {unit}")
        })?;
        self.network.check()
    }

    pub(super) fn cluster(&self) -> Cluster<Sim> {
        let mut cluster =
            Cluster::simulated(self.gpus).network(self.network.clone()).seed(self.seed);
        for &(rank, slowdown) in &self.stragglers {
            cluster = cluster.straggler(rank, slowdown);
        }
        if let Some(noise) = &self.noise {
            cluster = cluster.noise(noise.clone());
        }
        cluster
    }
}
