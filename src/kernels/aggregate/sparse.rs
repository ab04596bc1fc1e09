//! Reduces a sparse matrix: its stored cells as a dense slice, and all its absent zeros at once.

use ndarray::Axis;

use super::cell::Cell;
use super::csr::{Index, Rows};
use super::dense;
use super::reducer::Reducer;
use crate::error::Result;
use crate::kernels::memory::try_filled;
use crate::kernels::parallel;

/// Rows that a thread takes at a time.
const BATCH: usize = 256;

/// One state for all cells, or one for each lane along `axis`.
pub(super) fn reduce<E: Cell, R: Reducer<E>>(
    x: Rows<'_, E>,
    axis: Option<Axis>,
) -> Result<Vec<R::State>> {
    let (height, width) = x.shape;
    match axis {
        None => {
            let row_of = |position| partition(height, |row| x.starts.at(row + 1) <= position);
            let place = |position| row_of(position) * width + x.columns.at(position);
            Ok(vec![with_zeros::<E, R>(x.values, height * width, place)])
        }
        Some(Axis(1)) => each_row::<E, R>(x),
        Some(_) => {
            let (starts, rows, values) = transposed(x)?;
            let (starts, columns) = (Index::erase(&starts), Index::erase(&rows));
            each_row::<E, R>(Rows { shape: (width, height), starts, columns, values: &values })
        }
    }
}

fn each_row<E: Cell, R: Reducer<E>>(x: Rows<'_, E>) -> Result<Vec<R::State>> {
    let mut states = try_filled(x.shape.0, R::of_zeros(1))?;
    parallel::for_each(
        size_of_val(x.values),
        states.chunks_mut(BATCH).enumerate(),
        |(batch, states)| {
            for (row, state) in (batch * BATCH..).zip(states) {
                let (from, to) = (x.starts.at(row), x.starts.at(row + 1));
                *state =
                    with_zeros::<E, R>(&x.values[from..to], x.shape.1, |i| x.columns.at(from + i));
            }
        },
    );
    Ok(states)
}

/// Reduces `len` cells, of which `stored[i]` is at `place(i)` and the others are zero.
fn with_zeros<E: Cell, R: Reducer<E>>(
    stored: &[E],
    len: usize,
    place: impl Fn(usize) -> usize,
) -> R::State {
    let absent = (len - stored.len()) as u64;
    let first_gap = |_| partition(stored.len(), |i| place(i) == i) as u64;
    let zeros = || R::relocate(R::of_zeros(absent), first_gap);
    let present = || R::relocate(dense::slice::<E, R>(stored), |i| place(i as usize) as u64);
    match (stored.len(), absent) {
        (0, _) => zeros(),
        (_, 0) => present(),
        (count, _) => R::merge((present(), count as u64), (zeros(), absent)),
    }
}

/// The first of `0..len` for which `is_before` is false, where it is true only for a leading part.
fn partition(len: usize, is_before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low + (high - low) / 2;
        if is_before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}

/// The starts, rows and values of the columns, by a counting sort.
fn transposed<E: Cell>(x: Rows<'_, E>) -> Result<(Vec<usize>, Vec<usize>, Vec<E>)> {
    let stored = x.values.len();
    let mut starts = try_filled(x.shape.1.saturating_add(1), 0)?;
    (0..stored).for_each(|position| starts[x.columns.at(position)] += 1);
    (1..starts.len()).for_each(|column| starts[column] += starts[column - 1]);
    // Each column's end moves down to its start as it is filled from the back.
    let (mut rows, mut values) = (vec![0; stored], vec![E::default(); stored]);
    for row in (0..x.shape.0).rev() {
        for position in x.starts.at(row)..x.starts.at(row + 1) {
            let start = &mut starts[x.columns.at(position)];
            *start -= 1;
            (rows[*start], values[*start]) = (row, x.values[position]);
        }
    }
    Ok((starts, rows, values))
}
