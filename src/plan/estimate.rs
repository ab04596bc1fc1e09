//! A step's time by formula, which is quick enough to order thousands of layouts.

use super::computing::{self, Chunk};
use super::schedule::{Direction, Pass};
use super::traffic::LayoutTraffic;
use super::{Layout, Machines, Workload};

/// The slowest stage sets the pace, the others fill and drain the pipeline, and every GPU is taken
/// to be as slow as the slowest.
pub fn seconds(
    job: &Workload,
    machines: &Machines,
    layout: &Layout,
    traffic: &LayoutTraffic,
) -> f64 {
    let chunks = computing::chunks(job, layout);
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
        edge = edge.max(round_trip(stage, true) - usual + computing::update(job, layout, stage));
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
