//! Starting values that are a function of a seed and a row's number or key.

use super::numbers::check_factor;
use crate::error::{Result, require};
use crate::number::{Arithmetic, Dtype, Element, Float, Real, mix, with_float};

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Uniform {
    pub bound: f64,
    pub seed: u64,
}

impl Uniform {
    pub(super) fn check(self, dtype: Dtype) -> Result<()> {
        let bound = self.bound;
        require(dtype.is_float(), || {
            format!("init_uniform needs floats, and the table holds {dtype}")
        })?;
        check_factor("the bound of init_uniform", bound)?;
        let fits = with_float!(dtype, E => !rounded::<E>(bound).to_wide().is_nan_or_infinite());
        require(fits, || format!("the bound of init_uniform, {bound}, is too large for {dtype}"))
    }

    /// Writes the starting values of a row. A value that rounding takes past the bound is drawn again.
    pub fn fill<E: Float>(self, row: usize, cells: &mut [E]) {
        let mut state = mix(mix(self.seed) ^ row as u64);
        for cell in cells {
            loop {
                state = mix(state);
                let unit = (state >> 11) as f64 / (1u64 << 53) as f64;
                *cell = rounded(self.bound * (2.0 * unit - 1.0));
                if f64::abs(cell.to_wide().into()) <= self.bound {
                    break;
                }
            }
        }
    }
}

fn rounded<E: Float>(value: f64) -> E {
    E::from_wide(<E as Element>::Wide::from_f64(value))
}
