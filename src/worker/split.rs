//! Splits a request over the shards that own its rows, and makes the trainer's reply of their answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::call_table::{Assembly, Progress};
use super::calls::Context;
use super::tables::Tables;
use crate::kernels::memory;
use crate::number::{Dtype, with_dtype};
use crate::observe::Event;
use crate::payload::Data;
use crate::protocol::{Answers, CallId, Changes, Delta, Query, Reply, RowIds, Rows};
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

pub(super) fn on_answer(
    call: CallId,
    part: usize,
    (data, ids): (Option<Data>, Option<Box<Data>>),
    tables: &mut Tables,
    cx: &mut Context<'_>,
) {
    let Some(Progress::Read(read)) = cx.calls.table.progress(call) else {
        return cx.assert_forgotten(call);
    };
    if let Assembly::Open(scale, _) = read.then {
        let size = data.iter().chain(ids.as_deref()).map(Data::size).sum();
        read.bytes = read.bytes.saturating_add(scale.of(size));
        if read.answers.len() == read.missing as usize {
            read.answers.extend(read.answers.clone());
        }
        let shards = read.answers.len() / 2;
        if let Some(ids) = ids {
            read.answers[shards + part] = *ids;
        }
    }
    if let Some(data) = data {
        read.answers[part] = data;
    }
    read.missing -= 1;
    if read.missing == 0
        && let Progress::Read(read) = cx.calls.table.complete(call)
    {
        cx.note(Event::Received(read.bytes));
        let reply = match read.then {
            Assembly::AsTheyAre | Assembly::Open(_, None) => Reply::Answers(read.answers),
            Assembly::Join(groups) => Reply::Answers(smallvec![groups.join(&read.answers)]),
            Assembly::Open(_, Some(refresh)) => {
                let table = &mut tables.opened[refresh.table];
                let mut changes = changes(&read.answers, &table.spec);
                if cx.settings.replays() {
                    // The first answers have all rows.
                    let cells = &read.answers[..read.answers.len() / 2];
                    let mirror = table.mirror.get_or_insert_with(|| Box::new(Data::join(cells)));
                    changes.write_to(mirror.bytes_mut(), table.spec.row_size());
                    if refresh.is_first_of_round {
                        changes.parts = vec![(Rows::From(0), Data::clone(mirror))];
                    }
                }
                Reply::Changes(Arc::new(changes))
            }
        };
        cx.reply(call, reply);
    }
}

fn changes(answers: &Answers, spec: &TableSpec) -> Changes {
    let (cells, ids) = answers.split_at(answers.len() / 2);
    let mut changes = Changes { moved: 0, parts: Vec::new() };
    for (shard, (cells, ids)) in cells.iter().zip(ids).enumerate() {
        // A shard that sends all its rows leaves the ids as they were before any answer.
        let (own, is_listed) = (spec.rows_of(shard), ids.dtype() != Dtype::U8);
        changes.moved += if is_listed { ids.len() } else { own.len() };
        let rows = if is_listed { Rows::Listed(ids.clone()) } else { Rows::From(own.start) };
        changes.parts.push((rows, cells.clone()));
    }
    changes
}
