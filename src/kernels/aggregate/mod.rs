//! Sums, extremes and moments of all cells of an array, or along one of its axes.
//!
//! A [`reducer`] says what one aggregate does with a cell. The [`loops`] run any reducer in vector
//! code, and [`dense`] and [`sparse`] cut an array into the runs that the loops take.

mod cell;
mod dense;
mod extremes;
mod loops;
mod partial;
mod reducer;
mod sparse;
mod totals;
mod variance;

use std::fmt::Debug;

use ndarray::{Array, ArrayRef, Axis, Dimension, RemoveAxis};
use serde::{Deserialize, Serialize};

use self::cell::Cell;
pub use self::partial::Partial;
use self::reducer::Kernel;
pub use self::sparse::Csr;
use crate::error::{Error, Result};

/// A way to reduce cells of type `E`, which is any [`Number`](crate::Number) or `bool`. This trait
/// is sealed.
///
/// | Aggregate | Output | Of no cells |
/// |---|---|---|
/// | [`Sum`], [`SumSquares`] | `f64` for floats, `u64` for `u64` and `usize`, otherwise `i64` | 0 |
/// | [`Product`] | the same | 1 |
/// | [`Mean`], [`Variance`] | `f64` | NaN |
/// | [`Min`], [`Max`] | `E` | NaN for floats, otherwise an error |
/// | [`ArgMin`], [`ArgMax`] | `usize` | an error |
/// | [`CountNonZero`] | `usize` | 0 |
pub trait Aggregate<E>:
    Kernel<E, Finished = <Self as Aggregate<E>>::Output> + Copy + Debug + Default
{
    /// The result for one run of cells.
    type Output: Copy + Debug + PartialEq + Send + Sync + 'static;
}

macro_rules! aggregates {
    ($($(#[$doc:meta])* $name:ident => $output:ty;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name;

            impl<E: Cell> Aggregate<E> for $name {
                type Output = $output;
            }
        )*

        /// An aggregate, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Kind { $($name),* }
    };
}

aggregates! {
    /// The sum. Floats are summed in `f64`, with compensation for `f64` input. Integers are summed
    /// exactly, and `bool` counts the trues.
    Sum => E::Total;
    /// The sum of the squares, with the precision of [`Sum`].
    SumSquares => E::Total;
    /// The product: exact for integers, and in `f64` for floats, where only the result can
    /// overflow.
    Product => E::Total;
    /// The [`Sum`] over the number of cells. It never overflows for integers.
    Mean => f64;
    /// The sample variance, which divides by n − 1. It stays accurate when the mean is large.
    Variance => f64;
    /// The smallest cell, or NaN if any is NaN.
    Min => E;
    /// The largest cell, or NaN if any is NaN.
    Max => E;
    /// The place of the first NaN, or else of the first smallest cell, from 0 in logical order.
    ArgMin => usize;
    /// The place of the first NaN, or else of the first largest cell, from 0 in logical order.
    ArgMax => usize;
    /// The number of cells that are not zero. NaN counts.
    CountNonZero => usize;
}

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

pub(crate) fn check_axis(axis: Axis, shape: &[usize]) -> Result<()> {
    if axis.index() < shape.len() {
        return Ok(());
    }
    let (axis, axes) = (axis.index(), shape.len());
    Err(Error::invalid(format!(
        "there is no axis {axis}; the shape {shape:?} has {axes}, counted from 0"
    )))
}
