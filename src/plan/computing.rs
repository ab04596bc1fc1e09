//! How long a GPU computes: matrix products and attention at their shares of the peak, and the rest
//! at the rate of its memory.

use super::gpu::ACTIVATION_PASSES;
use super::layout::{Layout, Recompute};
use super::memory::Activations;
use super::workload::{BF16, Workload};

/// For each parameter, Adam reads a gradient (2) and its own state (12), and writes that state (12)
/// and a weight (2).
const UPDATE_BYTES: f64 = 28.0;

/// A run of layers.
pub struct Chunk {
    pub layers: usize,
    /// The time of one micro-batch in each `Direction`.
    pub seconds: [f64; 2],
}

pub fn chunks(job: &Workload, layout: &Layout) -> Vec<Chunk> {
    let Workload { model, gpu, .. } = job;
    let tokens = layout.tokens(job);
    let tensor = layout.tensor as f64;
    let matrix_rate = gpu.peak * gpu.matrix_share;
    // Reading the weights takes as long for few tokens as for many, so small micro-batches are slow.
    let product = |weights: usize| {
        weights as f64 / tensor * (2.0 * tokens / matrix_rate + BF16 / gpu.memory_bandwidth)
    };
    let stream = |bytes: f64| ACTIVATION_PASSES * bytes / gpu.memory_bandwidth;

    let Activations { scores, others } = Activations::of_layer(job, layout);
    let flops_per_position = 4.0 * tokens * model.query_width() as f64 / tensor;
    // Going backward takes two products for each one forward. Flash attention has five for two,
    // since it makes the scores again.
    let (attention, attention_back) = if job.flash {
        let flops = flops_per_position * model.attended(job.sequence);
        (flops / (gpu.peak * gpu.attention_share), 2.5)
    } else {
        (flops_per_position * job.sequence as f64 / matrix_rate + stream(scores), 2.0)
    };
    let dense = product(model.layer_matrices()) + stream(others);
    let forward = dense + attention;
    let recomputed = match layout.recompute {
        Recompute::Full => forward,
        Recompute::Selective if !job.flash => attention,
        _ => 0.0,
    };
    let backward = 2.0 * dense + attention_back * attention + recomputed;
    let logits = tokens * model.vocabulary as f64 / tensor;
    let output_layer = product(model.word_matrix()) + stream(BF16 * logits);

    let chunk = |index| {
        let layers = layout.layers_in(job, index);
        let output = if index + 1 == layout.chunks() { output_layer } else { 0.0 };
        let seconds = [layers as f64 * forward + output, layers as f64 * backward + 2.0 * output];
        Chunk { layers, seconds }
    };
    (0..layout.chunks()).map(chunk).collect()
}

/// The seconds of the optimizer's step.
pub fn update(job: &Workload, layout: &Layout, stage: usize) -> f64 {
    let shard = layout.parameters_of(job, stage) / layout.grid.shards as f64;
    UPDATE_BYTES * shard / job.gpu.memory_bandwidth
}
