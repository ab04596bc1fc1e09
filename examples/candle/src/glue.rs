//! All that passes between candle's tensors and the plain vectors that trainyard takes.
//!
//! A *flat* vector has the elements of every variable, in the order of their names.

use anyhow::{Context, Result};
use candle_core::{Tensor, Var};
use trainyard::Tensors;
use trainyard::ndarray::ArrayD;

/// A `VarMap` is a hash map, whose order differs from worker to worker. This is sorted.
pub type Vars = std::collections::BTreeMap<String, Var>;

/// The flat gradient of `loss`. It is copied twice, by `cat` and by `to_vec1`.
pub fn gradient(vars: &Vars, loss: &Tensor) -> Result<Vec<f32>> {
    let store = loss.backward()?;
    let flat = |var: &Var| Ok(store.get(var).context("a variable is unused")?.flatten_all()?);
    Ok(Tensor::cat(&vars.values().map(flat).collect::<Result<Vec<_>>>()?, 0)?.to_vec1()?)
}

/// Gives the model these flat weights.
pub fn assign(vars: &Vars, mut weights: &[f32]) -> Result<()> {
    vars.values().try_for_each(|var| {
        let own = weights.split_off(..var.elem_count()).context("there are too few weights")?;
        Ok(var.set(&Tensor::from_slice(own, var.shape(), var.device())?)?)
    })
}

/// A variable as a checkpoint takes it.
pub fn array(var: &Var) -> Result<ArrayD<f32>> {
    Ok(ArrayD::from_shape_vec(var.dims(), var.flatten_all()?.to_vec1()?)?)
}

/// The flat weights in a checkpoint.
pub fn weights(vars: &Vars, tensors: &Tensors) -> Result<Vec<f32>> {
    let arrays: Result<Vec<_>, _> = vars.keys().map(|name| tensors.get::<f32>(name)).collect();
    Ok(arrays?.iter().flatten().copied().collect())
}
