//! The scalar operations of reductions, written without branches that would stop vector code.

/// Arithmetic on the types in which reductions are computed. Integers wrap.
pub trait Arithmetic: Copy + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// The maximum of IEEE 754-2019: NaN wins, and +0 beats −0.
    fn larger(self, other: Self) -> Self;
    /// The minimum of IEEE 754-2019: NaN wins, and −0 beats +0.
    fn smaller(self, other: Self) -> Self;
    fn bit_or(self, other: Self) -> Self;
    fn bit_and(self, other: Self) -> Self;
    fn bit_xor(self, other: Self) -> Self;
    fn divided_by(self, _count: usize) -> Self {
        unreachable!("the worker refuses a mean of integers")
    }
    fn is_nan_or_infinite(self) -> bool {
        false
    }
}

macro_rules! binary {
    ($($name:ident: |$a:ident, $b:ident| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $b: Self) -> Self {
            let $a = self;
            $body
        }
    )*};
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Arithmetic for $type {
            binary! {
                plus: |a, b| a.wrapping_add(b);
                times: |a, b| a.wrapping_mul(b);
                larger: |a, b| if a > b { a } else { b };
                smaller: |a, b| if a < b { a } else { b };
                bit_or: |a, b| a | b;
                bit_and: |a, b| a & b;
                bit_xor: |a, b| a ^ b;
            }
        }
    )*};
}
integers!(i8 u8 i16 u16 i32 u32 i64 u64 usize);

macro_rules! floats {
    ($($type:ty)*) => {$(
        impl Arithmetic for $type {
            binary! {
                plus: |a, b| a + b;
                times: |a, b| a * b;
                larger: |a, b| {
                    // The two selections agree, except on NaN and on zeros of opposite signs. For
                    // those zeros, the bitwise and gives +0.
                    let either = (if a > b { a } else { b }).bit_and(if b > a { b } else { a });
                    if a.is_nan() | b.is_nan() { Self::NAN } else { either }
                };
                // Where the two selections differ, the bitwise or gives −0 for zeros of opposite
                // signs, and NaN if either is NaN.
                smaller: |a, b| (if a < b { a } else { b }).bit_or(if b < a { b } else { a });
                bit_or: |a, b| Self::from_bits(a.to_bits() | b.to_bits());
                bit_and: |a, b| Self::from_bits(a.to_bits() & b.to_bits());
                bit_xor: |a, b| Self::from_bits(a.to_bits() ^ b.to_bits());
            }
            #[inline(always)]
            fn divided_by(self, count: usize) -> Self {
                self / count as Self
            }
            #[inline(always)]
            fn is_nan_or_infinite(self) -> bool {
                !self.is_finite()
            }
        }
    )*};
}
floats!(f32 f64);
