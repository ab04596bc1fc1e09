//! The handle on a table, and its calls.

mod adds;
mod builder;
mod handle;
mod kernels;
mod keys;
mod reads;

pub use builder::TableBuilder;
pub use handle::Table;
pub use keys::{KeyTable, KeyTableBuilder};
