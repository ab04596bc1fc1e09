//! Splitting a request over the shards that own its rows, and joining their answers.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::kernels::memory;
use crate::number::Number;
use crate::payload::Data;
use crate::protocol::{Delta, Query, RowIds};
use crate::settings::TableSpec;
use crate::worker::link::{Ask, Parts};

/// `part` of each shard's range of rows.
pub(super) fn every_shard<T>(spec: &TableSpec, part: impl Fn(Range<usize>) -> T) -> Parts<T> {
    (0..spec.shard_count()).map(|shard| (shard, part(spec.rows_of(shard)))).collect()
}

pub(super) fn whole_delta(spec: &TableSpec, delta: Data) -> Parts<Delta> {
    if spec.shard_count() == 1 {
        return smallvec![(0, Delta::Whole(delta))];
    }
    let width = spec.columns;
    every_shard(spec, |rows| Delta::Whole(delta.slice(rows.start * width..rows.end * width)))
}

pub(super) fn row_delta(spec: &TableSpec, rows: &[usize], delta: Data) -> Parts<Delta> {
    match Groups::new(spec, rows) {
        Groups::None => Parts::new(),
        Groups::One(shard) => smallvec![(shard, Delta::Rows(RowIds::from_slice(rows), delta))],
        Groups::Several(groups) => {
            let part = |(shard, at): (usize, Vec<usize>)| {
                (shard, Delta::Rows(picked(rows, &at), delta.gather_rows(spec.columns, 0, &at)))
            };
            groups.into_iter().map(part).collect()
        }
    }
}

pub(super) fn row_asks(
    spec: &TableSpec,
    rows: &[usize],
    groups: &Groups,
    rank: usize,
) -> Parts<Ask> {
    let ask = |rows: RowIds| {
        let size = rows.len().saturating_mul(spec.row_size());
        Ask { query: Query::Rows(rows), answer_size: size, work: size }
    };
    match groups {
        // A read of no rows still waits for its turn.
        Groups::None => smallvec![(rank % spec.shard_count(), ask(RowIds::new()))],
        Groups::One(shard) => smallvec![(*shard, ask(RowIds::from_slice(rows)))],
        Groups::Several(groups) => {
            groups.iter().map(|(shard, at)| (*shard, ask(picked(rows, at)))).collect()
        }
    }
}

fn picked(rows: &[usize], positions: &[usize]) -> RowIds {
    positions.iter().map(|&position| rows[position]).collect()
}

/// Which shards own the rows of a request.
pub(super) enum Groups {
    None,
    One(usize),
    /// Each shard, in rising order, with the positions of its rows in the request.
    Several(Vec<(usize, Vec<usize>)>),
}

impl Groups {
    pub fn new(spec: &TableSpec, rows: &[usize]) -> Groups {
        let Some(&first) = rows.first() else { return Groups::None };
        let shard_of = spec.shard_of();
        let shard = shard_of(first);
        let own = spec.rows_of(shard);
        if rows.iter().all(|row| own.contains(row)) {
            return Groups::One(shard);
        }
        let mut groups: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        rows.iter()
            .enumerate()
            .for_each(|(position, &row)| groups.entry(shard_of(row)).or_default().push(position));
        Groups::Several(groups.into_iter().collect())
    }

    /// Puts the shards' rows back in the order of the request.
    pub fn restore_order<E: Number>(
        &self,
        mut parts: SmallVec<[Data; 1]>,
        shape: (usize, usize),
    ) -> Vec<E> {
        let Groups::Several(groups) = self else { return parts.remove(0).into_vec() };
        let width = shape.1;
        let mut cells = memory::zeroed(shape.0 * width);
        for ((_, positions), part) in groups.iter().zip(&parts) {
            for (&position, row) in positions.iter().zip(part.cells().chunks(width.max(1))) {
                cells[position * width..][..width].copy_from_slice(row);
            }
        }
        cells
    }
}
