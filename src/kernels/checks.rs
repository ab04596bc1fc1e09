//! The checks of arguments that the kernels have in common.

use ndarray::Axis;

use crate::error::{Error, Result};

/// Refuses the input unless the condition `holds`. The reason is worded only if it does not.
pub(crate) fn require(holds: bool, why: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(why())) }
}

pub(crate) fn check_axis(axis: Axis, shape: &[usize]) -> Result<()> {
    let axes = shape.len();
    require(axis.index() < axes, || {
        format!("there is no axis {}; the shape {shape:?} has {axes}, counted from 0", axis.index())
    })
}
