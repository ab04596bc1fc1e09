//! The values of one shard, and the reads and updates of them.

use std::ops::Range;

use super::sum::{Block, Sum};
use crate::kernels::memory::{self, LOOKAHEAD};
use crate::kernels::parallel::{self, PIECE};
use crate::kernels::vector::{combine, prefetch};
use crate::number::{Arithmetic, Number, with_dtype};
use crate::payload::Data;
use crate::protocol::{Delta, Query};
use crate::settings::TableSpec;

pub(super) struct Store {
    rows: Range<usize>,
    width: usize,
    /// Shared with the snapshots that `get` gave out, until an add comes.
    values: Data,
}

impl Store {
    /// `None` if the allocator refuses.
    pub fn new(spec: &TableSpec, shard: usize, values: Option<Data>) -> Option<Store> {
        let len = spec.cells_of(shard).len();
        let values = match values {
            // A slice would keep the whole initial value alive.
            Some(values) if spec.shard_count() > 1 => values.detached(),
            Some(values) => values,
            None => with_dtype!(spec.dtype, E => Data::from_vec(memory::try_zeroed::<E>(len)?)),
        };
        Some(Store { rows: spec.rows_of(shard), width: spec.columns, values })
    }

    pub fn into_values(self) -> Data {
        self.values
    }

    pub fn read(&self, query: &Query) -> Option<Data> {
        match query {
            Query::Nothing => None,
            Query::Whole => Some(self.values.clone()),
            Query::Rows(rows) => Some(self.values.gather_rows(self.width, self.rows.start, rows)),
        }
    }

    /// Sums `deltas` in order, and updates the rows that they name once.
    pub fn apply(&mut self, deltas: &[&Delta]) {
        if self.values.len() > 0 {
            with_dtype!(self.values.dtype(), E => self.apply_typed::<E>(deltas));
        }
    }

    fn apply_typed<E: Number>(&mut self, deltas: &[&Delta]) {
        let (first, width) = (self.rows.start, self.width);
        let Some(sum) = Sum::<E>::new(deltas, first, width) else { return };
        let values = self.values.cells_mut::<E>();
        if let Some(rows) = sum.sparse_rows() {
            let mut scratch = Vec::new();
            for (index, &row) in rows.iter().enumerate() {
                if let Some(&ahead) = rows.get(index + LOOKAHEAD) {
                    prefetch(&values[(ahead - first) * width..][..width]);
                }
                let cells = &mut values[(row - first) * width..][..width];
                add(cells, sum.sparse_row(index, &mut scratch));
            }
        } else {
            let bytes = size_of_val(values) * deltas.len();
            parallel::for_each(bytes, values.chunks_mut(PIECE).enumerate(), |(index, piece)| {
                let cells = index * PIECE..index * PIECE + piece.len();
                sum.for_each_block(cells, |at, block| add(&mut piece[at], block));
            });
        }
    }
}

fn add<E: Number>(values: &mut [E], block: Block<'_, E>) {
    match block {
        Block::Plain(delta) => {
            combine(values, delta, |w, g| E::from_wide(w.to_wide().plus(g.to_wide())));
        }
        Block::Summed(delta) => combine(values, delta, |w, g| E::from_wide(w.to_wide().plus(g))),
    }
}
