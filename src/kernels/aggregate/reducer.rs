//! The aggregates, with a type for each, and the contract between one of them and the loops that run it.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

use super::cell::{Cell, StateValue};
use crate::error::Result;

macro_rules! aggregates {
    ($($(#[$doc:meta])* $name:ident;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name;
        )*

        /// An aggregate, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Kind { $($name),* }
    };
}

aggregates! {
    /// The sum. Floats are summed in `f64`, with compensation for `f64` input. Integers are summed
    /// exactly, and `bool` counts the trues.
    Sum;
    /// The sum of the squares, with the precision of [`Sum`].
    SumSquares;
    /// The product: exact for integers, and in `f64` for floats, where only the result can
    /// overflow.
    Product;
    /// The [`Sum`] over the number of cells. It never overflows for integers.
    Mean;
    /// The sample variance, which divides by n − 1. It stays accurate when the mean is large.
    Variance;
    /// The smallest cell, or NaN if any is NaN.
    Min;
    /// The largest cell, or NaN if any is NaN.
    Max;
    /// The position of the first NaN, or else of the first smallest cell, from 0 in logical order.
    ArgMin;
    /// The position of the first NaN, or else of the first largest cell, from 0 in logical order.
    ArgMax;
    /// The number of cells that are not zero. NaN counts.
    CountNonZero;
}

/// The most cells in a segment. With so few, an integer `Cell::SegmentSum` cannot overflow.
pub(super) const MAX_SEGMENT: usize = 1 << 15;

/// The arithmetic of one aggregate, at two levels.
///
/// Within a segment it works on accumulators, each a pair of scalars `(A, B)`, such as a sum and
/// its rounding error. The loops keep the `A`s in one array and the `B`s in another, so that both
/// fit vector registers. A finished segment becomes a `State`, and states are merged.
pub trait Reducer<E: Cell>: Copy + Debug + Default + Send + Sync + 'static {
    const KIND: Kind;
    /// Whether the result is a position, so that cells must be visited in logical order.
    const IS_POSITION: bool = false;
    type A: Copy + Default;
    type B: Copy + Default;
    type State: StateValue;
    type Finished: StateValue;

    /// A new accumulator. `origin` is the segment's first cell, which `step` is given later too.
    #[inline(always)]
    fn start(_origin: E::Key) -> (Self::A, Self::B) {
        Default::default()
    }
    /// Takes in the cell `x`, which is at `index` in its segment.
    fn step(pair: (Self::A, Self::B), x: E::Key, origin: E::Key, index: u32) -> (Self::A, Self::B);
    /// Joins two accumulators that took different cells of one segment.
    fn join(a: (Self::A, Self::B), b: (Self::A, Self::B)) -> (Self::A, Self::B);
    /// The state of a segment of `count` cells, from the accumulator that has taken them all.
    fn state(pair: (Self::A, Self::B), origin: E::Key, count: u64) -> Self::State;
    /// Merges two states, each given with its number of cells. Their positions must count from the
    /// same start.
    fn merge(a: (Self::State, u64), b: (Self::State, u64)) -> Self::State;
    fn finish(state: Self::State, count: u64) -> Result<Self::Finished>;
    /// The result for empty input, or `None` if that is an error.
    fn of_no_cells() -> Option<Self::Finished> {
        let zero = E::default().key();
        Self::finish(Self::state(Self::start(zero), zero, 0), 0).ok()
    }

    /// Applies a function to the position in a state, if the state holds one.
    fn map_position(state: Self::State, _: impl FnOnce(u64) -> u64) -> Self::State {
        state
    }

    /// The state of `count` zeros. One step is enough, since further zeros change no accumulator.
    fn of_zeros(count: u64) -> Self::State {
        let zero = E::default().key();
        Self::state(Self::step(Self::start(zero), zero, zero, 0), zero, count)
    }

    /// Merges `b`, whose cells come after those of `a` and whose positions count from its own
    /// start. Returns the state and its number of cells.
    fn append(a: (Self::State, u64), b: (Self::State, u64)) -> (Self::State, u64) {
        let moved = Self::map_position(b.0, |position| position.saturating_add(a.1));
        (Self::merge(a, (moved, b.1)), a.1.saturating_add(b.1))
    }
}
