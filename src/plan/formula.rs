//! A whole step by formula, which is quick enough to order thousands of layouts.

use super::computing::{self, Chunk};
use super::probe::Probe;
use super::schedule::{Direction, Pass};
use super::traffic::{self, LayoutTraffic, StageTraffic};
use super::{Layout, Machines, Workload};

/// The slowest stage sets the pace, the others fill and drain the pipeline, and every GPU is taken
/// to be as slow as the slowest.
pub fn step_seconds(
    job: &Workload,
    machines: &Machines,
    layout: &Layout,
    probe: &mut Probe,
) -> f64 {
    let traffic = LayoutTraffic::of(job, machines, layout, probe);
    let chunks = computing::chunks(job, layout, &traffic);
    let slowdown = machines.stragglers.iter().map(|&(_, slowdown)| slowdown).fold(1.0, f64::max);
    // One micro-batch, there and back. At the step's edge it is both the first and the last.
    let round_trip = |stage, is_edge| -> f64 {
        let mut seconds = 0.0;
        for chunk in layout.chunks_of(stage) {
            for direction in [Direction::Forward, Direction::Backward] {
                let pass = Pass { direction, chunk, is_first: is_edge, is_last: is_edge };
                seconds += pass_seconds(&chunks[chunk], pass, traffic.of_stage(stage), slowdown);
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

    let first = traffic.of_stage(0);
    let [count, stages, interleave] =
        [layout.micro_batches, layout.pipeline, layout.interleave].map(|n| n as f64);
    // The stages take turns at the uplink, from the first of the last backward passes on.
    let last = Pass { direction: Direction::Backward, chunk: 0, is_first: false, is_last: true };
    let uplink: f64 = first.after_layer(last).map(|call| call.timing.uplink).sum();
    edge = edge.max(job.model.layers as f64 * uplink - all * 2.0 / 3.0);

    // The last stage sends on only if there are more chunks.
    let used = traffic.messages.iter().take(layout.chunks() - 1).map(|message| message.total);
    let steady = count * f64::max(slowest, interleave * used.clone().fold(0.0, f64::max));
    let bubble = (all - slowest) / interleave;
    // Plain 1F1B has no pass to spare, so every round of micro-batches waits for its messages.
    let rounds = if layout.interleave == 1 { (count / stages).max(1.0) } else { 1.0 };
    let messages = rounds * 2.0 * used.take(layout.pipeline - 1).sum::<f64>();
    let uplinks: f64 = first.syncs.iter().map(|sync| stages * sync.timing.uplink).sum();
    let sync = uplinks.max(traffic::seconds(&first.syncs)) / job.sync_every as f64;
    steady + bubble + messages + edge + sync
}

fn pass_seconds(chunk: &Chunk, pass: Pass, traffic: &StageTraffic, slowdown: f64) -> f64 {
    let layers = chunk.layers as f64;
    let computing = slowdown * chunk.seconds[pass.direction as usize];
    if chunk.layers == 0 {
        return computing;
    }
    let data = traffic::seconds(traffic.before_layer(pass).chain(traffic.after_layer(pass)));
    let alone = traffic.hiding_nothing(pass, computing / layers).min(computing);
    let overlapped = computing.max(alone + (layers - 1.0) * data);
    data + overlapped + layers * traffic.join_seconds(pass.direction)
}
