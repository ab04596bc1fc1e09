//! Applying a vector to every row or column of a matrix, without repeating the vector in memory.

mod blocked;

pub use blocked::{Block, BlockedMatrix, Replicate};
use ndarray::{ArrayRef1, ArrayRef2, ArrayViewMut2, Axis, aview1};

use crate::error::{Result, require};
use crate::kernels::checks::check_axis;
use crate::kernels::parallel::{self, PIECE};
use crate::kernels::vector::{combine_long, combine_rows, vectorized};
use crate::number::{Arithmetic, Number};

/// Adds `vector` to every row of `x` (`Axis(0)`) or to every column (`Axis(1)`). Integers wrap.
///
/// # Errors
/// `InvalidInput` for another axis, or a vector that is not as long as those rows or columns.
pub fn add_replicated<E: Number>(
    x: &mut ArrayRef2<E>,
    vector: &ArrayRef1<E>,
    along: Axis,
) -> Result<()> {
    check_replicated(x.dim(), vector.len(), along)?;
    apply(x.view_mut(), vector, along, |x, v| E::from_wide(x.to_wide().plus(v.to_wide())));
    Ok(())
}

pub(crate) fn check_replicated(shape: (usize, usize), len: usize, along: Axis) -> Result<()> {
    let shape = [shape.0, shape.1];
    check_axis(along, &shape)?;
    let (lane, expected) = if along == Axis(0) { ("row", shape[1]) } else { ("column", shape[0]) };
    require(len == expected, || {
        format!(
            "expected a vector of {expected} for every {lane} of the shape {shape:?}, found one of {len}"
        )
    })
}

/// Sets each cell to `rule(cell, v)`, where `v` is the element of `vector` for the cell's column
/// (`Axis(0)`) or for its row (`Axis(1)`).
fn apply<E: Number>(
    mut x: ArrayViewMut2<'_, E>,
    vector: &ArrayRef1<E>,
    mut along: Axis,
    rule: impl Fn(E, E) -> E + Sync,
) {
    if x.is_empty() {
        return;
    }
    // Transpose if need be, so that the inner loop goes over cells that are close in memory.
    if x.ncols() == 1 || (x.nrows() > 1 && x.strides()[0].abs() < x.strides()[1].abs()) {
        x.swap_axes(0, 1);
        along = Axis(1 - along.index());
    }
    let vector = vector.as_standard_layout();
    let vector = vector.as_slice().expect("it is in standard layout");
    let bytes = x.len() * size_of::<E>();
    let band = (PIECE / x.ncols()).max(1);
    let bands = x.axis_chunks_iter_mut(Axis(0), band).zip((0..).step_by(band));
    parallel::for_each(bytes, bands, |(mut rows, top)| {
        if let (Some(cells), Axis(0)) = (rows.as_slice_mut(), along) {
            return combine_rows(cells, vector, &rule);
        }
        for (mut row, index) in rows.outer_iter_mut().zip(top..) {
            match (row.as_slice_mut(), along) {
                (Some(cells), Axis(0)) => combine_long(cells, vector, &rule),
                (Some(cells), _) => {
                    let element = vector[index];
                    vectorized(
                        #[inline(always)]
                        || {
                            for cell in cells {
                                *cell = rule(*cell, element);
                            }
                        },
                    );
                }
                (None, Axis(0)) => row.zip_mut_with(&aview1(vector), |x, &v| *x = rule(*x, v)),
                (None, _) => row.map_inplace(|cell| *cell = rule(*cell, vector[index])),
            }
        }
    });
}
