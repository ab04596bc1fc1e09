//! The types that a buffer or a table can hold, and the type in which each is computed.

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::arithmetic::Arithmetic;
use super::dtype::Dtype;
use super::half_precision;

/// An element of a buffer or a table: the eight fixed-width integers, `usize`, [`f16`](struct@f16),
/// [`bf16`], `f32` or `f64`. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an element type of trainyard",
    note = "the element types are `i8` to `i64`, `u8` to `u64`, `usize`, `f16`, `bf16`, `f32` and `f64`"
)]
pub trait Number: Copy + Send + Sync + 'static + Element {}

/// What the library needs of a [`Number`]. It cannot be named outside the crate.
pub trait Element: bytemuck::Pod + fmt::Debug {
    const DTYPE: Dtype;
    /// The type in which arithmetic is done: `f32` for half precision, otherwise the type itself.
    type Wide: Number + Arithmetic;
    fn to_wide(self) -> Self::Wide;
    fn from_wide(wide: Self::Wide) -> Self;
}

macro_rules! elements {
    ($($name:ident $type:ty as $wide:ty, $to_wide:path, $from_wide:path;)*) => {$(
        // `Dtype::wide` must agree with `Wide`.
        const _: () = assert!(Dtype::$name.wide() as u8 == <$wide>::DTYPE as u8);
        impl Number for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$name;
            type Wide = $wide;
            #[inline(always)]
            fn to_wide(self) -> $wide { $to_wide(self) }
            #[inline(always)]
            fn from_wide(wide: $wide) -> Self { $from_wide(wide) }
        }
    )*};
    ($($name:ident $type:ty),*) => {
        elements! { $($name $type as $type, std::convert::identity, std::convert::identity;)* }
    };
}
elements!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, Usize usize);
elements!(F32 f32, F64 f64);
elements! {
    F16 f16 as f32, half_precision::f16_to_f32, half_precision::f32_to_f16;
    Bf16 bf16 as f32, half_precision::bf16_to_f32, half_precision::f32_to_bf16;
}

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
    + Into<f64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
{
    fn from_f64(value: f64) -> Self;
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
            fn sqrt(self) -> Self {
                <$type>::sqrt(self)
            }
        }
    )*};
}
reals!(f32 f64);
