//! The aggregates that add or multiply: sums, the mean and the variance, the product and the count
//! of non-zeros.

use serde::{Deserialize, Serialize};

use super::cell::{Addend, Cell, Widest};
use super::reducer::{CountNonZero, Kind, Mean, Product, Reducer, Sum, SumSquares, Variance};
use crate::error::{Error, ErrorKind, Result};

/// Adds `x` to a pair of a sum and its rounding error so far.
#[inline(always)]
fn accumulate<T: Addend>((sum, error): (T, T), x: T, compensates: bool) -> (T, T) {
    let new = sum.sum(x);
    (new, if compensates { error.sum(sum.rounding_error(x, new)) } else { error })
}

#[inline(always)]
fn join_sums<T: Addend>(a: (T, T), b: (T, T), compensates: bool) -> (T, T) {
    accumulate((a.0, a.1.sum(b.1)), b.0, compensates)
}

fn to_output<E: Cell>(kind: Kind, widest: E::Widest) -> Result<E::Total> {
    widest.try_into().map_err(|_| {
        let output = std::any::type_name::<E::Total>();
        let why = format!("the {kind:?} of these {} cells does not fit {output}", E::NAME);
        Error::new(ErrorKind::Overflow, why)
    })
}

/// Implements the aggregates that add up a `$term` for each cell. Within a segment the sum has the
/// type `$sum_type`. `$finish` makes the result from the total and the count.
macro_rules! sums {
    ($($name:ident: $sum_type:ty, |$x:ident| $term:expr,
       $out:ty, |$total:ident, $count:pat_param| $finish:expr;)*) => {$(
        impl<E: Cell> Reducer<E> for $name {
            const KIND: Kind = Kind::$name;
            type A = $sum_type;
            type B = $sum_type;
            type State = (E::Widest, E::Widest);
            type Finished = $out;

            #[inline(always)]
            fn step(pair: ($sum_type, $sum_type), $x: E::Key, _: E::Key, _: u32) -> ($sum_type, $sum_type) {
                accumulate(pair, $term, E::COMPENSATES)
            }
            #[inline(always)]
            fn join(a: ($sum_type, $sum_type), b: ($sum_type, $sum_type)) -> ($sum_type, $sum_type) {
                join_sums(a, b, E::COMPENSATES)
            }
            fn state((sum, error): ($sum_type, $sum_type), _: E::Key, _: u64) -> Self::State {
                (sum.into(), error.into())
            }
            fn merge(a: (Self::State, u64), b: (Self::State, u64)) -> Self::State {
                join_sums(a.0, b.0, E::COMPENSATES)
            }
            fn finish((sum, error): Self::State, $count: u64) -> Result<$out> {
                let $total = sum.corrected(error);
                $finish
            }
        }
    )*};
}

sums! {
    Sum: E::SegmentSum, |x| E::to_segment_sum(x), E::Total, |total, _| to_output::<E>(Kind::Sum, total);
    SumSquares: E::Widest, |x| E::to_widest(x).product(E::to_widest(x)),
        E::Total, |total, _| to_output::<E>(Kind::SumSquares, total);
    Mean: E::SegmentSum, |x| E::to_segment_sum(x), f64, |total, count| Ok(mean(total, count));
}

/// The mean of no cells is spelt out, since the sign of 0/0 depends on the CPU.
fn mean<T: Widest>(total: T, count: u64) -> f64 {
    if count == 0 { f64::NAN } else { total.minus_as_f64(T::default()) / count as f64 }
}

/// Multiplies two numbers that are each a factor and a power of two.
#[inline(always)]
fn multiply<T: Widest>(a: (T, i64), b: (T, i64)) -> (T, i64) {
    let (factor, power) = a.0.product(b.0).split();
    (factor, a.1.wrapping_add(b.1).wrapping_add(power))
}

impl<E: Cell> Reducer<E> for Product {
    const KIND: Kind = Kind::Product;
    type A = E::Widest;
    type B = i64;
    type State = (E::Widest, i64);
    type Finished = E::Total;

