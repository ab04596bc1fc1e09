//! `trainyard_torch._native`: the simulator, with trainers that act for Python processes.
//!
//! `trainyard_torch/_native.pyi` has the signatures as Python sees them.

mod allocator;
mod calls;
mod command;
mod digest;
mod failure;
mod gpu;
mod memory;
mod network;
mod plan;
mod simulator;
mod subject;
mod trainer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::allocator::{Block, CachingAllocator};
    #[pymodule_export]
    use crate::calls::{Outcome, Signal};
    #[pymodule_export]
    use crate::command::run_command;
    #[pymodule_export]
    use crate::digest::digest_memory;
    #[pymodule_export]
    use crate::failure::{Failure, RankStatus, SimulatorError};
    #[pymodule_export]
    use crate::gpu::{KernelTimes, find_gpu};
    #[pymodule_export]
    use crate::memory::MemoryFile;
    #[pymodule_export]
    use crate::plan::search_layouts;
    #[pymodule_export]
    use crate::simulator::Simulator;
}
