//! A table's shard: when adds take effect, when reads are answered, and the values.

mod clocks;
mod mentions;
mod shard;
mod step;
mod store;
mod sum;

pub(crate) use shard::Shard;
