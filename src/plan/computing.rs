//! Times by formula. A GPU computes matrix products and attention at their shares of the peak, and
//! the rest at the rate of its memory. The estimate of a whole step follows from that, and is quick
//! enough to order thousands of layouts.

use super::layout::{Layout, Recompute};
use super::memory::Activations;
use super::schedule::{Direction, Pass};
use super::traffic::LayoutTraffic;
use super::workload::{ACTIVATION_PASSES, BF16, Machines, Workload};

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

/// The slowest stage sets the pace, the others fill and drain the pipeline, and every GPU is taken
/// to be as slow as the slowest.
pub fn estimate(
    job: &Workload,
    machines: &Machines,
    layout: &Layout,
    traffic: &LayoutTraffic,
) -> f64 {
    let chunks = chunks(job, layout);
    let slowdown = machines.stragglers.iter().map(|&(_, slowdown)| slowdown).fold(1.0, f64::max);
    // One micro-batch, there and back. At the step's edge it is both the first and the last.
    let round_trip = |stage, is_edge| -> f64 {
        let mut seconds = 0.0;
        for chunk in layout.chunks_of(stage) {
            for direction in [Direction::Forward, Direction::Backward] {
                let pass = Pass { direction, chunk, is_first: is_edge, is_last: is_edge };
                seconds += pass_seconds(&chunks[chunk], pass, traffic, slowdown);
            }
        }
        seconds
    };
    let mut slowest: f64 = 0.0;
    let mut all = 0.0;
    let mut edge: f64 = 0.0;
    for stage in 0..layout.pipeline {
        let usual = round_trip(stage, false);
        slowest = slowest.max(usual);
        all += usual;
        edge = edge.max(round_trip(stage, true) - usual + update(job, layout, stage));
    }

    let [count, stages, interleave] =
        [layout.micro_batches, layout.pipeline, layout.interleave].map(|n| n as f64);
    let steady = count * f64::max(slowest, interleave * traffic.message_seconds);
    let bubble = (all - slowest) / interleave;
    // Plain 1F1B has no pass to spare, so every round of micro-batches waits for its messages.
    let rounds = if layout.interleave == 1 { (count / stages).max(1.0) } else { 1.0 };
    let messages = rounds * 2.0 * (stages - 1.0) * traffic.message_seconds;
    let sync = traffic.sync.map_or(0.0, |sync| sync.seconds / job.sync_every as f64);
    steady + bubble + messages + edge + sync
}

fn pass_seconds(chunk: &Chunk, pass: Pass, traffic: &LayoutTraffic, slowdown: f64) -> f64 {
    let layers = chunk.layers as f64;
    let data = traffic.before_layer(pass).into_iter().chain(traffic.after_layer(pass));
    let data: f64 = data.map(|transfer| transfer.seconds).sum();
    let join: f64 = traffic.tensor.iter().map(|transfer| transfer.seconds).sum();
    let computing = slowdown * chunk.seconds[pass.direction as usize];
    let alone = traffic.hiding_nothing(pass, computing / layers).min(computing);
    let overlapped = computing.max(alone + (layers - 1.0) * data);
    data + overlapped + layers * traffic.joins_per_layer(pass.direction) as f64 * join
}
