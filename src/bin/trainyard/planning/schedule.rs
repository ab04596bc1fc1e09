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
    pub is_first_micro_batch: bool,
    pub is_last_micro_batch: bool,
}

pub fn passes(layout: Layout, stage: usize) -> impl Iterator<Item = Pass> {
    let (stages, interleave) = (layout.choice.pipeline, layout.choice.interleave);
    let (each_way, ahead) = (layout.micro_batches * interleave, most_in_flight(&layout, stage) - 1);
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
            is_first_micro_batch: micro_batch == 0,
            is_last_micro_batch: micro_batch + 1 == layout.micro_batches,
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
    let (stages, interleave) = (layout.choice.pipeline, layout.choice.interleave);
    let later = stages - 1 - stage;
    let ahead = if interleave == 1 { later } else { 2 * later + (interleave - 1) * stages };
    (ahead + 1).min(layout.micro_batches * interleave)
}
