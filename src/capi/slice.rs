//! One rank's part of the buffer of a `RabitAllgather`, and the checks that the parts fit.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The function's arguments, which count elements.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Slice {
    pub total: usize,
    pub begin: usize,
    pub own: usize,
    pub previous: usize,
}

impl Slice {
    /// `all` is in rank order, and each lies within its buffer.
    pub fn check_together(all: &[Slice]) -> Result<()> {
        let first = all[0].total;
        for (rank, &Slice { total, previous, .. }) in all.iter().enumerate() {
            ensure!(total == first, "total is {first} on rank 0 and {total} on rank {rank}");
            let before = (rank + all.len() - 1) % all.len();
            let own = all[before].own;
            // A lone rank has no previous one.
            if before != rank && previous != own {
                bail!(
                    "previous is {previous} on rank {rank}, but rank {before} holds {own} elements"
                );
            }
        }
        let mut held = Vec::from_iter((0..all.len()).filter(|&rank| all[rank].own > 0));
        held.sort_by_key(|&rank| all[rank].begin);
        for &[left, right] in held.array_windows() {
            let end = all[left].begin + all[left].own;
            ensure!(end <= all[right].begin, "the slices of ranks {left} and {right} overlap");
        }
        Ok(())
    }
}
