//! The values of one shard with its updater's state, and the reads and updates of them.

use std::ops::Range;

use ndarray::ArrayView2;

use super::sum::{Sum, SumPart};
use super::update::{Cells, OptimiserStep, add};
use crate::kernels::memory::LOOKAHEAD;
use crate::kernels::parallel::{self, PIECE};
use crate::kernels::select_per_row;
use crate::kernels::vector::{are_finite, combine, prefetch};
use crate::number::{Element, Float, Number, with_dtype, with_float};
use crate::payload::{Data, Piece};
use crate::protocol::{Delta, Query};
use crate::settings::{Rule, TableSpec, Uniform};

pub(super) struct Store {
    pub rows: Range<usize>,
    pub width: usize,
    rule: Rule,
    /// Shared with the snapshots that `get` gave out, until an add comes.
    values: Data,
    state: [Data; 4],
    /// While it is false, a check for overflows need not look at the cells before an update.
    pub may_hold_non_finite: bool,
}

impl Store {
    /// `None` if the allocator refuses.
    pub fn new(
        spec: &TableSpec,
        rows: Range<usize>,
        init: Option<Data>,
        checks_finite: bool,
    ) -> Option<Store> {
        let [master, first, second, steps] =
            spec.state_sizes(rows.len()).map(|(dtype, len)| Data::zeroed(dtype, len));
        let mut state = [master?, first?, second?, steps?];
        if let Some(init) = init.as_ref().filter(|_| state[0].len() > 0) {
            with_float!(spec.dtype, E => combine(state[0].cells_mut(), init.cells::<E>(), |_, x| x.to_wide()));
        }
        // Without the check nothing asks, so no values are searched, here or in `start_row`.
        let may_hold_non_finite =
            !checks_finite || init.as_ref().is_some_and(|init| !init.is_finite(0..init.len()));
        let values = match init {
            // A slice would keep the whole initial value alive.
            Some(values) if spec.shard_count() > 1 => values.detached(),
            Some(values) => values,
            None => Data::zeroed(spec.dtype, rows.len() * spec.columns)?,
        };
        let (width, rule) = (spec.columns, spec.updater.rule);
        Some(Store { rows, width, rule, values, state, may_hold_non_finite })
    }

