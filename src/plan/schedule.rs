//! The order of a stage's passes: one forward, one backward (1F1B), interleaved or not, after
//! Narayanan and others (2021).

use super::layout::Layout;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Forward,
    Backward,
}

/// One micro-batch's way through one chunk of layers.
#[derive(Clone, Copy)]
pub struct Pass {
    pub direction: Direction,
    pub chunk: usize,
    /// Whether its micro-batch is the step's first, or its last.
    pub is_first: bool,
    pub is_last: bool,
}

pub fn passes(layout: Layout, stage: usize) -> impl Iterator<Item = Pass> {
    let Layout { pipeline: stages, interleave, .. } = layout;
    let each_way = layout.micro_batches * interleave;
    let ahead = most_in_flight(&layout, stage) - 1;
    // Micro-batches go in rounds of one for each stage. A round goes through all of a stage's
    // chunks before the next begins.
    let nth = move |direction, index: usize| {
        let micro_batch = index / (stages * interleave) * stages + index % stages;
        let turn = match direction {
            Direction::Forward => index / stages % interleave,
            Direction::Backward => interleave - 1 - index / stages % interleave,
        };
        Pass {
            direction,
            chunk: turn * stages + stage,
            is_first: micro_batch == 0,
            is_last: micro_batch + 1 == layout.micro_batches,
        }
    };
    (0..each_way + ahead).flat_map(move |index| {
        let forward = (index < each_way).then(|| nth(Direction::Forward, index));
        let backward = index.checked_sub(ahead).map(|index| nth(Direction::Backward, index));
        forward.into_iter().chain(backward)
    })
}

/// The most forward passes whose backward passes have not ended, and whose activations the stage
/// therefore holds.
pub fn most_in_flight(layout: &Layout, stage: usize) -> usize {
    let Layout { pipeline: stages, interleave, .. } = *layout;
    let later = stages - 1 - stage;
    let ahead = if interleave == 1 { later } else { 2 * later + (interleave - 1) * stages };
    (ahead + 1).min(layout.micro_batches * interleave)
}
