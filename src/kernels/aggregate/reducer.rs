//! The contract between one aggregate and the loops that run it.

use super::cell::{Cell, Plain};
use super::kinds::Kind;
use crate::error::Result;

/// The most cells that are stepped into one accumulator.
pub(super) const RUN: usize = 1 << 15;

/// An aggregate, at two levels. Within a run of cells it keeps a pair of scalars, which the loops
/// hold in two arrays so that each fills vector registers. Between runs it keeps a `State`.
pub trait Reducer<E: Cell>: Send + Sync + 'static {
    const KIND: Kind;
    /// Whether the result names a place, so that cells must come in logical order.
    const LOCATES: bool = false;
    type A: Copy;
    type B: Copy;
    type State: Plain;
    type Out;

    /// `origin` is the run's first cell, which is then stepped like the others.
    fn start(origin: E::Key) -> (Self::A, Self::B);
    fn step(pair: (Self::A, Self::B), x: E::Key, origin: E::Key, index: u32) -> (Self::A, Self::B);
    /// Joins pairs that took different cells of one run.
    fn join(a: (Self::A, Self::B), b: (Self::A, Self::B)) -> (Self::A, Self::B);
    fn state(pair: (Self::A, Self::B), origin: E::Key, count: u64) -> Self::State;
    /// Each state comes with its number of cells.
    fn merge(a: (Self::State, u64), b: (Self::State, u64)) -> Self::State;
    fn finish(state: Self::State, count: u64) -> Result<Self::Out>;
    fn of_no_cells() -> Option<Self::Out>;

    /// Renumbers the place that a state names.
    fn relocate(state: Self::State, _: impl FnOnce(u64) -> u64) -> Self::State {
        state
    }

    /// For every aggregate, many zeros act as one does.
    fn of_zeros(count: u64) -> Self::State {
        let zero = E::default().key();
        Self::state(Self::step(Self::start(zero), zero, zero, 0), zero, count)
    }

    /// Merges `b`, whose cells come after those of `a`.
    fn append(a: (Self::State, u64), b: (Self::State, u64)) -> (Self::State, u64) {
        let moved = Self::relocate(b.0, |place| place.saturating_add(a.1));
        (Self::merge(a, (moved, b.1)), a.1.saturating_add(b.1))
    }
}
