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
        for (rank, slice) in all.iter().enumerate() {
            let before = (rank + all.len() - 1) % all.len();
            if slice.total != all[0].total {
                return Err(format!(
                    "total is {} on rank 0 and {} on rank {rank}",
                    all[0].total, slice.total
                )
                .into());
            }
            // A lone rank has no previous one.
            if before != rank && slice.previous != all[before].own {
                let (said, own) = (slice.previous, all[before].own);
                return Err(format!(
                    "previous is {said} on rank {rank}, but rank {before} holds {own} elements"
                )
                .into());
            }
        }
        let mut held = Vec::from_iter((0..all.len()).filter(|&rank| all[rank].own > 0));
        held.sort_by_key(|&rank| all[rank].begin);
        match held
            .windows(2)
            .find(|pair| all[pair[0]].begin + all[pair[0]].own > all[pair[1]].begin)
        {
            Some(pair) => {
                Err(format!("the slices of ranks {} and {} overlap", pair[0], pair[1]).into())
            }
            None => Ok(()),
        }
    }
}
