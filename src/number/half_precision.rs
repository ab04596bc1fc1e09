//! Conversions of half-precision numbers that the compiler turns into vector code.
//!
//! The conversions of the `half` crate test for CPU features, or branch, at every element,
//! which makes a loop over them many times slower. These give the same bits, except for the payload
//! of a NaN.

use half::{bf16, f16};

/// Bits by which the mantissa of an `f32` is longer than that of an `f16`.
const SHIFT: u32 = 13;
/// The difference of the two exponent biases, in an `f32`'s exponent field.
const REBIAS: u32 = (127 - 15) << 23;
/// 2⁻¹⁴, the smallest normal `f16`, as the bits of an `f32`.
const SMALLEST_NORMAL: u32 = REBIAS + (1 << 23);
const INFINITY: u32 = 0x7f80_0000;

#[inline(always)]
pub(super) fn f16_to_f32(x: f16) -> f32 {
    let bits = u32::from(x.to_bits());
    let magnitude = bits & 0x7fff;
    let shifted = magnitude << SHIFT;
    let wide = if magnitude < 0x0400 {
        // A subnormal. Read it as a normal number with the smallest exponent, which adds an
        // implicit leading one worth 2⁻¹⁴, and then subtract 2⁻¹⁴.
        (f32::from_bits(shifted + SMALLEST_NORMAL) - f32::from_bits(SMALLEST_NORMAL)).to_bits()
    } else if magnitude < 0x7c00 {
        shifted + REBIAS
    } else {
        shifted | INFINITY
    };
    f32::from_bits(wide | (bits & 0x8000) << 16)
}

#[inline(always)]
pub(super) fn f32_to_f16(x: f32) -> f16 {
    let magnitude = x.abs().to_bits();
    let narrow = if magnitude < SMALLEST_NORMAL {
        // The result is subnormal, so a multiple of 2⁻²⁴. That is also the spacing of `f32`s just
        // above 0.5, so adding 0.5 rounds correctly and leaves the result in the lowest bits.
        (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits())
    } else if magnitude <= INFINITY {
        round_off(magnitude - REBIAS, SHIFT).min(0x7c00)
    } else {
        0x7e00
    };
    f16::from_bits((narrow | (x.to_bits() >> 16) & 0x8000) as u16)
}

#[inline(always)]
pub(super) fn bf16_to_f32(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

#[inline(always)]
pub(super) fn f32_to_bf16(x: f32) -> bf16 {
    bf16::from_bits(if x.is_nan() { 0x7fc0 } else { round_off(x.to_bits(), 16) as u16 })
}

/// Drops the lowest `count` bits, rounding to nearest and ties to even.
#[inline(always)]
fn round_off(bits: u32, count: u32) -> u32 {
    let odd = (bits >> count) & 1;
    bits.wrapping_add((1 << (count - 1)) - 1 + odd) >> count
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn every_half_widens_as_in_the_half_crate() {
        for bits in 0..=u16::MAX {
            assert!(same(f16_to_f32(f16::from_bits(bits)), f16::from_bits(bits).to_f32()));
            assert!(same(bf16_to_f32(bf16::from_bits(bits)), bf16::from_bits(bits).to_f32()));
        }
    }

    #[test]
    fn values_at_and_beside_every_tie_round_as_in_the_half_crate() {
        for high in 0..1u32 << 20 {
            for offset in [-1, 0, 1] {
                let x = f32::from_bits((high << 12).wrapping_add_signed(offset));
                assert!(same(f32_to_f16(x).to_f32(), f16::from_f32(x).to_f32()), "{x:e}");
                assert!(same(f32_to_bf16(x).to_f32(), bf16::from_f32(x).to_f32()), "{x:e}");
            }
        }
    }
}
