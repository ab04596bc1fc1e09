//! What aggregates need of each element type: an order, and wider types to add up in.

use std::fmt::Debug;

use half::{bf16, f16};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::kernels::vector::Halves;
use crate::number::{Arithmetic, Element};

/// Plain values that a partial result can hold.
pub trait Plain:
    Copy + Debug + PartialEq + Send + Sync + Serialize + DeserializeOwned + 'static
{
}
impl<T: Copy + Debug + PartialEq + Send + Sync + Serialize + DeserializeOwned + 'static> Plain
    for T
{
}

/// A number or a `bool`.
pub trait Cell: Plain + Default {
    const NAME: &'static str;
    const NAN: Option<Self>;
    /// Whether sums carry their rounding error along.
    const COMPENSATES: bool = false;
    /// The type in which cells are compared.
    type Key: Arithmetic + Plain;
    /// Holds the sum of a run of cells, and is no wider than that needs.
    type Lane: Addend;
    /// Holds any total: `f64` or `i128`.
    type Exact: Exact;
    /// The output of `Sum`.
    type Total: Plain;

    fn key(self) -> Self::Key;
    fn from_key(key: Self::Key) -> Self;
    fn lane(key: Self::Key) -> Self::Lane;
    fn widen(lane: Self::Lane) -> Self::Exact;
    fn total(exact: Self::Exact) -> Option<Self::Total>;

    #[inline(always)]
    fn exact(key: Self::Key) -> Self::Exact {
        Self::widen(Self::lane(key))
    }

    /// `key` of each, by the processor's own conversion where it has one.
    #[inline(always)]
    fn keys<const N: usize>(cells: &[Self; N], _: Halves) -> [Self::Key; N] {
        let mut keys = [Self::default().key(); N];
        keys.iter_mut().zip(cells).for_each(|(key, cell)| *key = cell.key());
        keys
    }
}

pub trait Addend: Plain + Default {
    fn sum(self, other: Self) -> Self;

    /// What rounding lost when `self` and `other` gave `sum`.
    #[inline(always)]
    fn lost(self, _other: Self, _sum: Self) -> Self {
        Self::default()
    }
}

pub trait Exact: Addend {
    const ONE: Self;
    fn product(self, other: Self) -> Self;
    /// `self - origin`, taken before any rounding to `f64`.
    fn above(self, origin: Self) -> f64;
    fn corrected(self, lost: Self) -> Self;
    /// A factor and a power of two, so that a product overflows only if its result does.
    fn split(self) -> (Self, i64);
    fn scaled(self, power: i64) -> Self;
}

impl Addend for f64 {
    #[inline(always)]
    fn sum(self, other: f64) -> f64 {
        self + other
    }

    /// The term of Neumaier's sum, by Knuth's two-sum, which needs no comparison.
    #[inline(always)]
    fn lost(self, other: f64, sum: f64) -> f64 {
        let taken = sum - self;
        (self - (sum - taken)) + (other - taken)
    }
}

impl Exact for f64 {
    const ONE: f64 = 1.0;

    #[inline(always)]
    fn product(self, other: f64) -> f64 {
        self * other
    }

    #[inline(always)]
    fn above(self, origin: f64) -> f64 {
        self - origin
    }

    /// What was lost is NaN once a sum has been infinite.
    fn corrected(self, lost: f64) -> f64 {
        if lost.is_finite() { self + lost } else { self }
    }

    #[inline(always)]
    fn split(self) -> (f64, i64) {
        const FIELD: u64 = 0x7ff << 52;
        let (normal, lift) = if self.abs() < f64::MIN_POSITIVE {
            (self * (1u128 << 64) as f64, 64)
        } else {
            (self, 0)
        };
        match normal.to_bits() & FIELD {
            0 | FIELD => (self, 0),
            field => (
                f64::from_bits(normal.to_bits() & !FIELD | 1f64.to_bits()),
                (field >> 52) as i64 - 1023 - lift,
            ),
        }
    }

    fn scaled(self, power: i64) -> f64 {
        libm::scalbn(self, power.clamp(-4096, 4096) as i32)
    }
}

macro_rules! integer_lanes {
    ($($type:ty: $add:ident),*) => {$(
        impl Addend for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.$add(other)
            }
        }
    )*};
}
// A run is too short to overflow its lane. A saturated `i128` fits no output, and so is reported.
integer_lanes!(i32: wrapping_add, i64: wrapping_add, i128: saturating_add);

impl Exact for i128 {
    const ONE: i128 = 1;

    #[inline(always)]
    fn product(self, other: i128) -> i128 {
        self.saturating_mul(other)
    }

    #[inline(always)]
    fn above(self, origin: i128) -> f64 {
        let difference = self.saturating_sub(origin);
        // Converting an `i128` is a slow library call.
        i64::try_from(difference).map_or_else(|_| difference as f64, |small| small as f64)
    }

    fn corrected(self, _: i128) -> i128 {
        self
    }

    #[inline(always)]
    fn split(self) -> (i128, i64) {
        (self, 0)
    }

    fn scaled(self, _: i64) -> i128 {
        self
    }
}

macro_rules! cells {
    ($($type:ident: $key:ty, $lane:ty, $exact:ty, $total:ty, $nan:expr, [$to_key:expr, $from_key:expr] $({ $($own:tt)* })?;)*) => {$(
        impl Cell for $type {
            const NAME: &'static str = stringify!($type);
            const NAN: Option<Self> = $nan;
            $($($own)*)?
            type Key = $key;
            type Lane = $lane;
            type Exact = $exact;
            type Total = $total;
            #[inline(always)]
            fn key(self) -> $key { $to_key(self) }
            fn from_key(key: $key) -> Self { $from_key(key) }
            #[inline(always)]
            fn lane(key: $key) -> $lane { key as $lane }
            #[inline(always)]
            fn widen(lane: $lane) -> $exact { lane.into() }
            fn total(exact: $exact) -> Option<$total> { exact.try_into().ok() }
        }
    )*};
    (integers $($type:ident: $lane:ty, $total:ty;)*) => {
        cells! { $($type: $type, $lane, i128, $total, None, [Element::to_wide, Element::from_wide];)* }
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
        fn keys<const N: usize>(cells: &[f16; N], halves: Halves) -> [f32; N] { halves.widen(cells) }
    };
    bf16: f32, f64, f64, f64, Some(bf16::NAN), [Element::to_wide, Element::from_wide];
    f32: f32, f64, f64, f64, Some(f32::NAN), [Element::to_wide, Element::from_wide];
    f64: f64, f64, f64, f64, Some(f64::NAN), [Element::to_wide, Element::from_wide] {
        const COMPENSATES: bool = true;
    };
}
