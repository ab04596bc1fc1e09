//! The smallest and the largest cell, and where they are.

use super::cell::Cell;
use super::reducer::{ArgMax, ArgMin, Kind, Max, Min, Reducer};
use crate::error::Result;
use crate::number::Arithmetic;

macro_rules! extremes {
    ($($name:ident: $pick:ident),*) => {$(
        impl<E: Cell> Reducer<E> for $name {
            const KIND: Kind = Kind::$name;
            type A = E::Key;
            type B = ();
            type State = E::Key;
            type Finished = E;

            #[inline(always)]
            fn start(origin: E::Key) -> (E::Key, ()) {
                (origin, ())
            }
            #[inline(always)]
            fn step(best: (E::Key, ()), x: E::Key, _: E::Key, _: u32) -> (E::Key, ()) {
                (best.0.$pick(x), ())
            }
            #[inline(always)]
            fn join(a: (E::Key, ()), b: (E::Key, ())) -> (E::Key, ()) {
                (a.0.$pick(b.0), ())
            }
            fn state(best: (E::Key, ()), _: E::Key, _: u64) -> E::Key {
                best.0
            }
            fn merge(a: (E::Key, u64), b: (E::Key, u64)) -> E::Key {
                a.0.$pick(b.0)
            }
            fn finish(best: E::Key, _: u64) -> Result<E> {
                Ok(E::from_key(best))
            }
            fn of_no_cells() -> Option<E> {
                E::NAN
            }
        }
    )*};
}
extremes!(Min: smaller, Max: larger);

/// Whether `x` replaces `best`. NaN beats every number, and nothing beats NaN.
#[inline(always)]
#[expect(clippy::eq_op, reason = "it is the test for NaN, of any type")]
fn beats<const MAX: bool, K: PartialOrd>(x: K, best: K) -> bool {
    let is_no_better = if MAX { x <= best } else { x >= best };
    !is_no_better & (best == best)
}

/// The better of two pairs of a value and its position. Of equal values, the earlier one wins.
#[inline(always)]
fn better<const MAX: bool, K: PartialOrd + Copy, I: Ord>(a: (K, I), b: (K, I)) -> (K, I) {
    let (first, second) = if a.1 <= b.1 { (a, b) } else { (b, a) };
    if beats::<MAX, K>(second.0, first.0) { second } else { first }
}

macro_rules! arg_extremes {
    ($($name:ident: $max:literal),*) => {$(
        impl<E: Cell> Reducer<E> for $name {
            const KIND: Kind = Kind::$name;
            const IS_POSITION: bool = true;
            type A = E::Key;
            type B = u32;
            type State = (E::Key, u64);
            type Finished = usize;

            #[inline(always)]
            fn start(origin: E::Key) -> (E::Key, u32) {
                (origin, 0)
            }
            #[inline(always)]
            fn step((best, at): (E::Key, u32), x: E::Key, _: E::Key, index: u32) -> (E::Key, u32) {
                let wins = beats::<$max, _>(x, best);
                (if wins { x } else { best }, if wins { index } else { at })
            }
            #[inline(always)]
            fn join(a: (E::Key, u32), b: (E::Key, u32)) -> (E::Key, u32) {
                better::<$max, _, _>(a, b)
            }
            fn state((best, at): (E::Key, u32), _: E::Key, _: u64) -> Self::State {
                (best, at.into())
            }
            fn merge(a: (Self::State, u64), b: (Self::State, u64)) -> Self::State {
                better::<$max, _, _>(a.0, b.0)
            }
            fn map_position((best, at): Self::State, position: impl FnOnce(u64) -> u64) -> Self::State {
                (best, position(at))
            }
            fn finish(best: Self::State, _: u64) -> Result<usize> {
                Ok(best.1 as usize)
            }
            fn of_no_cells() -> Option<usize> {
                None
            }
        }
    )*};
}
arg_extremes!(ArgMin: false, ArgMax: true);
