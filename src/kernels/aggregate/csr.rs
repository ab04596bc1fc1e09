//! Sparse input: a checked view of compressed rows, whose absent cells count as zeros.

use std::fmt::Debug;

use crate::error::{Error, Result};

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
    pub(super) shape: (usize, usize),
    pub(super) starts: Indices<'a>,
    pub(super) columns: Indices<'a>,
    pub(super) values: &'a [E],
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
    pub(super) fn at(self, entry: usize) -> usize {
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
        let Some(row_columns) =
            start(row).zip(start(row + 1)).and_then(|(from, to)| columns.get(from..to))
        else {
            let (from, to) = (starts[row], starts[row + 1]);
            return Err(format!(
                "expected rising row starts up to {values}, found {from:?} and {to:?} at row {row}"
            ));
        };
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
