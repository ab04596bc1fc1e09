//! The public [`Aggregate`] trait, and the hidden one that joins each aggregate to the loops.

use std::fmt::Debug;

use ndarray::{ArrayViewD, Axis};

use super::cell::{Cell, StateValue};
use super::reducer::*;
use super::{Csr, dense, sparse};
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
    Runner<E, Finished = <Self as Aggregate<E>>::Output> + Copy + Debug + Default
{
    /// The result for all cells, or for one lane along an axis.
    type Output: Copy + Debug + PartialEq + Send + Sync + 'static;
}

impl<E: Cell, R: Reducer<E>> Aggregate<E> for R {
    type Output = R::Finished;
}

/// A [`Reducer`] together with the loops that run it. Unlike `Reducer`, it does not need
/// `E: Cell`, so the public functions can do without a bound that users could not name.
///
/// The arrays given to it must not be empty.
pub trait Runner<E>: Send + Sync + 'static {
    const KIND: Kind;
    const CELL: &'static str;
    type State: StateValue;
    type Finished;

    fn of_all(x: ArrayViewD<'_, E>) -> Self::State;
    /// The state of each lane along `axis`, in logical order.
    fn of_lanes(x: ArrayViewD<'_, E>, axis: Axis) -> Result<Vec<Self::State>>;
    /// The state of each lane along `axis`, or with `None` one state for all cells.
    fn of_sparse(x: &Csr<'_, E>, axis: Option<Axis>) -> Result<Vec<Self::State>>;
    fn appended(a: (Self::State, u64), b: (Self::State, u64)) -> Self::State;
    /// The result for `count` cells. `state` is `None` if there are none.
    fn finished(state: Option<Self::State>, count: u64) -> Result<Self::Finished>;
}

impl<E: Cell, R: Reducer<E>> Runner<E> for R {
    const KIND: Kind = <R as Reducer<E>>::KIND;
    const CELL: &'static str = E::NAME;
    type State = R::State;
    type Finished = R::Finished;

    fn of_all(x: ArrayViewD<'_, E>) -> R::State {
        dense::all::<E, R>(x)
    }

    fn of_lanes(x: ArrayViewD<'_, E>, axis: Axis) -> Result<Vec<R::State>> {
        dense::lanes::<E, R>(x, axis)
    }

    fn of_sparse(x: &Csr<'_, E>, axis: Option<Axis>) -> Result<Vec<R::State>> {
        sparse::reduce::<E, R>(*x, axis)
    }

    fn appended(a: (R::State, u64), b: (R::State, u64)) -> R::State {
        R::append(a, b).0
    }

    fn finished(state: Option<R::State>, count: u64) -> Result<R::Finished> {
        if let Some(state) = state {
            return R::finish(state, count);
        }
        R::of_no_cells().ok_or_else(|| {
            let what = format!("{:?} of {}", <R as Reducer<E>>::KIND, E::NAME);
            Error::invalid(format!("{what} needs at least one cell, and there are none"))
        })
    }
}
