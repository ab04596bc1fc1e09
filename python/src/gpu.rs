//! The GPUs that `trainyard plan` knows, by the names that it gives them.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use trainyard::plan::Gpu;

/// A GPU's usual name, the name of its network, and its bytes of memory.
#[pyfunction]
pub fn find_gpu(name: &str) -> PyResult<(&'static str, &'static str, u64)> {
    let (model, network, gpu) = match name.to_lowercase().replace('_', "-").as_str() {
        "a100" | "a100-80gb" => ("a100", "dgx-a100", Gpu::A100),
        "a100-40gb" => ("a100-40gb", "dgx-a100", Gpu::A100_40GB),
        "h100" | "h100-80gb" => ("h100", "dgx-h100", Gpu::H100),
        _ => {
            let message = format!("gpu is {name:?}; it must be one of a100, a100-40gb and h100");
            return Err(PyValueError::new_err(message));
        }
    };
    Ok((model, network, gpu.memory as u64))
}
