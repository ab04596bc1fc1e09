//! The operations by which a reduction combines numbers.

use serde::{Deserialize, Serialize};

use super::dtype::Dtype;

/// How a reduction combines the workers' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// Fails, with the reason, if this op is not defined for `dtype`.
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
