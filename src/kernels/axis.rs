//! The check that an array has the axis that a caller names.

use ndarray::Axis;

use crate::error::{Error, Result};

pub(crate) fn check_axis(axis: Axis, shape: &[usize]) -> Result<()> {
    if axis.index() < shape.len() {
        return Ok(());
    }
    let (axis, axes) = (axis.index(), shape.len());
    Err(Error::invalid(format!(
        "there is no axis {axis}; the shape {shape:?} has {axes}, counted from 0"
    )))
}
