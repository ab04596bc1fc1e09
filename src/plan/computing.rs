//! Times by formula. A GPU computes matrix products and attention at their shares of the peak, and
//! the rest at the rate of its memory.

use super::layout::{Layout, Recompute};
use super::memory::Activations;
use super::schedule::Direction;
use super::traffic::LayoutTraffic;
use super::workload::{BF16, Precision, Workload};

/// For each parameter, Adam reads a gradient (2) and its own state (12), and writes that state (12)
/// and a weight (2).
const UPDATE_BYTES: f64 = 28.0;

/// A run of layers. One that has only the embeddings or the output layer has none.
pub struct Chunk {
    pub layers: usize,
    /// The time of one micro-batch in each `Direction`.
    pub seconds: [f64; 2],
}

pub fn chunks(job: &Workload, layout: &Layout, traffic: &LayoutTraffic) -> Vec<Chunk> {
    let layer = layer(job, layout);
    let output = output_layer(job, layout);
    // The host takes a third of its time for each forward pass, and two for going backward.
    let thirds = [1.0, if layout.recompute == Recompute::Full { 3.0 } else { 2.0 }];
    let chunk = |index| {
        let layers = layout.layers_in(job, index).len();
        let output = if index + 1 == layout.chunks() { output } else { [0.0; 2] };
        let seconds = [Direction::Forward, Direction::Backward].map(|direction| {
            let way = direction as usize;
            let joins = traffic.of_stage(index % layout.pipeline).join_seconds(direction);
            let launching = job.pace().launch_seconds * thirds[way] / 3.0;
            layers as f64 * layer[way].max(launching - joins) + output[way]
        });
        Chunk { layers, seconds }
    };
    (0..layout.chunks()).map(chunk).collect()
}

/// The seconds of the optimizer's step.
pub fn update(job: &Workload, layout: &Layout, stage: usize) -> f64 {
    let shard = layout.shard_of(layout.parameters_of(job, stage));
    UPDATE_BYTES * shard / job.gpu.memory_bandwidth
}

/// The seconds of a mean layer, in each `Direction`.
fn layer(job: &Workload, layout: &Layout) -> [f64; 2] {
    let Workload { model, gpu, .. } = job;
    let pace = job.pace();
    let tokens = layout.tokens(job);
    let tensor = layout.tensor as f64;
    let matrix_rate = gpu.peak * gpu.matrix_share;
    let Activations { scores, others, routed } = Activations::of_layer(job, layout);

    // In the measured runs, the many small products of experts gain nothing from fp8.
    let speed = if job.precision == Precision::Fp8 { pace.fp8_speed } else { 1.0 };
    let multiplied = model.common_matrices() / speed + model.routed_matrices();
    // Reading the weights takes as long for few tokens as for many, so small micro-batches are slow.
    let experts = model.all_parameters().routed as f64 / model.layers as f64;
    let weights = model.common_matrices() / tensor + experts / layout.grid.routed.parts as f64;
    let moved = BF16 * weights + pace.activation_passes * others + pace.routing_passes * routed;
    let dense = 2.0 * tokens * multiplied / tensor / matrix_rate + moved / gpu.memory_bandwidth;

    let flops_per_position = 2.0 * tokens * model.attention_width() as f64 / tensor;
    // Going backward takes two products for each one forward. Flash attention has five for two,
    // since it makes the scores again.
    let (attention, attention_back) = if job.flash {
        let flops = flops_per_position * model.attended(job.sequence);
        (flops / (gpu.peak * job.reached_attention_share()), 2.5)
    } else {
        let streaming = pace.activation_passes * scores / gpu.memory_bandwidth;
        (flops_per_position * job.sequence as f64 / matrix_rate + streaming, 2.0)
    };
    let recomputed = match layout.recompute {
        Recompute::None => 0.0,
        Recompute::Selective if job.flash => pace.selective_redone * dense,
        Recompute::Selective => pace.selective_redone * dense + attention,
        Recompute::Full => dense + attention,
    };
    [dense + attention, 2.0 * dense + attention_back * attention + recomputed]
}

/// It is in bf16 at any precision.
fn output_layer(job: &Workload, layout: &Layout) -> [f64; 2] {
    let Workload { model, gpu, .. } = job;
    let weights = model.word_matrix() as f64 / layout.tensor as f64;
    let product = 2.0 * layout.tokens(job) * weights / (gpu.peak * gpu.matrix_share);
    let moved = BF16 * (weights + job.pace().loss_passes * layout.logits(job));
    let forward = product + moved / gpu.memory_bandwidth;
    [forward, 2.0 * forward]
}
