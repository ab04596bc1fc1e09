//! The settings of a table, and the split of its rows over shards.

use std::fmt;
use std::mem::discriminant;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::numbers::{check_count, share};
use super::uniform::Uniform;
use super::updater::{Rule, Updater};
use crate::error::{Error, ErrorKind, Result};
use crate::number::{Dtype, mix};

/// How far the workers of a table may drift apart.
///
/// A worker's *clock* on a table is the number of adds that it has made to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Consistency {
    /// An add takes effect on arrival, and a read never waits.
    #[default]
    Async,
    /// Bulk synchronous: the workers' n-th adds are summed in rank order and take effect together.
    /// A read at clock c sees exactly the first c rounds.
    Bsp,
    /// Stale synchronous: an add takes effect on arrival, and a read waits until no worker's clock
    /// is more than this far behind the reader's.
    Ssp(u64),
}

/// Everything about a table that its workers must agree on.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct TableSpec {
    pub name: Arc<str>,
    pub dtype: Dtype,
    /// Whether any `u64` is the number of a row, which its first add makes. `rows` is then 0.
    pub has_keys: bool,
    pub rows: usize,
    pub columns: usize,
    pub consistency: Consistency,
    pub shards: usize,
    #[cfg_attr(feature = "mpi", serde(with = "super::updater::Sent"))]
    pub updater: Updater,
    pub uniform: Option<Uniform>,
}

impl TableSpec {
    pub fn check(&self) -> Result<()> {
        check_count("shards", self.shards)?;
        self.updater.check(self.dtype)?;
        if let Some(uniform) = self.uniform {
            uniform.check(self.dtype)?;
        }
        if self.has_keys && usize::BITS < u64::BITS {
            return Err(Error::invalid("a key table needs a 64-bit machine"));
        }
        let cells = self.rows.max(1).checked_mul(self.columns.max(1));
        let bytes = cells.and_then(|cells| cells.checked_mul(self.dtype.size()));
        match bytes.map(isize::try_from) {
            Some(Ok(_)) => Ok(()),
            _ => Err(self.too_large("its size in bytes overflows")),
        }
    }

    pub fn too_large(&self, why: &str) -> Error {
        let Self { rows, columns, dtype, .. } = self;
        Error::new(ErrorKind::Limit, format!("{dtype}[{rows}, {columns}] is too large: {why}"))
    }

    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    pub fn row_size(&self) -> usize {
        self.columns * self.dtype.size()
    }

    pub fn keeps_clocks(&self) -> bool {
        self.consistency != Consistency::Async
    }

    /// The type and length, for so many rows, of the master weights, the updater's two states and
    /// Adam's counts. Those that the table does not need have the length 0.
    pub fn state_sizes(&self, rows: usize) -> [(Dtype, usize); 4] {
        let rule = self.updater.rule;
        let wide = self.dtype.wide();
        let cells = rows * self.columns;
        let is_adam = matches!(rule, Rule::Adam | Rule::AdamW(_));
        [
            (wide, cells, rule != Rule::Add && wide != self.dtype),
            (wide, cells, !matches!(rule, Rule::Add | Rule::Sgd)),
            (wide, cells, is_adam || matches!(rule, Rule::Ftrl { .. })),
            (Dtype::U64, rows, is_adam && cells > 0),
        ]
        .map(|(dtype, len, is_needed)| (dtype, if is_needed { len } else { 0 }))
    }

    /// Whether a table like `other` can go on from this one's state: shards and rates may differ.
    pub fn has_the_state_of(&self, other: &TableSpec) -> bool {
        self.dtype == other.dtype
            && self.has_keys == other.has_keys
            && self.shape() == other.shape()
            && self.consistency == other.consistency
            && discriminant(&self.updater.rule) == discriminant(&other.updater.rule)
    }

    /// The shards that exist. One that would hold no row is left out, unless it is the only one.
    pub fn shard_count(&self) -> usize {
        if self.has_keys { self.shards } else { self.shards.min(self.rows).max(1) }
    }

    pub fn rows_of(&self, shard: usize) -> Range<usize> {
        share(self.rows, self.shard_count(), shard)
    }

    pub fn cells_of(&self, shard: usize) -> Range<usize> {
        let rows = self.rows_of(shard);
        rows.start * self.columns..rows.end * self.columns
    }

    /// The inverse of `rows_of`. In a key table each shard has a range of the keys' hashes, so keys
    /// in the order of their hashes are in the order of their shards, however many there are.
    pub fn shard_of(&self) -> impl Fn(usize) -> usize {
        let has_keys = self.has_keys;
        let shards = self.shards as u128;
        let (short, long_ones) = (self.rows / self.shard_count(), self.rows % self.shard_count());
        move |row| {
            if has_keys {
                ((u128::from(mix(row as u64)) * shards) >> 64) as usize
            } else if row < long_ones * (short + 1) {
                row / (short + 1)
            } else {
                (row - long_ones) / short
            }
        }
    }
}

/// Floats cannot be hashed, so only a few of the settings are.
impl std::hash::Hash for TableSpec {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        (&self.name, self.dtype, self.shape()).hash(hasher);
    }
}

impl fmt::Display for TableSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, rows, columns, consistency, shards, .. } = self;
        let plural = if *shards == 1 { "" } else { "s" };
        let rows = if self.has_keys { "keys".to_owned() } else { rows.to_string() };
        write!(f, "{dtype}[{rows}, {columns}], {consistency:?}, {shards} shard{plural}")?;
        if self.updater.rule != Rule::Add {
            write!(f, ", {}", self.updater)?;
        }
        if let Some(Uniform { bound, seed }) = self.uniform {
            write!(f, ", init_uniform({bound}, {seed})")?;
        }
        Ok(())
    }
}

#[cfg(test)]
impl TableSpec {
    /// A table of one `i64`, to which adds are added.
    pub fn counter(consistency: Consistency) -> Arc<TableSpec> {
        Arc::new(TableSpec {
            name: "counter".into(),
            dtype: Dtype::I64,
            rows: 1,
            columns: 1,
            consistency,
            shards: 1,
            updater: Updater::add(),
            has_keys: false,
            uniform: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_in_a_run_or_at_a_stride_of_a_power_of_two_spread_within_a_tenth_of_evenly() {
        for (shards, power) in
            [2, 3, 8, 16].into_iter().flat_map(|shards| (0..=48).map(move |power| (shards, power)))
        {
            let spec = TableSpec {
                has_keys: true,
                shards,
                ..TableSpec::clone(&TableSpec::counter(Consistency::Async))
            };
            let shard_of = spec.shard_of();
            let mut counts = vec![0usize; shards];
            for index in 0..2048 * shards {
                counts[shard_of(index << power)] += 1;
            }
            assert!(
                counts.iter().all(|count| count.abs_diff(2048) <= 204),
                "2^{power}: {counts:?}"
            );
        }
    }
}