    #[inline(always)]
    fn start(_: E::Key) -> Self::State {
        (E::Widest::ONE, 0)
    }
    #[inline(always)]
    fn step(pair: Self::State, x: E::Key, _: E::Key, _: u32) -> Self::State {
        multiply(pair, E::to_widest(x).split())
    }
    #[inline(always)]
    fn join(a: Self::State, b: Self::State) -> Self::State {
        multiply(a, b)
    }
    fn state(pair: Self::State, _: E::Key, _: u64) -> Self::State {
        pair
    }
    fn merge(a: (Self::State, u64), b: (Self::State, u64)) -> Self::State {
        multiply(a.0, b.0)
    }
    fn finish((factor, power): Self::State, _: u64) -> Result<E::Total> {
        to_output::<E>(Kind::Product, factor.scaled(power))
    }
}

impl<E: Cell> Reducer<E> for CountNonZero {
    const KIND: Kind = Kind::CountNonZero;
    type A = u32;
    type B = ();
    type State = usize;
    type Finished = usize;

    #[inline(always)]
    fn step(pair: (u32, ()), x: E::Key, _: E::Key, _: u32) -> (u32, ()) {
        (pair.0 + u32::from(x != E::default().key()), ())
    }
    #[inline(always)]
    fn join(a: (u32, ()), b: (u32, ())) -> (u32, ()) {
        (a.0 + b.0, ())
    }
    fn state(pair: (u32, ()), _: E::Key, _: u64) -> usize {
        pair.0 as usize
    }
    fn merge(a: (usize, u64), b: (usize, u64)) -> usize {
        a.0.saturating_add(b.0)
    }
    fn finish(count: usize, _: u64) -> Result<usize> {
        Ok(count)
    }
}

/// The variance comes from each cell's distance to the first cell. Those distances are small even
/// when the mean is large, so no precision is lost to cancellation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moments<T> {
    /// The first cell.
    origin: T,
    /// The mean minus the origin.
    offset: f64,
    /// The sum of squared deviations from the mean.
    squares: f64,
}

impl<E: Cell> Reducer<E> for Variance {
    const KIND: Kind = Kind::Variance;
    type A = f64;
    type B = f64;
    type State = Moments<E::Widest>;
    type Finished = f64;

    #[inline(always)]
    fn step((sum, squares): (f64, f64), x: E::Key, origin: E::Key, _: u32) -> (f64, f64) {
        let deviation = E::to_widest(x).minus_as_f64(E::to_widest(origin));
        (sum + deviation, squares + deviation * deviation)
    }

    #[inline(always)]
    fn join(a: (f64, f64), b: (f64, f64)) -> (f64, f64) {
        (a.0 + b.0, a.1 + b.1)
    }

    fn state((sum, squares): (f64, f64), origin: E::Key, count: u64) -> Self::State {
        let offset = sum / count as f64;
        // Finite cells whose squares overflow have an infinite variance, not an undefined one.
        let overflowed = squares.is_infinite() && sum.is_finite();
        let squares = if overflowed { squares } else { squares - sum * offset };
        Moments { origin: E::to_widest(origin), offset, squares }
    }

    /// The pairwise update of Chan, Golub and LeVeque.
    fn merge((a, a_count): (Self::State, u64), (b, b_count): (Self::State, u64)) -> Self::State {
        let gap = b.origin.minus_as_f64(a.origin) + (b.offset - a.offset);
        let weight = b_count as f64 / (a_count as f64 + b_count as f64);
        Moments {
            origin: a.origin,
            offset: a.offset + gap * weight,
            squares: a.squares + b.squares + gap * gap * (a_count as f64 * weight),
        }
    }

    fn finish(moments: Self::State, count: u64) -> Result<f64> {
        Ok(moments.squares / (count - 1) as f64)
    }

    fn of_no_cells() -> Option<f64> {
        Some(f64::NAN)
    }
}
