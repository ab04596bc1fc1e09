//! Starting values that are a function of a seed and a row's number or key.

use super::numbers::check_factor;
use crate::error::{Error, Result};
use crate::number::{Dtype, Element, Float, Real, mix, with_float};

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Uniform {
    pub bound: f64,
    pub seed: u64,
}

impl Uniform {
    pub(super) fn check(self, dtype: Dtype) -> Result<()> {
        if !dtype.is_float() {
            let why = format!("init_uniform needs floats, and the table holds {dtype}");
            return Err(Error::invalid(why));
        }
        check_factor("the bound of init_uniform", self.bound)?;
        if with_float!(dtype, E => widened(rounded::<E>(self.bound)).is_infinite()) {
            let why =
                format!("the bound of init_uniform, {}, is too large for {dtype}", self.bound);
            return Err(Error::invalid(why));
        }
        Ok(())
    }

    /// Writes the starting values of a row. A value that rounding takes past the bound is drawn again.
    pub fn fill<E: Float>(self, row: usize, cells: &mut [E]) {
        let mut state = mix(mix(self.seed) ^ row as u64);
        for cell in cells {
            loop {
                state = mix(state);
                let unit = (state >> 11) as f64 / (1u64 << 53) as f64;
                *cell = rounded(self.bound * (2.0 * unit - 1.0));
                if widened(*cell).abs() <= self.bound {
                    break;
                }
            }
        }
    }
}

fn rounded<E: Float>(value: f64) -> E {
    E::from_wide(<E as Element>::Wide::from_f64(value))
}

fn widened<E: Float>(value: E) -> f64 {
    Real::to_f64(value.to_wide())
}
