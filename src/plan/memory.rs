//! What a GPU holds at the height of a step. Activations follow Korthikanti and others (2022).

use serde::Serialize;

use super::layout::{Layout, Recompute};
use super::schedule;
use super::workload::{BF16, Workload};

/// Adam keeps a weight and two moments, in fp32.
const ADAM_BYTES: f64 = 12.0;
/// An attention score is kept after the softmax and after dropout, with dropout's mask.
const SCORE_BYTES: f64 = 5.0;
/// A logit is kept in bf16, and in fp32 for the loss.
const LOGIT_BYTES: f64 = 6.0;

/// The bytes on one GPU at the height of a step.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// Its share of the weights, with any layers that it has gathered.
    pub weights: u64,
    /// Its share of the gradients, with any layer that it has yet to scatter.
    pub gradients: u64,
    /// Its share of Adam's state.
    pub optimizer: u64,
    /// What the backward passes in flight need, with the logits.
    pub activations: u64,
    /// This is always [`RUNTIME`](Self::RUNTIME).
    pub runtime: u64,
}

impl Memory {
    /// An allowance for the CUDA context, NCCL's buffers and workspaces.
    pub const RUNTIME: u64 = 2_000_000_000;

    /// Gives that of the fullest GPU.
    pub(super) fn of(job: &Workload, layout: &Layout) -> Self {
        let stages = (0..layout.pipeline).map(|stage| Self::of_stage(job, layout, stage));
        stages.max_by_key(Self::total).unwrap_or_default()
    }

    pub(super) fn total(&self) -> u64 {
        let kinds = [self.weights, self.gradients, self.optimizer, self.activations, self.runtime];
        kinds.into_iter().fold(0, u64::saturating_add)
    }

    pub(super) fn fits(&self, job: &Workload) -> bool {
        self.total() as f64 <= job.gpu.memory
    }

    fn of_stage(job: &Workload, layout: &Layout, stage: usize) -> Self {
        let parameters = layout.parameters_of(job, stage);
        let shard = parameters / layout.grid.shards as f64;
        let layer = job.model.layer_parameters() as f64 / layout.tensor as f64;
        // Beside its shard, a GPU has the weights of the layer at work and of the next one, and the
        // gradients of one.
        let held = |whole_layers: f64| match layout.sharding.splits_weights() {
            true => parameters.min(shard + whole_layers * layer),
            false => parameters,
        };
        Self {
            weights: (BF16 * held(2.0)) as u64,
            gradients: (BF16 * held(1.0)) as u64,
            optimizer: (ADAM_BYTES * shard) as u64,
            activations: activations_of_stage(job, layout, stage) as u64,
            runtime: Self::RUNTIME,
        }
    }
}

/// The bytes of activations that one layer makes on one GPU, for a micro-batch.
pub struct Activations {
    /// Attention's scores, which flash attention never stores.
    pub scores: f64,
    pub others: f64,
}

impl Activations {
    pub fn of_layer(job: &Workload, layout: &Layout) -> Self {
        let model = &job.model;
        let tensor = layout.tensor as f64;
        // Each norm keeps its input, and so do attention and the feed-forward layer. Only sequence
        // parallelism splits those.
        let mut outer = (model.hidden * if model.design.has_post_norms { 6 } else { 4 }) as f64;
        if layout.recompute == Recompute::Selective {
            outer /= tensor;
        }
        let inner = model.qkv_width() + model.query_width() + model.ffn_matrices() * model.ffn;
        let scores = if job.flash { 0 } else { model.heads * job.sequence };
        Self {
            scores: layout.tokens(job) * SCORE_BYTES * scores as f64 / tensor,
            others: layout.tokens(job) * BF16 * (outer + inner as f64 / tensor),
        }
    }
}

fn activations_of_stage(job: &Workload, layout: &Layout, stage: usize) -> f64 {
    let Activations { scores, others } = Activations::of_layer(job, layout);
    let (kept, recomputed) = match layout.recompute {
        Recompute::None => (scores + others, 0.0),
        Recompute::Selective => (others, scores),
        Recompute::Full => (layout.tokens(job) * BF16 * job.model.hidden as f64, scores + others),
    };
    let chunks = schedule::most_in_flight(layout, stage) as f64;
    let layers_in_flight = chunks * layout.layers_of(job, stage) as f64 / layout.interleave as f64;
    let words = if stage + 1 == layout.pipeline { job.model.vocabulary } else { 0 };
    let logits = layout.tokens(job) * words as f64 / layout.tensor as f64;
    layers_in_flight * kept + recomputed + LOGIT_BYTES * logits
}
