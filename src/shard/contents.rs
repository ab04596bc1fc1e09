//! What a shard holds, in a table of either kind. A key table is a matrix whose rows are given out
//! as keys come, so both kinds sum and update by the same code.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::changes::ChangeLog;
use super::overflow::{Overflow, apply_checked};
use super::store::Store;
use crate::number::{mix, with_float};
use crate::payload::{Data, Piece};
use crate::protocol::{Delta, PendingAdd, Query, RowIds, RowsSnapshot, WorkerId};
use crate::settings::TableSpec;

/// A key table grows by this share of its rows at a time.
const GROWTH: usize = 16;

pub(super) struct Contents {
    spec: Arc<TableSpec>,
    shard: usize,
    store: Store,
    /// In a key table, the row of each key. They are the first rows of the store, which has at least one.
    rows: FxHashMap<usize, usize>,
    /// From the first `refresh` on.
    changes: Option<Box<ChangeLog>>,
    checks_finite: bool,
}

/// The cells of an answer, and for an open query which rows they are, unless they are all.
pub(super) type Answer = (Option<Data>, Option<Data>);

impl Contents {
    /// `None` if the allocator refuses.
    pub fn new(
        spec: Arc<TableSpec>,
        shard: usize,
        init: Option<Data>,
        checks_finite: bool,
    ) -> Option<Contents> {
        let own = spec.rows_of(shard);
        let rows = if spec.has_keys { 0..1 } else { own.clone() };
        let mut store = Store::new(&spec, rows, init, checks_finite)?;
        if let Some(uniform) = spec.uniform.filter(|_| spec.columns > 0) {
            for row in own {
                store.start_row(row, row, uniform);
            }
        }
        Some(Contents {
            spec,
            shard,
            store,
            rows: FxHashMap::default(),
            changes: None,
            checks_finite,
        })
    }

    /// One step of the updater, on the sum of `deltas`. If it checks for them, `Err` has the first NaN
    /// or infinity that it has made, in words.
    #[inline]
    pub fn apply(&mut self, deltas: &[&Delta], rate: f64) -> Result<(), String> {
        if !self.spec.has_keys {
            return self.apply_to_rows(deltas, rate);
        }
        let by_row = Vec::from_iter(deltas.iter().filter_map(|delta| {
            Some(Delta::Rows(self.rows_for_adding(delta.rows()), delta.data()?.clone()))
        }));
        self.apply_to_rows(&Vec::from_iter(&by_row), rate)
    }

    fn apply_to_rows(&mut self, deltas: &[&Delta], rate: f64) -> Result<(), String> {
        if let Some(changes) = &mut self.changes {
            for delta in deltas {
                changes.note(delta);
            }
        }
        if !self.checks_finite {
            self.store.apply(deltas, rate);
        } else if let Some(overflow) = apply_checked(&mut self.store, deltas, rate) {
            let Overflow { row, column, value, is_in_state } = overflow;
            let id = self.rows.iter().find(|entry| *entry.1 == row).map_or(row, |entry| *entry.0);
            let place = if is_in_state { "the updater's state of " } else { "" };
            return Err(format!("{place}element [{id}, {column}] {value}"));
        }
        Ok(())
    }

    /// All are looked up before any is made, so that their cache misses overlap.
    fn find(&self, keys: &[usize]) -> RowIds {
        keys.iter().map(|key| self.rows.get(key).copied().unwrap_or(usize::MAX)).collect()
    }

    fn rows_for_adding(&mut self, keys: &[usize]) -> RowIds {
        let mut rows = self.find(keys);
        for (row, &key) in rows.iter_mut().zip(keys).filter(|(row, _)| **row == usize::MAX) {
            let next = self.rows.len();
            *row = *self.rows.entry(key).or_insert(next);
            if *row == self.store.len() {
                self.store.grow(next + next.div_ceil(GROWTH));
            }
            if let Some(uniform) = self.spec.uniform.filter(|_| *row == next) {
                self.store.start_row(next, key, uniform);
            }
        }
        rows
    }

    pub fn read(&mut self, reader: WorkerId, query: &Query) -> Answer {
        match query {
            Query::Rows(keys) if self.spec.has_keys => (Some(self.read_keys(keys)), None),
            Query::Entries => {
                let (cells, keys) = self.entries();
                (Some(cells), Some(keys))
            }
            Query::Changed { has_earlier } => {
                let changed = self.changes.get_or_insert_default().since_last_asked(reader);
                let Some(rows) = changed.filter(|_| *has_earlier) else {
                    return (self.store.read(&Query::Whole), None);
                };
                let cells = self.store.read(&Query::Rows(RowIds::from_slice(&rows)));
                (cells, Some(Data::from_vec(rows)))
            }
            query => (self.store.read(query), None),
        }
    }

    fn read_keys(&self, keys: &[usize]) -> Data {
        let (mut rows, width) = (self.find(keys), self.spec.columns);
        let absent = Vec::from_iter((0..keys.len()).filter(|&at| rows[at] == usize::MAX));
        for &at in &absent {
            rows[at] = 0;
        }
        let mut cells = self.store.arrays().0.gather_rows(width, 0, &rows);
        for at in absent {
            match self.spec.uniform {
                Some(uniform) => with_float!(self.spec.dtype, E => {
                    uniform.fill(keys[at], &mut cells.cells_mut::<E>()[at * width..][..width]);
                }),
                None => {
                    cells.bytes_mut()[at * self.spec.row_size()..][..self.spec.row_size()].fill(0)
                }
            }
        }
        cells
    }

    /// All cells, and in a key table the keys of their rows. It shares the shard's memory.
    pub fn entries(&self) -> (Data, Data) {
        let mut keys = vec![0; self.rows.len()];
        for (&key, &row) in &self.rows {
            keys[row] = key as u64;
        }
        let values = self.store.arrays().0;
        let len = if self.spec.has_keys { keys.len() * self.spec.columns } else { values.len() };
        let cells = values.slice(0..len);
        (cells, Data::from_vec(keys))
    }

    /// That of a matrix shares the shard's memory until either changes.
    pub fn snapshot(&self, pending: Vec<PendingAdd>) -> RowsSnapshot {
        let mut entries = Vec::from_iter(self.rows.iter().map(|(&key, &row)| (key as u64, row)));
        entries.sort_unstable_by_key(|&(key, _)| mix(key));
        let (keys, rows): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let stored = |data: &Data| match self.spec.has_keys {
            true => Piece::from(data.gather_rows(data.len() / self.store.len(), 0, &rows)),
            false => data.clone().into(),
        };
        let (values, state) = self.store.arrays();
        RowsSnapshot {
            keys: Data::from_vec(keys).into(),
            values: stored(values),
            state: state.each_ref().map(stored),
            pending,
        }
    }

    pub fn restore(&mut self, keys: &Piece, values: Piece, state: [Piece; 4]) {
        let keys = keys.data().cells::<u64>();
        (self.rows, self.changes) = (keys.iter().map(|&key| key as usize).zip(0..).collect(), None);
        let rows = if self.spec.has_keys { 0..keys.len() } else { self.spec.rows_of(self.shard) };
        if self.spec.has_keys && keys.is_empty() {
            self.store = Store::new(&self.spec, 0..1, None, self.checks_finite)
                .expect("the shard has had such a row");
        } else {
            self.store.restore(rows, values, state, self.spec.shard_count() == 1);
        }
    }
}
