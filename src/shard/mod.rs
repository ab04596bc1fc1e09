//! A table's shard: when adds take effect, when reads are answered, and the values.

mod changes;
mod clocks;
mod contents;
mod overflow;
mod rules;
mod store;
mod sum;
#[cfg(test)]
mod tests;
mod update;

pub(crate) use rules::Shard;
