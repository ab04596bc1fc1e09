//! Applying a vector to every row or column of a matrix, without repeating the vector in memory.

mod blocked;
mod dense;
mod instruction;

pub use blocked::{Block, BlockedMatrix};
pub use dense::add_replicated;
pub(crate) use dense::check_replicated;
pub use instruction::Replicate;
