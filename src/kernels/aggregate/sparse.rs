//! Sparse input: a checked view of compressed rows, whose absent cells count as zeros.

use std::fmt::Debug;

use ndarray::{Array1, Axis};

use super::cell::Cell;
use super::reducer::Reducer;
use super::{Aggregate, Partial, dense};
use crate::error::{Error, Result};
use crate::kernels::memory::try_filled;
use crate::kernels::parallel;

/// Rows that a thread takes at a time.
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
pub struct Csr<'a, E>(pub(super) Rows<'a, E>);

#[derive(Clone, Copy, Debug)]
pub struct Rows<'a, E> {
    pub(super) shape: (usize, usize),
    starts: Indices<'a>,
    columns: Indices<'a>,
    values: &'a [E],
}

/// Indices of any common width. Signed ones are checked not to be negative.
#[derive(Clone, Copy, Debug)]
pub enum Indices<'a> {
    Short(&'a [u16]),
    Narrow(&'a [u32]),
    Wide(&'a [u64]),
}

/// The integer types that a [`Csr`] takes as indices. It cannot be named outside the crate.
pub trait Index: Copy + Debug + TryInto<usize> {
    fn erase(indices: &[Self]) -> Indices<'_>;
}

macro_rules! indices {
    ($($type:ty)*) => {$(
        impl Index for $type {
            fn erase(indices: &[Self]) -> Indices<'_> {
                match size_of::<Self>() {
                    2 => Indices::Short(bytemuck::cast_slice(indices)),
                    4 => Indices::Narrow(bytemuck::cast_slice(indices)),
                    _ => Indices::Wide(bytemuck::cast_slice(indices)),
                }
            }
        }
    )*};
}
indices!(u16 i16 u32 i32 u64 i64 usize isize);

impl Indices<'_> {
    fn at(self, position: usize) -> usize {
        match self {
            Indices::Short(indices) => indices[position].into(),
            Indices::Narrow(indices) => indices[position] as usize,
            Indices::Wide(indices) => indices[position] as usize,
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
        Ok(Csr(Rows { shape, starts: S::erase(starts), columns: C::erase(columns), values }))
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> (usize, usize) {
        self.0.shape
    }

    /// As [`aggregate`](super::aggregate) of the dense matrix.
    ///
    /// # Errors
    /// Those of the dense function.
    pub fn aggregate<A: Aggregate<E>>(&self, how: A) -> Result<A::Output> {
        Partial::of_sparse(self, how)?.finish()
    }

    /// As [`aggregate_axis`](super::aggregate_axis) of the dense matrix.
    ///
    /// # Errors
    /// Those of the dense function.
    pub fn aggregate_axis<A: Aggregate<E>>(&self, axis: Axis, how: A) -> Result<Array1<A::Output>> {
        Partial::along_sparse(self, axis, how)?.finish_array()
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
        return Err(format!(
            "expected one row start more than its {height} rows, found {}",
            starts.len()
        ));
    }
    if columns.len() != values {
        return Err(format!(
            "expected a column for each of {values} values, found {}",
            columns.len()
        ));
    }
    let start = |row: usize| starts[row].try_into().ok();
    if start(0) != Some(0) || start(height) != Some(values) {
        let (first, last) = (starts[0], starts[height]);
        return Err(format!("expected row starts from 0 to {values}, found {first:?} to {last:?}"));
    }
    for row in 0..height {
        let Some(own) = start(row).zip(start(row + 1)).and_then(|(from, to)| columns.get(from..to))
        else {
            let (from, to) = (starts[row], starts[row + 1]);
            return Err(format!(
                "expected rising row starts up to {values}, found {from:?} and {to:?} at row {row}"
            ));
        };
        let mut least = 0;
        for &column in own {
            match column.try_into() {
                Ok(column) if (least..width).contains(&column) => least = column + 1,
                _ => {
                    return Err(format!(
                        "expected rising columns below {width} in row {row}, found {column:?}"
                    ));
                }
            }
        }
    }
    Ok(())
}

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
