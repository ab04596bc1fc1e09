//! What is to be trained, and the cluster that it is to be trained on.

use super::limits::{MAX_GPUS, MAX_LENGTH, within};
use super::{Crashes, Gpu, Transformer};
use crate::error::require;
use crate::{Cluster, Network, Noise, Result, Sim};

/// Bytes in a bf16 number: a weight, a gradient or an activation.
pub const BF16: f64 = 2.0;
/// On a network without nodes, the most GPUs that split a matrix or hold one hybrid copy.
const USUAL_NODE: usize = 8;

/// How often a forward pass reads or writes each byte of its activations, outside matrix products.
/// It was fitted together with the GPUs' shares; `docs/plan.md` says on what.
pub const ACTIVATION_PASSES: f64 = 4.1;

/// A model that is trained in bf16 with Adam, on one kind of GPU.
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
            flash: true,
            sync_every: 1,
            crashes: None,
            tokens: None,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        within("batch", self.batch, 1..=MAX_LENGTH)?;
        within("sequence", self.sequence, 1..=MAX_LENGTH)?;
        within("sync_every", self.sync_every, 1..=MAX_LENGTH)?;
        within("tokens", self.tokens, 1.0..=1e18)?;
        self.gpu.check()?;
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
