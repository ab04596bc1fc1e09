//! Aggregates in one step, of dense and of sparse input: each makes a [`Partial`] and finishes it.

use ndarray::{Array, Array1, ArrayRef, Axis, Dimension, RemoveAxis};

use super::csr::Csr;
use super::partial::Partial;
use super::traits::Aggregate;
use crate::error::Result;

/// Aggregates all cells of `x`.
///
/// # Errors
/// `Overflow` if an integer total does not fit the output. `InvalidInput` if there are no cells and
/// the [`Aggregate`] has no result for that.
pub fn aggregate<E, D: Dimension, A: Aggregate<E>>(
    x: &ArrayRef<E, D>,
    how: A,
) -> Result<A::Output> {
    Partial::of(x, how).finish()
}

/// Aggregates along `axis`, which is removed: `Axis(0)` of a matrix gives a result for each column.
///
/// # Errors
/// As for [`aggregate`], and `InvalidInput` if `x` has no such axis. `Limit` if the result cannot
/// be allocated.
pub fn aggregate_axis<E, D: RemoveAxis, A: Aggregate<E>>(
    x: &ArrayRef<E, D>,
    axis: Axis,
    how: A,
) -> Result<Array<A::Output, D::Smaller>> {
    Partial::along(x, axis, how)?.finish_array()
}

impl<E> Csr<'_, E> {
    /// As [`aggregate`] of the dense matrix.
    ///
    /// # Errors
    /// Those of the dense function.
    pub fn aggregate<A: Aggregate<E>>(&self, how: A) -> Result<A::Output> {
        Partial::of_sparse(self, how)?.finish()
    }

    /// As [`aggregate_axis`] of the dense matrix.
    ///
    /// # Errors
    /// Those of the dense function.
    pub fn aggregate_axis<A: Aggregate<E>>(&self, axis: Axis, how: A) -> Result<Array1<A::Output>> {
        Partial::along_sparse(self, axis, how)?.finish_array()
    }
}
