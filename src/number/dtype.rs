//! Element types as run-time values, and the macros that turn such a value back into a type.

use std::fmt;

/// Calls the macro `$each` with the tokens `$extra`, followed by the list of all element types as
/// `Variant type` pairs.
macro_rules! all_numbers {
    ($($each:ident)::+ $(, $($extra:tt)*)?) => {
        $($each)::+! { $($($extra)*)?
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, Usize usize,
            F16 half::f16, Bf16 half::bf16, F32 f32, F64 f64
        }
    };
}

/// The `match` behind `with_dtype` and `with_float`, with an arm for each type in the list.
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

pub(crate) use {all_numbers, match_dtype, with_dtype, with_float};

macro_rules! dtypes {
    ($($name:ident $type:ty),*) => {
        /// An element type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
        pub enum Dtype { $($name),* }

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
    pub(crate) const fn wide(self) -> Dtype {
        if matches!(self, Dtype::F16 | Dtype::Bf16) { Dtype::F32 } else { self }
    }

    /// The bytes in one element.
    #[inline]
    pub(crate) fn size(self) -> usize {
        with_dtype!(self, E => size_of::<E>())
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
