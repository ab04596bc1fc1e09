//! The GPUs that `trainyard plan` knows, by the names that it gives them.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use trainyard::plan::{Gpu, Preset};

/// The fields of `Gpu` that `Gpu` in `_settings.py` has too.
#[derive(Clone, Copy, FromPyObject, IntoPyObject)]
pub struct Figures {
    peak: f64,
    memory: u64,
    memory_bandwidth: f64,
    matrix_share: f64,
    attention_share: f64,
}

impl Figures {
    pub fn replace_in(self, gpu: Gpu) -> Gpu {
        let Figures { peak, memory, memory_bandwidth, matrix_share, attention_share } = self;
        Gpu { peak, memory: memory as f64, memory_bandwidth, matrix_share, attention_share, ..gpu }
    }
}

/// The names in the planner's errors are those of Python's arguments.
pub fn refusal(error: trainyard::Error) -> PyErr {
    PyValueError::new_err(error.to_string().replace('`', ""))
}

/// A GPU's usual name, the name of its network, and its figures.
#[pyfunction]
pub fn find_gpu(name: &str) -> PyResult<(&'static str, &'static str, Figures)> {
    let Preset { name: model, network, gpu, .. } = Preset::named(name).map_err(refusal)?;
    let Gpu { peak, memory, memory_bandwidth, matrix_share, attention_share, .. } = gpu;
    let memory = memory as u64;
    Ok((model, network, Figures { peak, memory, memory_bandwidth, matrix_share, attention_share }))
}

#[pyclass(frozen)]
pub struct KernelTimes(Gpu);

#[pymethods]
impl KernelTimes {
    #[new]
    fn new(figures: Figures) -> PyResult<Self> {
        let gpu = figures.replace_in(Gpu::H100);
        gpu.check().map_err(refusal)?;
        Ok(KernelTimes(gpu))
    }

    fn seconds(&self, matrix: f64, attention: f64, bytes: f64) -> f64 {
        self.0.kernel_seconds(matrix, attention, bytes)
    }
}
