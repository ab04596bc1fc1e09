//! `trainyard_torch._native`: the simulator, with trainers that act for Python processes.
//!
//! `trainyard_torch/_native.pyi` has the signatures as Python sees them.

mod calls;
mod memory;
mod simulator;
mod trainer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::calls::Signal;
    #[pymodule_export]
    use crate::memory::{MemoryFile, Received};
    #[pymodule_export]
    use crate::simulator::{Simulator, SimulatorError};
}
