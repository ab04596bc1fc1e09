//! Sparse input: a checked view of compressed rows, and its reduction, which takes the stored cells
//! as a dense slice and all the absent zeros at once.

use std::fmt::Debug;

use ndarray::Axis;

use super::cell::Cell;
use super::dense;
use super::reducer::Reducer;
use crate::error::{Error, Result};
use crate::kernels::memory::try_filled;
use crate::kernels::parallel;

/// A thread takes this many rows at a time.
const BATCH: usize = 256;

/// A matrix in compressed sparse row form, borrowed from whichever crate holds it.
///
/// Its aggregates are those of the dense matrix that has zeros in the absent cells.
///
/// ```
/// use trainyard::kernels::{Csr, Mean, Min};
/// use trainyard::ndarray::{Axis, array};
///
/// // 5 0 1
/// // 0 0 0
/// let x = Csr::new((2, 3), &[0u32, 2, 2], &[0u32, 2], &[5.0f32, 1.0])?;
/// assert_eq!(x.aggregate(Min)?, 0.0);
/// assert_eq!(x.aggregate_axis(Axis(1), Mean)?, array![2.0, 0.0]);
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Csr<'a, E> {
    shape: (usize, usize),
    starts: Indices<'a>,
    columns: Indices<'a>,
    values: &'a [E],
}

/// Indices of any common width. Signed ones are read as unsigned, which is safe because
/// [`Csr::new`] refuses negative ones.
#[derive(Clone, Copy, Debug)]
pub enum Indices<'a> {
    U16(&'a [u16]),
    U32(&'a [u32]),
    U64(&'a [u64]),
}

/// The integer types that a [`Csr`] takes as indices. It cannot be named outside the crate.
pub trait Index: Copy + Debug + TryInto<usize> {
    fn as_indices(indices: &[Self]) -> Indices<'_>;
}

macro_rules! indices {
    ($($type:ty)*) => {$(
        impl Index for $type {
            fn as_indices(indices: &[Self]) -> Indices<'_> {
                match size_of::<Self>() {
                    2 => Indices::U16(bytemuck::cast_slice(indices)),
                    4 => Indices::U32(bytemuck::cast_slice(indices)),
                    _ => Indices::U64(bytemuck::cast_slice(indices)),
                }
            }
        }
    )*};
}
indices!(u16 i16 u32 i32 u64 i64 usize isize);

impl Indices<'_> {
    #[inline]
    fn at(self, entry: usize) -> usize {
        match self {
            Indices::U16(indices) => indices[entry].into(),
            Indices::U32(indices) => indices[entry] as usize,
            Indices::U64(indices) => indices[entry] as usize,
        }
    }
}

impl<'a, E> Csr<'a, E> {
    /// Row r of a matrix of this `shape` has `values[i]` in column `columns[i]`, for i from
    /// `starts[r]` to before `starts[r + 1]`. Indices are integers of 16 bits or more.
    ///
    /// # Errors
    /// `InvalidInput` unless there is one start more than rows, the starts rise from 0 to the
    /// number of values, there is a column for each value, and each row's columns rise and are in
    /// range.
    pub fn new<S: Index, C: Index>(
        shape: (usize, usize),
        starts: &'a [S],
        columns: &'a [C],
        values: &'a [E],
    ) -> Result<Self> {
        check(shape, starts, columns, values.len())
            .map_err(|why| Error::invalid(format!("sparse matrix: {why}")))?;
        Ok(Csr { shape, starts: S::as_indices(starts), columns: C::as_indices(columns), values })
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> (usize, usize) {
        self.shape
    }
}

fn check<S: Index, C: Index>(
    shape: (usize, usize),
    starts: &[S],
    columns: &[C],
    values: usize,
) -> Result<(), String> {
    let (height, width) = shape;
    if height.checked_mul(width).is_none() {
        return Err(format!("the number of cells in {height} rows of {width} overflows"));
    }
    if starts.len().checked_sub(1) != Some(height) {
        let found = starts.len();
        return Err(format!("expected one row start more than its {height} rows, found {found}"));
    }
    if columns.len() != values {
        let found = columns.len();
        return Err(format!("expected a column for each of {values} values, found {found}"));
    }
    let start = |row: usize| starts[row].try_into().ok();
    if start(0) != Some(0) || start(height) != Some(values) {
        let (first, last) = (starts[0], starts[height]);
        return Err(format!("expected row starts from 0 to {values}, found {first:?} to {last:?}"));
    }
    for row in 0..height {
        let entries = start(row).zip(start(row + 1)).and_then(|(from, to)| columns.get(from..to));
        let row_columns = entries.ok_or_else(|| {
            let found = format!("{:?} and {:?} at row {row}", starts[row], starts[row + 1]);
            format!("expected rising row starts up to {values}, found {found}")
        })?;
        let mut lowest_allowed = 0;
        for &column in row_columns {
            let allowed = column.try_into().ok().filter(|at| (lowest_allowed..width).contains(at));
            lowest_allowed = 1 + allowed.ok_or_else(|| {
                format!("expected rising columns below {width} in row {row}, found {column:?}")
            })?;
        }
    }
    Ok(())
}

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
