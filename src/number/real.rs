//! The floating-point element types.

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::arithmetic::Arithmetic;
use super::element::{Element, Number};

/// A floating-point [`Number`]: [`f16`](struct@f16), [`bf16`], `f32` or `f64`. This trait is
/// sealed.
pub trait Float: Number + Element<Wide: Real> {}
impl Float for f16 {}
impl Float for bf16 {}
impl Float for f32 {}
impl Float for f64 {}

/// The types in which float arithmetic is done: `f32` and `f64`.
pub trait Real:
    Arithmetic
    + Number
    + Element<Wide = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
    fn sqrt(self) -> Self;
}

macro_rules! reals {
    ($($type:ty)*) => {$(
        impl Real for $type {
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.into()
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                <$type>::sqrt(self)
            }
        }
    )*};
}
reals!(f32 f64);
