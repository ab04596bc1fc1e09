//! The checks of arguments that the kernels have in common.

use ndarray::Axis;

use crate::error::{Result, require};

pub(crate) fn check_axis(axis: Axis, shape: &[usize]) -> Result<()> {
    let axes = shape.len();
    require(axis.index() < axes, || {
        format!("there is no axis {}; the shape {shape:?} has {axes}, counted from 0", axis.index())
    })
}
