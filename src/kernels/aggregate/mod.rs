//! Sums, extremes and moments of all cells of an array, or along one of its axes.
//!
//! A [`reducer`] says what one aggregate does with a cell. The [`loops`] run any reducer in vector
//! code, and [`dense`] and [`sparse`] cut an array into the runs that the loops take.

mod cell;
mod csr;
mod dense;
mod extremes;
mod functions;
mod kinds;
mod loops;
mod partial;
mod reducer;
mod sparse;
mod totals;
mod traits;
mod variance;

pub use csr::Csr;
pub use functions::{aggregate, aggregate_axis};
#[cfg(feature = "mpi")]
pub(crate) use kinds::Kind;
pub use kinds::{ArgMax, ArgMin, CountNonZero, Max, Mean, Min, Product, Sum, SumSquares, Variance};
pub use partial::Partial;
pub use traits::Aggregate;
