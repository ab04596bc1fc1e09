//! The hash by which the checks compare tensors. Python's own would add a tenth to a step.

use pyo3::prelude::*;

/// The stable ABI of Python 3.10 has no buffers, so the caller gives an address, as to `ctypes`.
#[pyfunction]
pub fn digest_memory(address: usize, size: usize) -> u32 {
    if size == 0 {
        return 0;
    }
    // SAFETY: `tensors.digest` holds a tensor on the host whose storage covers these bytes.
    crc32fast::hash(unsafe { std::slice::from_raw_parts(address as *const u8, size) })
}
