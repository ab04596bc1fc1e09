//! The contract between one aggregate and the loops that run it.

use std::fmt::Debug;

use super::cell::{Cell, StateValue};
use super::kinds::Kind;
use crate::error::Result;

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
