//! The model of `allreduce`, of which every worker needs an identical copy.
//!
//! Workers of one process can share that copy, so that a step is applied once and not once for each
//! of them. This is safe because an allreduce ends only when every worker has brought its update:
//! by the time that the first of them applies a step, none needs the weights from before it.

use parking_lot::Mutex;
use trainyard::ndarray::{ArcArray2, Array2};

use super::part::Part;

pub struct Replica(Mutex<Stepped>);

struct Stepped {
    weights: ArcArray2<f32>,
    steps_done: usize,
}

impl Replica {
    pub fn new(weights: Array2<f32>, steps_done: usize) -> Self {
        Self(Mutex::new(Stepped { weights: weights.into_shared(), steps_done }))
    }

    /// A snapshot that shares the replica's memory. Drop it before the next allreduce, or `apply`
    /// has to copy the whole model.
    pub fn weights(&self) -> ArcArray2<f32> {
        self.0.lock().weights.clone()
    }

    /// Adds the summed `update` of `step`, unless another worker has already done so.
    pub fn apply(&self, step: usize, part: &Part, update: &Array2<f32>) {
        let mut state = self.0.lock();
        if state.steps_done == step {
            part.add(&mut state.weights, update);
            state.steps_done += 1;
        }
    }
}
