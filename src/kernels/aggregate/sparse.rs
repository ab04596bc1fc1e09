//! Reduces a sparse matrix: its stored cells as a dense slice, and all its absent zeros at once.

use ndarray::Axis;

use super::cell::Cell;
use super::csr::{Csr, Index};
use super::dense;
use super::reducer::Reducer;
use crate::error::Result;
use crate::kernels::memory::try_filled;
use crate::kernels::parallel;

/// A thread takes this many rows at a time.
const BATCH: usize = 256;

/// One state for all cells, or one for each lane along `axis`.
pub(super) fn reduce<E: Cell, R: Reducer<E>>(
    x: Csr<'_, E>,
    axis: Option<Axis>,
) -> Result<Vec<R::State>> {
    let (height, width) = x.shape;
    match axis {
        None => {
            let row_of = |entry| partition_point(height, |row| x.starts.at(row + 1) <= entry);
            let position = |entry| row_of(entry) * width + x.columns.at(entry);
            Ok(vec![with_zeros::<E, R>(x.values, height * width, position)])
        }
        Some(Axis(1)) => each_row::<E, R>(x),
        Some(_) => {
            let (starts, rows, values) = transposed(x)?;
            let starts = Index::as_indices(&starts);
            let columns = Index::as_indices(&rows);
            each_row::<E, R>(Csr { shape: (width, height), starts, columns, values: &values })
        }
    }
}

fn each_row<E: Cell, R: Reducer<E>>(x: Csr<'_, E>) -> Result<Vec<R::State>> {
    let mut states = try_filled(x.shape.0, R::of_zeros(1))?;
    let batches = states.chunks_mut(BATCH).enumerate();
    parallel::for_each(size_of_val(x.values), batches, |(batch, states)| {
        for (row, state) in (batch * BATCH..).zip(states) {
            let start = x.starts.at(row);
            let stored = &x.values[start..x.starts.at(row + 1)];
            *state = with_zeros::<E, R>(stored, x.shape.1, |i| x.columns.at(start + i));
        }
    });
    Ok(states)
}

/// Reduces `len` cells, of which `stored[i]` is at `position(i)` and the others are zero.
fn with_zeros<E: Cell, R: Reducer<E>>(
    stored: &[E],
    len: usize,
    position: impl Fn(usize) -> usize,
) -> R::State {
    let absent = (len - stored.len()) as u64;
    // The position of the first absent cell, which is where `ArgMin` or `ArgMax` finds a zero.
    let first_gap = |_| partition_point(stored.len(), |i| position(i) == i) as u64;
    let zeros = || R::map_position(R::of_zeros(absent), first_gap);
    let present = || R::map_position(dense::slice::<E, R>(stored), |i| position(i as usize) as u64);
    match (stored.len(), absent) {
        (0, _) => zeros(),
        (_, 0) => present(),
        (count, _) => R::merge((present(), count as u64), (zeros(), absent)),
    }
}

/// Like the slice method, for the range `0..len`: the first index for which `is_before` is false.
fn partition_point(len: usize, is_before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low + (high - low) / 2;
        if is_before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}

/// The matrix in compressed sparse column form (starts, rows and values), by a counting sort.
fn transposed<E: Cell>(x: Csr<'_, E>) -> Result<(Vec<usize>, Vec<usize>, Vec<E>)> {
    let stored = x.values.len();
    let mut starts = try_filled(x.shape.1.saturating_add(1), 0)?;
    for entry in 0..stored {
        starts[x.columns.at(entry)] += 1;
    }
    for column in 1..starts.len() {
        starts[column] += starts[column - 1];
    }
    // `starts` now holds the end of each column. Filling a column from the back lowers that to its
    // start.
    let mut rows = vec![0; stored];
    let mut values = vec![E::default(); stored];
    for row in (0..x.shape.0).rev() {
        for entry in x.starts.at(row)..x.starts.at(row + 1) {
            let start = &mut starts[x.columns.at(entry)];
            *start -= 1;
            rows[*start] = row;
            values[*start] = x.values[entry];
        }
    }
    Ok((starts, rows, values))
}
