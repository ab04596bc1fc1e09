//! What aggregates need of each element type: an order, and wider types to add up in.

use std::fmt::Debug;

use half::{bf16, f16};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::kernels::vector::{F16Widener, combine_inline};
use crate::number::{Arithmetic, Element};

/// What a reducer may keep as its state: a small value that can be copied, sent and serialised.
pub trait StateValue:
    Copy + Debug + PartialEq + Send + Sync + Serialize + DeserializeOwned + 'static
{
}
impl<T: Copy + Debug + PartialEq + Send + Sync + Serialize + DeserializeOwned + 'static> StateValue
    for T
{
}

/// A number or a `bool`.
pub trait Cell: StateValue + Default {
    const NAME: &'static str;
    const NAN: Option<Self>;
    /// Whether sums keep track of their rounding error, and correct the result by it.
    const COMPENSATES: bool = false;
    /// The type in which cells are compared.
    type Key: Arithmetic + StateValue + Default;
    /// The narrowest type that holds the sum of one segment. Narrow types make faster vector code.
    type SegmentSum: Addend;
    /// The type in which segments are added up: `f64` for floats, and `i128` otherwise.
    type Widest: Widest + From<Self::SegmentSum>;
    /// The output of `Sum`.
    type Total: StateValue + TryFrom<Self::Widest>;

    fn key(self) -> Self::Key;
    fn from_key(key: Self::Key) -> Self;
    fn to_segment_sum(key: Self::Key) -> Self::SegmentSum;

    #[inline(always)]
    fn to_widest(key: Self::Key) -> Self::Widest {
        Self::to_segment_sum(key).into()
    }

    /// The key of each cell. `f16` overrides this, to use the CPU's conversion instruction.
    #[inline(always)]
    fn keys<const N: usize>(cells: &[Self; N], _: F16Widener) -> [Self::Key; N] {
        let mut keys = [Self::default().key(); N];
        combine_inline(&mut keys, cells, |_, cell| cell.key());
        keys
    }
}

/// A type in which sums are kept.
pub trait Addend: StateValue + Default {
    fn sum(self, other: Self) -> Self;

    /// The exact sum of `self` and `other`, minus the rounded `sum`. It is 0 for integers.
    #[inline(always)]
    fn rounding_error(self, _other: Self, _sum: Self) -> Self {
        Self::default()
    }
}

/// The widest type in which an aggregate computes: `f64` or `i128`.
pub trait Widest: Addend {
    const ONE: Self;
    fn product(self, other: Self) -> Self;
    /// `self - origin`, taken before any rounding to `f64`.
    fn minus_as_f64(self, origin: Self) -> f64;
    /// A sum plus the rounding error that it has gathered.
    fn corrected(self, _error: Self) -> Self {
        self
    }

    /// `(factor, power)` such that `self` is factor × 2^power. Products keep the two apart, so that
    /// a float overflows only if the final result does. An integer is not split.
    #[inline(always)]
    fn split(self) -> (Self, i64) {
        (self, 0)
    }

    /// `self` × 2^power, the inverse of `split`.
    fn scaled(self, _power: i64) -> Self {
        self
    }
}

impl Addend for f64 {
    #[inline(always)]
    fn sum(self, other: f64) -> f64 {
        self + other
    }

    /// Knuth's two-sum. It gives the same term as Neumaier's method, without a branch.
    #[inline(always)]
    fn rounding_error(self, other: f64, sum: f64) -> f64 {
        let taken = sum - self;
        (self - (sum - taken)) + (other - taken)
    }
}

impl Widest for f64 {
    const ONE: f64 = 1.0;

    #[inline(always)]
    fn product(self, other: f64) -> f64 {
        self * other
    }

    #[inline(always)]
    fn minus_as_f64(self, origin: f64) -> f64 {
        self - origin
    }

    /// Once a sum has been infinite its error is NaN, which must not replace the infinity.
    fn corrected(self, error: f64) -> f64 {
        if error.is_finite() { self + error } else { self }
    }

    #[inline(always)]
    fn split(self) -> (f64, i64) {
        const EXPONENT_BITS: u64 = 0x7ff << 52;
        let (normal, shift) = if self.abs() < f64::MIN_POSITIVE {
            (self * (1u128 << 64) as f64, 64)
        } else {
            (self, 0)
        };
        match normal.to_bits() & EXPONENT_BITS {
            0 | EXPONENT_BITS => (self, 0),
            exponent => (
                f64::from_bits(normal.to_bits() & !EXPONENT_BITS | 1f64.to_bits()),
                (exponent >> 52) as i64 - 1023 - shift,
            ),
        }
    }

    fn scaled(self, power: i64) -> f64 {
        libm::scalbn(self, power.clamp(-4096, 4096) as i32)
    }
}

macro_rules! integer_addends {
    ($($type:ty: $add:ident),*) => {$(
        impl Addend for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.$add(other)
            }
        }
    )*};
}
// A segment is too short to overflow the `i32` or `i64` that holds its sum. An `i128` saturates,
// and then fits no output type, so its overflow is reported.
integer_addends!(i32: wrapping_add, i64: wrapping_add, i128: saturating_add);

impl Widest for i128 {
    const ONE: i128 = 1;

    #[inline(always)]
    fn product(self, other: i128) -> i128 {
        self.saturating_mul(other)
    }

    #[inline(always)]
    fn minus_as_f64(self, origin: i128) -> f64 {
        let difference = self.saturating_sub(origin);
        // Converting an `i128` is a slow library call.
        i64::try_from(difference).map_or_else(|_| difference as f64, |small| small as f64)
    }
}

macro_rules! cells {
    ($($type:ident: $key:ty, $sum:ty, $widest:ty, $total:ty, $nan:expr, [$to_key:expr, $from_key:expr] $({ $($own:tt)* })?;)*) => {$(
        impl Cell for $type {
            const NAME: &'static str = stringify!($type);
            const NAN: Option<Self> = $nan;
            $($($own)*)?
            type Key = $key;
            type SegmentSum = $sum;
            type Widest = $widest;
            type Total = $total;
            #[inline(always)]
            fn key(self) -> $key { $to_key(self) }
            fn from_key(key: $key) -> Self { $from_key(key) }
            #[inline(always)]
            fn to_segment_sum(key: $key) -> $sum { key as $sum }
        }
    )*};
    (integers $($type:ident: $sum:ty, $total:ty;)*) => {
        cells! { $($type: $type, $sum, i128, $total, None, [Element::to_wide, Element::from_wide];)* }
    };
}

cells! { integers
    i8: i32, i64; u8: i32, i64; i16: i32, i64; u16: i32, i64; i32: i64, i64; u32: i64, i64;
    i64: i128, i64; u64: i128, u64; usize: i128, u64;
}

cells! {
    bool: u8, i32, i128, i64, None, [u8::from, |key| key != 0];
    f16: f32, f64, f64, f64, Some(f16::NAN), [Element::to_wide, Element::from_wide] {
        #[inline(always)]
        fn keys<const N: usize>(cells: &[f16; N], widener: F16Widener) -> [f32; N] { widener.widen(cells) }
    };
    bf16: f32, f64, f64, f64, Some(bf16::NAN), [Element::to_wide, Element::from_wide];
    f32: f32, f64, f64, f64, Some(f32::NAN), [Element::to_wide, Element::from_wide];
    f64: f64, f64, f64, f64, Some(f64::NAN), [Element::to_wide, Element::from_wide] {
        const COMPENSATES: bool = true;
    };
}
