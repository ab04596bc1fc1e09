//! The variance, from each cell's distance to the first cell. Those distances are small even when
//! the mean is large, so no precision is lost to cancellation.

use serde::{Deserialize, Serialize};

use super::cell::{Cell, Widest};
use super::kinds::{Kind, Variance};
use super::reducer::Reducer;
use crate::error::Result;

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
