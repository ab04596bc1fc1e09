//! Aggregation, row selection and replication, as pure functions of ndarray views of any layout.
//!
//! Tables run these in their shards, so that only the answer travels. They use the widest vector
//! instructions that the CPU has, and a thread pool for large inputs; their results depend on
//! neither. Called on a thread of a rayon pool, they use that pool.
//!
//! ```
//! use trainyard::kernels::{ArgMax, Sum, aggregate, aggregate_axis, select_per_row};
//! use trainyard::ndarray::{Axis, array};
//!
//! let scores = array![[0.25f32, 0.75], [0.5, 0.125]];
//! assert_eq!(aggregate(&scores, Sum)?, 1.625);
//! assert_eq!(aggregate_axis(&scores, Axis(1), ArgMax)?, array![1, 0]);
//! assert_eq!(select_per_row(&scores, &[0, 1])?, array![0.25, 0.125]);
//! # trainyard::Result::<()>::Ok(())
//! ```
//!
//! - [`aggregate`] and [`aggregate_axis`] take any [`Aggregate`]. [`Csr`] is their sparse input,
//!   and [`Partial`] a result that can be merged with others.
//! - [`select_per_row`] takes one scalar from each row, and [`subtract_one_per_row`] is its
//!   companion in the backward pass. Both have forms for a column tile and for a [`Region`].
//! - [`add_replicated`] adds a vector to every row or column. [`Replicate`] does the like for a
//!   [`BlockedMatrix`].

mod aggregate;
mod checks;
pub(crate) mod fold;
pub(crate) mod memory;
pub(crate) mod parallel;
mod replicate;
mod select;
pub(crate) mod update;
pub(crate) mod vector;

#[cfg(feature = "mpi")]
pub(crate) use aggregate::Kind;
pub use aggregate::{
    Aggregate, ArgMax, ArgMin, CountNonZero, Csr, Max, Mean, Min, Partial, Product, Sum,
    SumSquares, Variance, aggregate, aggregate_axis,
};
pub(crate) use checks::check_axis;
pub(crate) use replicate::check_replicated;
pub use replicate::{Block, BlockedMatrix, Replicate, add_replicated};
pub(crate) use select::check_indices;
pub use select::{
    MASKED, Region, select_in_region, select_in_tile, select_per_row, subtract_one_in_region,
    subtract_one_in_tile, subtract_one_per_row,
};

pub use crate::number::Float;

#[cfg(test)]
mod same_bits;
