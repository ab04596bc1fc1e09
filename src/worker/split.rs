//! Splitting a request over the shards that own its rows, and joining their answers.

use std::collections::BTreeMap;

use smallvec::{SmallVec, smallvec};

use crate::kernels::memory;
use crate::number::with_dtype;
use crate::payload::Data;
use crate::protocol::{Delta, Query, RowIds};
use crate::settings::TableSpec;

/// One item for each shard concerned, in rising order of shards.
pub(super) type ByShard<T> = SmallVec<[(usize, T); 1]>;

pub(super) fn every_shard<T>(spec: &TableSpec, item: impl Fn(usize) -> T) -> ByShard<T> {
    (0..spec.shard_count()).map(|shard| (shard, item(shard))).collect()
}

/// If the table keeps clocks, every shard gets a part, since the add moves the clock on all.
pub(super) fn delta(spec: &TableSpec, delta: Delta) -> ByShard<Delta> {
    let parts = match &delta {
        Delta::Rows(rows, data) => match Owners::of(spec, rows) {
            Owners::Nobody => ByShard::new(),
            Owners::One(shard) => smallvec![(shard, delta)],
            Owners::Several(groups) => {
                let part = |(shard, at): &(usize, Vec<usize>)| {
                    (*shard, Delta::Rows(picked(rows, at), data.gather_rows(spec.columns, 0, at)))
                };
                groups.0.iter().map(part).collect()
            }
        },
        _ if spec.shard_count() == 1 => smallvec![(0, delta)],
        _ => every_shard(spec, |shard| delta.part(spec, shard)),
    };
    if !spec.keeps_clocks() || parts.len() == spec.shard_count() {
        return parts;
    }
    let mut all = every_shard(spec, |_| Delta::Nothing);
    for (shard, delta) in parts {
        all[shard].1 = delta;
    }
    all
}

/// A read of no rows still waits for its turn, at the shard `home`.
pub(super) fn query(
    spec: &TableSpec,
    query: Query,
    home: usize,
) -> (ByShard<Query>, Option<Box<RowGroups>>) {
    let parts = match &query {
        Query::Rows(rows) => match Owners::of(spec, rows) {
            Owners::Nobody => smallvec![(home, query)],
            Owners::One(shard) => smallvec![(shard, query)],
            Owners::Several(groups) => {
                let parts =
                    groups.0.iter().map(|(shard, at)| (*shard, Query::Rows(picked(rows, at))));
                return (parts.collect(), Some(Box::new(groups)));
            }
        },
        Query::Select(columns) => {
            every_shard(spec, |shard| Query::Select(columns[spec.rows_of(shard)].to_vec()))
        }
        _ => every_shard(spec, |_| query.clone()),
    };
    (parts, None)
}

fn picked(rows: &[usize], positions: &[usize]) -> RowIds {
    positions.iter().map(|&position| rows[position]).collect()
}

/// Which shards own the rows of a request.
enum Owners {
    Nobody,
    One(usize),
    Several(RowGroups),
}

/// Each shard, in rising order, with the positions of its rows in the request.
pub(super) struct RowGroups(Vec<(usize, Vec<usize>)>);

impl Owners {
    fn of(spec: &TableSpec, rows: &[usize]) -> Owners {
        let Some(&first) = rows.first() else { return Owners::Nobody };
        if spec.shards == 1 {
            return Owners::One(0);
        }
        let shard_of = spec.shard_of();
        let shard = shard_of(first);
        let own = spec.rows_of(shard);
        if rows.iter().all(|&row| own.contains(&row) || shard_of(row) == shard) {
            return Owners::One(shard);
        }
        let mut groups: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (position, &row) in rows.iter().enumerate() {
            groups.entry(shard_of(row)).or_default().push(position);
        }
        Owners::Several(RowGroups(groups.into_iter().collect()))
    }
}

impl RowGroups {
    /// Puts the shards' rows back in the order of the request.
    pub fn join(&self, answers: &[Data]) -> Data {
        let width = answers[0].len() / self.0[0].1.len();
        with_dtype!(answers[0].dtype(), E => {
            let mut cells = memory::zeroed::<E>(answers.iter().map(Data::len).sum());
            for ((_, positions), answer) in self.0.iter().zip(answers) {
                for (&position, row) in positions.iter().zip(answer.cells().chunks(width.max(1))) {
                    cells[position * width..][..width].copy_from_slice(row);
                }
            }
            Data::from_vec(cells)
        })
    }
}
