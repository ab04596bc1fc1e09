//! Holds a barrier or a checkpoint back until the worker's earlier adds and messages have arrived.

use std::collections::VecDeque;

use crate::protocol::{Effect, Outbox};

#[derive(Default)]
pub(super) struct Fences {
    held: VecDeque<Fence>,
    /// How many fences were held and have left.
    released: u64,
    /// The writes made since the last held fence that have not arrived.
    unarrived: usize,
}

struct Fence {
    /// The writes made between the previous held fence and this one that have not arrived.
    unarrived: usize,
    /// The fence, and the other collectives that were made after it and must not overtake it.
    joins: Vec<Effect>,
}

impl Fences {
    /// Counts a new write. Returns its epoch, for `on_arrival`.
    pub fn on_write(&mut self) -> u64 {
        self.unarrived += 1;
        self.released + self.held.len() as u64
    }

    pub fn on_arrival(&mut self, epoch: u64, out: &mut Outbox) {
        match self.held.get_mut((epoch - self.released) as usize) {
            Some(fence) => fence.unarrived -= 1,
            None => self.unarrived -= 1,
        }
        while let Some(fence) = self.held.pop_front_if(|fence| fence.unarrived == 0) {
            self.released += 1;
            out.extend(fence.joins);
        }
    }

    /// Sends `join` to the coordinator, now or when its turn has come.
    #[inline]
    pub fn send(&mut self, join: Effect, is_fence: bool, out: &mut Outbox) {
        if self.unarrived > 0 && is_fence {
            let unarrived = std::mem::take(&mut self.unarrived);
            self.held.push_back(Fence { unarrived, joins: vec![join] });
        } else if let Some(last) = self.held.back_mut() {
            last.joins.push(join);
        } else {
            out.push(join);
        }
    }

    pub fn have_all_arrived(&self) -> bool {
        self.unarrived == 0 && self.held.is_empty()
    }
}
