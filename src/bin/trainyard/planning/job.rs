//! What is to be trained, and the cluster that it is to be trained on.

use trainyard::{Cluster, Network, Noise, Sim};

use super::gpu::Gpu;
use super::transformer::Transformer;

/// Bytes in a bf16 number: a weight, a gradient or an activation.
pub const BF16: f64 = 2.0;

pub struct Job {
    pub model: Transformer,
    pub gpu: Gpu,
    /// Sequences in a step, over all GPUs.
    pub batch: usize,
    pub sequence: usize,
    pub has_flash: bool,
    /// Sites sum their gradients if this is 1, and otherwise average their weights this seldom.
    pub sync_every: usize,
}

impl Job {
    pub fn tokens_per_step(&self) -> f64 {
        self.batch as f64 * self.sequence as f64
    }
}

/// A cluster of one size.
#[derive(Clone)]
pub struct Machines {
    pub gpus: usize,
    pub sites: usize,
    /// GPUs in a node.
    pub node: usize,
    pub network: Network,
    /// Ranks, each with its slowdown.
    pub stragglers: Vec<(usize, f64)>,
    pub noise: Option<Noise>,
    pub seed: u64,
}

impl Machines {
    pub fn cluster(&self) -> Cluster<Sim> {
        let mut cluster = Cluster::simulated(self.gpus).network(self.network.clone());
        for &(rank, slowdown) in &self.stragglers {
            cluster = cluster.straggler(rank, slowdown);
        }
        self.noise.clone().into_iter().fold(cluster.seed(self.seed), Cluster::noise)
    }
}
