//! The element types, their names at run time, and the ops that reduce them.

mod arithmetic;
mod halves;
mod real;

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

pub(crate) use arithmetic::Arithmetic;
pub use real::Float;
pub(crate) use real::Real;

/// An element of a buffer or a table: the eight fixed-width integers, `usize`, [`f16`](struct@f16),
/// [`bf16`], `f32` or `f64`. This trait is sealed.
pub trait Number: Copy + Send + Sync + 'static + Element {}

/// What the library needs of a [`Number`]. It cannot be named outside the crate.
pub trait Element: bytemuck::Pod + fmt::Debug {
    const DTYPE: Dtype;
    /// The type in which arithmetic is done: `f32` for half precision, otherwise the type itself.
    type Wide: Arithmetic;
    fn to_wide(self) -> Self::Wide;
    fn from_wide(wide: Self::Wide) -> Self;
}

/// How a reduction combines the workers' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// The largest, or NaN if any is NaN. +0 is larger than −0.
    Max,
    /// The smallest, or NaN if any is NaN. −0 is smaller than +0.
    Min,
    /// The sum in rank order. Integers wrap.
    Sum,
    /// Bitwise or, for integers.
    BitOr,
    /// Bitwise and, for integers.
    BitAnd,
    /// Bitwise exclusive or, for integers.
    BitXor,
    /// The product in rank order. Integers wrap.
    Product,
    /// The sum divided by the number of workers, for floats.
    Mean,
}

impl Op {
    /// Says why `dtype` lacks this op, if it does.
    pub(crate) fn check(self, dtype: Dtype) -> Result<(), String> {
        match self {
            Op::BitOr | Op::BitAnd | Op::BitXor if dtype.is_float() => {
                Err(format!("{self:?} is for integers, and the buffer holds {dtype}"))
            }
            Op::Mean if !dtype.is_float() => {
                Err(format!("Mean is for floats, and the buffer holds {dtype}; use Sum and divide"))
            }
            _ => Ok(()),
        }
    }
}

/// Calls `$each!` with the list of all element types, after any further tokens.
macro_rules! all_numbers {
    ($($each:ident)::+ $(, $($extra:tt)*)?) => {
        $($each)::+! { $($($extra)*)?
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, Usize usize,
            F16 half::f16, Bf16 half::bf16, F32 f32, F64 f64
        }
    };
}

macro_rules! match_dtype {
    (($dtype:expr, $E:ident, $body:expr $(, $otherwise:expr)?) $($name:ident $type:ty),*) => {
        match $dtype {
            $($crate::number::Dtype::$name => { type $E = $type; $body })*
            $(_ => $otherwise,)?
        }
    };
}

/// Evaluates `$body` with `$E` standing for the type that `$dtype` names.
macro_rules! with_dtype {
    ($dtype:expr, $E:ident => $body:expr) => {
        $crate::number::all_numbers!($crate::number::match_dtype, ($dtype, $E, $body))
    };
}

/// `with_dtype` where the type is known to be a float.
macro_rules! with_float {
    ($dtype:expr, $E:ident => $body:expr) => {
        $crate::number::match_dtype!(
            ($dtype, $E, $body, unreachable!("the worker refuses this on integers"))
            F16 half::f16, Bf16 half::bf16, F32 f32, F64 f64
        )
    };
}

pub(crate) use all_numbers;
pub(crate) use match_dtype;
pub(crate) use with_dtype;
pub(crate) use with_float;

macro_rules! dtypes {
    ($($name:ident $type:ty),*) => {
        /// An element type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
        pub enum Dtype { $($name),* }
        $(impl Number for $type {})*

        impl Dtype {
            /// The inverse of `to_string`.
            pub(crate) fn named(name: &str) -> Option<Dtype> {
                [$(Dtype::$name),*].into_iter().find(|dtype| dtype.to_string() == name)
            }
        }
    };
}
all_numbers!(dtypes);

impl Dtype {
    pub(crate) const fn is_float(self) -> bool {
        matches!(self, Dtype::F16 | Dtype::Bf16 | Dtype::F32 | Dtype::F64)
    }

    /// The type in which arithmetic is done.
    pub(crate) fn wide(self) -> Dtype {
        with_dtype!(self, E => <E as Element>::Wide::DTYPE)
    }

    pub(crate) fn size(self) -> usize {
        with_dtype!(self, E => size_of::<E>())
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

macro_rules! elements {
    ($($name:ident $type:ty as $wide:ty, $to_wide:path, $from_wide:path;)*) => {$(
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
    F16 f16 as f32, halves::f16_to_f32, halves::f32_to_f16;
    Bf16 bf16 as f32, halves::bf16_to_f32, halves::f32_to_bf16;
}