    /// Gives a row the starting values of the row or key `id`.
    pub fn start_row(&mut self, row: usize, id: usize, uniform: Uniform) {
        let cells = self.cells_of(row);
        with_float!(self.values.dtype(), E => {
            let values = &mut self.values.cells_mut::<E>()[cells.clone()];
            uniform.fill(id, values);
            self.may_hold_non_finite = self.may_hold_non_finite || !are_finite(values);
            let master = cells_if_any(&mut self.state[0]).get_mut(cells);
            combine(master.unwrap_or_default(), values, |_, x| x.to_wide());
        });
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Where a row lies in the values.
    #[inline]
    pub fn cells_of(&self, row: usize) -> Range<usize> {
        let start = (row - self.rows.start) * self.width;
        start..start + self.width
    }

    /// Adds rows of zeros, up to so many in all. The allocator can do that in place, where a new
    /// buffer would need twice the memory for a moment.
    pub fn grow(&mut self, rows: usize) {
        for data in self.state.iter_mut().chain([&mut self.values]).filter(|data| data.len() > 0) {
            let len = data.len() / self.rows.len() * rows;
            with_dtype!(data.dtype(), E => {
                let mut cells = std::mem::replace(data, Data::from_slice::<E>(&[])).into_vec::<E>();
                cells.reserve_exact(len - cells.len());
                cells.resize(len, bytemuck::Zeroable::zeroed());
                *data = Data::from_vec(cells);
            });
        }
        self.rows = 0..rows;
    }

    /// The values, and the states as in a [`RowsSnapshot`](crate::protocol::RowsSnapshot).
    pub fn arrays(&self) -> (&Data, &[Data; 4]) {
        (&self.values, &self.state)
    }

    pub fn restore(
        &mut self,
        rows: Range<usize>,
        values: Piece,
        state: [Piece; 4],
        is_whole: bool,
    ) {
        let own = |piece: Piece| {
            let data = piece.into_data();
            if is_whole { data } else { data.into_unshared() }
        };
        self.rows = rows;
        self.values = own(values);
        self.state = state.map(own);
        self.may_hold_non_finite = true;
    }

    pub fn read(&self, query: &Query) -> Option<Data> {
        let shape = (self.rows.len(), self.width);
        Some(match query {
            Query::Nothing | Query::Entries | Query::Changed { .. } => return None,
            Query::Whole => self.values.clone(),
            Query::Rows(rows) => self.values.gather_rows(self.width, self.rows.start, rows),
            Query::Aggregate(aggregation) => aggregation.run(&self.values, shape),
            Query::Select(columns) => with_float!(self.values.dtype(), E => {
                let values = ArrayView2::from_shape(shape, self.values.cells::<E>());
                let selected = select_per_row(&values.expect("it is the shard's shape"), columns);
                Data::from_array(selected.expect("the worker checked the indices").into_shared())
            }),
        })
    }

    /// Sums `deltas` in order, and runs the updater once on the rows that they name.
    pub fn apply(&mut self, deltas: &[&Delta], rate: f64) {
        match self.rule {
            _ if self.values.len() == 0 => {}
            Rule::Add => with_dtype!(self.values.dtype(), E => {
                self.update::<E>(deltas, &|cells, block, _, _| add(cells.values, block));
            }),
            _ => with_float!(self.values.dtype(), E => self.optimise::<E>(deltas, rate)),
        }
    }

    fn optimise<E: Float>(&mut self, deltas: &[&Delta], rate: f64) {
        let (rule, width) = (self.rule, self.width);
        self.update::<E>(deltas, &|cells, block, start, steps| {
            OptimiserStep { rule, rate, width, steps }.take(cells, block, start);
        });
    }

    fn update<E: Number>(&mut self, deltas: &[&Delta], update: Update<'_, E>) {
        let (first, width) = (self.rows.start, self.width);
        let Some(sum) = Sum::<E>::new(deltas, first, width) else { return };
        let [master, first_state, second_state, steps] = &mut self.state;
        let state = [cells_if_any(master), cells_if_any(first_state), cells_if_any(second_state)];
        let steps = cells_if_any::<u64>(steps);
        let mut cells = Cells { values: self.values.cells_mut::<E>(), state };
        let Some(rows) = sum.sparse_rows() else {
            for step in steps.iter_mut() {
                *step += 1;
            }
            let bytes = size_of_val(cells.values) * deltas.len();
            let pieces = std::iter::from_fn(|| cells.split_off(PIECE)).zip((0..).step_by(PIECE));
            return parallel::for_each(bytes, pieces, |(mut piece, start)| {
                sum.for_each_block(start..start + piece.values.len(), |at, block| {
                    update(piece.part(at.clone()), block, start + at.start, steps);
                });
            });
        };
        let mut scratch = Vec::new();
        for (index, &row) in rows.iter().enumerate() {
            if let Some(&ahead) = rows.get(index + LOOKAHEAD) {
                prefetch(&cells.values[(ahead - first) * width..][..width]);
            }
            if let Some(step) = steps.get_mut(row - first) {
                *step += 1;
            }
            let start = (row - first) * width;
            let block = sum.sparse_row(index, &mut scratch);
            update(cells.part(start..start + width), block, start, steps);
        }
    }
}

/// Updates some cells by their part of the sum. It also gets their place in the shard, and Adam's
/// counts.
type Update<'a, E> = &'a (dyn Fn(Cells<'_, E>, SumPart<'_, E>, usize, &[u64]) + Sync);

#[inline]
fn cells_if_any<E: Number>(state: &mut Data) -> &mut [E] {
    if state.len() == 0 { &mut [] } else { state.cells_mut() }
}
