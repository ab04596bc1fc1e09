//! One scalar from each row of a matrix or of a tile of its columns, and the backward pass of that.

use ndarray::{Array1, ArrayRef2};

use super::checks::require;
use super::parallel;
use crate::error::{Error, Result};
use crate::number::{Arithmetic, Float, Real};

/// A row with this index selects 0, and is left alone in the backward pass.
pub const MASKED: u32 = u32::MAX;

/// A thread takes this many rows at a time.
const BATCH: usize = 4096;
/// The bytes that reading one selected cell brings in from memory.
const CACHE_LINE: usize = 64;

/// `x[r, columns[r]]` for each row r. [`MASKED`] gives 0, and any other index past the width NaN.
///
/// # Errors
/// `InvalidInput` unless there is one index for each row.
pub fn select_per_row<E: Float>(x: &ArrayRef2<E>, columns: &[u32]) -> Result<Array1<E>> {
    select_in_tile(x, 0, x.ncols(), columns)
}

/// [`select_per_row`] where `tile` holds the columns from `first_column` on of a matrix `width`
/// wide.
///
/// A column of another tile gives 0, so the tiles' results add up to that of the whole.
///
/// # Errors
/// `InvalidInput` unless there is one index for each row, and the tile lies within the width.
pub fn select_in_tile<E: Float>(
    tile: &ArrayRef2<E>,
    first_column: usize,
    width: usize,
    columns: &[u32],
) -> Result<Array1<E>> {
    let range = ColumnRange::new(tile.dim(), first_column, width, columns)?;
    let tile = tile.view();
    Ok(range.select(columns, move |row, column| tile[[row, column]]))
}

/// Subtracts 1 from `x[r, columns[r]]` for each row r that is not [`MASKED`]. That turns softmax
/// probabilities into the gradient of the cross-entropy.
///
/// # Errors
/// `InvalidInput`, with `x` unchanged, unless there is one index for each row and each is masked or
/// within the width.
pub fn subtract_one_per_row<E: Float>(x: &mut ArrayRef2<E>, columns: &[u32]) -> Result<()> {
    let width = x.ncols();
    subtract_one_in_tile(x, 0, width, columns)
}

/// [`subtract_one_per_row`] for a tile as in [`select_in_tile`]. Columns of other tiles are
/// skipped.
///
/// # Errors
/// Those of both.
pub fn subtract_one_in_tile<E: Float>(
    tile: &mut ArrayRef2<E>,
    first_column: usize,
    width: usize,
    columns: &[u32],
) -> Result<()> {
    let range = ColumnRange::new(tile.dim(), first_column, width, columns)?;
    for cell in range.selected(columns)? {
        subtract_one(&mut tile[cell]);
    }
    Ok(())
}

pub(super) fn subtract_one<E: Float>(cell: &mut E) {
    *cell = E::from_wide(cell.to_wide().plus(E::Wide::from_f64(-1.0)));
}

pub(crate) fn check_indices(rows: usize, columns: &[u32]) -> Result<()> {
    require(columns.len() == rows, || {
        format!("expected a column index for each of {rows} rows, found {}", columns.len())
    })
}

/// The columns that a tile or a region holds, out of a matrix that is `width` wide.
#[derive(Clone, Copy)]
pub(super) struct ColumnRange {
    first: usize,
    /// It is cut short if need be, so that the index `MASKED` is never inside the range.
    len: usize,
    width: usize,
}

impl ColumnRange {
    pub fn new(
        (rows, len): (usize, usize),
        first: usize,
        width: usize,
        columns: &[u32],
    ) -> Result<ColumnRange> {
        check_indices(rows, columns)?;
        require(first.checked_add(len).is_some_and(|end| end <= width), || {
            format!(
                "expected columns within the width of {width}, found {len} of them from column {first} on"
            )
        })?;
        Ok(ColumnRange { first, len: len.min((MASKED as usize).saturating_sub(first)), width })
    }

    /// The offset of `column` from the start of the range, if it is inside.
    #[inline(always)]
    fn offset(&self, column: u32) -> Option<usize> {
        let offset = (column as usize).wrapping_sub(self.first);
        (offset < self.len).then_some(offset)
    }

    fn is_past_width(&self, column: u32) -> bool {
        column != MASKED && column as usize >= self.width
    }

    /// Selects one value for each row. `cell(row, offset)` reads a cell, by its offset in the
    /// range.
    pub fn select<E: Float>(
        &self,
        columns: &[u32],
        cell: impl Fn(usize, usize) -> E + Copy + Sync,
    ) -> Array1<E> {
        let mut selected = vec![E::zeroed(); columns.len()];
        let batches =
            selected.chunks_mut(BATCH).zip(columns.chunks(BATCH)).zip((0..).step_by(BATCH));
        parallel::for_each(columns.len() * CACHE_LINE, batches, |((selected, columns), top)| {
            // Local copies stay in registers. That shortens the loop, so that the CPU can
            // wait for more cache misses at once.
            let (range, cell) = (*self, cell);
            for ((out, &column), row) in selected.iter_mut().zip(columns).zip(top..) {
                if let Some(offset) = range.offset(column) {
                    *out = cell(row, offset);
                } else if range.is_past_width(column) {
                    *out = E::from_wide(E::Wide::from_f64(f64::NAN));
                }
            }
        });
        selected.into()
    }

    /// The row and the offset of each selected cell inside the range. It fails if any index is past
    /// the width.
    pub fn selected(self, columns: &[u32]) -> Result<impl Iterator<Item = (usize, usize)>> {
        if let Some(row) = columns.iter().position(|&column| self.is_past_width(column)) {
            let expected = format!("a column below {} or MASKED in row {row}", self.width);
            return Err(Error::invalid(format!("expected {expected}, found {}", columns[row])));
        }
        Ok(columns.iter().enumerate().filter_map(move |(row, &at)| Some((row, self.offset(at)?))))
    }
}
