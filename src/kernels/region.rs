//! Selection in the tiled layout that a blocked matrix product leaves behind.

use ndarray::Array1;

use super::checks::require;
use super::select::{ColumnRange, subtract_one};
use crate::error::Result;
use crate::number::Float;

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

/// [`select_in_tile`](super::select_in_tile) for `data` that is laid out as `region`.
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

/// [`subtract_one_in_tile`](super::subtract_one_in_tile) for `data` that is laid out as `region`.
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
