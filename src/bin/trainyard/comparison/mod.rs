//! Measuring finished runs and comparing them. `train` shows its one run in the same way.

pub mod outcome;
pub mod summary;
mod time_to_loss;
mod verdict;
