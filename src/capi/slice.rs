//! One rank's part of the buffer of a `RabitAllgather`, and the checks that the parts fit.

use serde::{Deserialize, Serialize};

use super::failure::Result;

/// The function's arguments, which count elements.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Slice {
    pub total: usize,
    pub begin: usize,
    pub own: usize,
    pub previous: usize,
}

impl Slice {
    pub fn check(&self) -> Result {
        let Slice { total, begin, own, .. } = *self;
        if begin.checked_add(own).is_none_or(|end| end > total) {
            return Err(format!("{own} elements from {begin} do not fit a total of {total}").into());
        }
        Ok(())
    }

    /// `all` is in rank order, and each has passed `check`.
    pub fn check_together(all: &[Slice]) -> Result {
        let first = all[0].total;
        for (rank, &Slice { total, previous, .. }) in all.iter().enumerate() {
            if total != first {
                return Err(format!("total is {first} on rank 0 and {total} on rank {rank}").into());
            }
            let before = (rank + all.len() - 1) % all.len();
            let own = all[before].own;
            // A lone rank has no previous one.
            if before != rank && previous != own {
                let found = format!("rank {before} holds {own} elements");
                return Err(format!("previous is {previous} on rank {rank}, but {found}").into());
            }
        }
        let mut held = Vec::from_iter((0..all.len()).filter(|&rank| all[rank].own > 0));
        held.sort_by_key(|&rank| all[rank].begin);
        for &[left, right] in held.array_windows() {
            if all[left].begin + all[left].own > all[right].begin {
                return Err(format!("the slices of ranks {left} and {right} overlap").into());
            }
        }
        Ok(())
    }
}
