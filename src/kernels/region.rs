//! Selection in the tiled layout that a blocked matrix product leaves behind.

use ndarray::Array1;

use super::select::{Span, subtract_one};
use crate::error::{Error, Result};
use crate::number::Float;

/// The layout of a run of column groups, each stored row-major, one after the other.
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
    /// Where each group starts, from the region's first column, and where the last one ends.
    bounds: Vec<usize>,
}

impl Region {
    /// `height` rows of the columns from `first_column` on, in groups of these widths.
    pub fn new(height: usize, first_column: usize, group_widths: &[usize]) -> Region {
        let mut bounds = vec![0usize];
        group_widths
            .iter()
            .for_each(|&width| bounds.push(bounds[bounds.len() - 1].saturating_add(width)));
        Region { height, first_column, bounds }
    }

    fn span(&self, cells: usize, width: usize, columns: &[u32]) -> Result<Span> {
        let (height, own) = (self.height, self.bounds[self.bounds.len() - 1]);
        if height.checked_mul(own) != Some(cells) {
            let message = format!(
                "expected {height} rows of {own} cells for the region, found {cells} cells"
            );
            return Err(Error::invalid(message));
        }
        Span::new((height, own), self.first_column, width, columns)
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
    let span = region.span(data.len(), width, columns)?;
    Ok(span.select(columns, |row, column| data[region.position(row, column)]))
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
    let span = region.span(data.len(), width, columns)?;
    span.for_each_selected(columns, |row, column| {
        subtract_one(&mut data[region.position(row, column)])
    })
}
