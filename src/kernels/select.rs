//! One scalar from each row of a matrix, of a tile of its columns or of a region of such tiles, and
//! the backward pass of that.

use ndarray::{Array1, ArrayRef2};

use super::parallel;
use crate::error::{Error, Result, require};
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

/// The layout of neighbouring column groups, each stored row-major, one after the other.
///
/// ```
/// use trainyard::kernels::{Region, select_in_region};
/// use trainyard::ndarray::array;
///
/// // 1 2 | 3
/// // 4 5 | 6
/// let data = [1.0f32, 2.0, 4.0, 5.0, 3.0, 6.0];
/// let region = Region::new(2, 0, &[2, 1]);
/// assert_eq!(select_in_region(&data, &region, 3, &[2, 0])?, array![3.0, 4.0]);
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    height: usize,
    first_column: usize,
    /// The offset of each group from the region's first column, followed by the region's width.
    bounds: Vec<usize>,
}

impl Region {
    /// `height` rows of the columns from `first_column` on, in groups of these widths.
    pub fn new(height: usize, first_column: usize, group_widths: &[usize]) -> Region {
        let mut bounds = vec![0usize];
        for &width in group_widths {
            bounds.push(bounds[bounds.len() - 1].saturating_add(width));
        }
        Region { height, first_column, bounds }
    }

    fn column_range(&self, cells: usize, width: usize, columns: &[u32]) -> Result<ColumnRange> {
        let shape @ (rows, len) = (self.height, self.bounds[self.bounds.len() - 1]);
        require(rows.checked_mul(len) == Some(cells), || {
            format!("expected {rows} rows of {len} cells for the region, found {cells} cells")
        })?;
        ColumnRange::new(shape, self.first_column, width, columns)
    }

    fn position(&self, row: usize, column: usize) -> usize {
        let group = self.bounds.partition_point(|&start| start <= column) - 1;
        let (start, end) = (self.bounds[group], self.bounds[group + 1]);
        start * self.height + row * (end - start) + (column - start)
    }
}

/// [`select_in_tile`] for `data` that is laid out as `region`.
///
/// # Errors
/// The same, and `InvalidInput` if the region has another number of cells than `data`.
pub fn select_in_region<E: Float>(
    data: &[E],
    region: &Region,
    width: usize,
    columns: &[u32],
) -> Result<Array1<E>> {
    let range = region.column_range(data.len(), width, columns)?;
    Ok(range.select(columns, |row, column| data[region.position(row, column)]))
}

/// [`subtract_one_in_tile`] for `data` that is laid out as `region`.
///
/// # Errors
/// The same, and `InvalidInput` if the region has another number of cells than `data`.
pub fn subtract_one_in_region<E: Float>(
    data: &mut [E],
    region: &Region,
    width: usize,
    columns: &[u32],
) -> Result<()> {
    let range = region.column_range(data.len(), width, columns)?;
    for (row, column) in range.selected(columns)? {
        subtract_one(&mut data[region.position(row, column)]);
    }
    Ok(())
}

fn subtract_one<E: Float>(cell: &mut E) {
    *cell = E::from_wide(cell.to_wide().plus(E::Wide::from_f64(-1.0)));
}

pub(crate) fn check_indices(rows: usize, columns: &[u32]) -> Result<()> {
    require(columns.len() == rows, || {
        format!("expected a column index for each of {rows} rows, found {}", columns.len())
    })
}

/// The columns that a tile or a region holds, out of a matrix that is `width` wide.
#[derive(Clone, Copy)]
struct ColumnRange {
    first: usize,
    /// It is cut short if need be, so that the index `MASKED` is never inside the range.
    len: usize,
    width: usize,
}

impl ColumnRange {
    fn new(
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
    fn select<E: Float>(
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
    fn selected(self, columns: &[u32]) -> Result<impl Iterator<Item = (usize, usize)>> {
        if let Some(row) = columns.iter().position(|&column| self.is_past_width(column)) {
            let expected = format!("a column below {} or MASKED in row {row}", self.width);
            return Err(Error::invalid(format!("expected {expected}, found {}", columns[row])));
        }
        Ok(columns.iter().enumerate().filter_map(move |(row, &at)| Some((row, self.offset(at)?))))
    }
}
