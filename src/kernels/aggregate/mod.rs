//! Sums, extremes and moments of all cells of an array, or along one of its axes.
//!
//! A [`reducer`] says what one aggregate does with a cell. The [`loops`] run any reducer in vector
//! code, and [`dense`] and [`sparse`] cut an array into the segments that the loops take.
//!
//! - A *segment* is a bounded number of consecutive cells, which one loop reduces to a *state*.
//! - A *lane* is, as in ndarray, the cells along one axis that give one element of the result.
//! - A *position* is the index of a cell in logical order, within its lane or the whole array.

mod cell;
mod dense;
mod extremes;
mod loops;
mod partial;
mod reducer;
mod sparse;
mod totals;
mod traits;

pub use partial::{Partial, aggregate, aggregate_axis};
#[cfg(feature = "mpi")]
pub(crate) use reducer::Kind;
pub use reducer::{
    ArgMax, ArgMin, CountNonZero, Max, Mean, Min, Product, Sum, SumSquares, Variance,
};
pub use sparse::Csr;
pub use traits::Aggregate;
