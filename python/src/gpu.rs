//! The GPUs that `trainyard plan` knows, by the names that it gives them.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use trainyard::plan::Gpu;

/// The fields of `Gpu` that `Gpu` in `_settings.py` has too.
#[derive(FromPyObject, IntoPyObject)]
pub struct Figures {
    peak: f64,
    memory: u64,
    memory_bandwidth: f64,
    matrix_share: f64,
    attention_share: f64,
}

/// A GPU's usual name, the name of its network, and its figures.
#[pyfunction]
pub fn find_gpu(name: &str) -> PyResult<(&'static str, &'static str, Figures)> {
    let (model, network, gpu) = match name.to_lowercase().replace('_', "-").as_str() {
        "a100" | "a100-80gb" => ("a100", "dgx-a100", Gpu::A100),
        "a100-40gb" => ("a100-40gb", "dgx-a100", Gpu::A100_40GB),
        "h100" | "h100-80gb" => ("h100", "dgx-h100", Gpu::H100),
        _ => {
            let message = format!("gpu is {name:?}; it must be one of a100, a100-40gb and h100");
            return Err(PyValueError::new_err(message));
        }
    };
    let Gpu { peak, memory, memory_bandwidth, matrix_share, attention_share } = gpu;
    let memory = memory as u64;
    Ok((model, network, Figures { peak, memory, memory_bandwidth, matrix_share, attention_share }))
}

#[pyclass(frozen)]
pub struct KernelTimes(Gpu);

#[pymethods]
impl KernelTimes {
    #[new]
    fn new(figures: Figures) -> PyResult<Self> {
        let Figures { peak, memory, memory_bandwidth, matrix_share, attention_share } = figures;
        let memory = memory as f64;
        let gpu = Gpu { peak, memory, memory_bandwidth, matrix_share, attention_share };
        gpu.check().map_err(|error| PyValueError::new_err(error.to_string().replace('`', "")))?;
        Ok(KernelTimes(gpu))
    }

    fn seconds(&self, matrix: f64, attention: f64, bytes: f64) -> f64 {
        self.0.kernel_seconds(matrix, attention, bytes)
    }
}
