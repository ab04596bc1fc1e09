//! The file in memory through which tensors pass between the ranks and the simulator.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use pyo3::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};
use trainyard::ndarray::ArcArray1;

use crate::calls::Outcome;

/// The host's end of the file. `_rank/shared_memory.py` has a rank's end.
#[pyclass(frozen)]
pub struct MemoryFile(File);

#[pymethods]
impl MemoryFile {
    /// The file has no name, so it is gone once the last process that holds it has ended.
    #[new]
    fn new() -> io::Result<Self> {
        Ok(MemoryFile(memfd_create("trainyard", MemfdFlags::CLOEXEC)?.into()))
    }

    #[getter]
    fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Writes the parts that a call has received, in a row.
    fn write(&self, outcome: &Outcome, mut offset: u64) -> io::Result<()> {
        for part in &outcome.parts {
            self.0.write_all_at(part.bytes(), offset)?;
            offset += part.bytes().len() as u64;
        }
        Ok(())
    }
}

impl MemoryFile {
    /// Reads parts that lie in a row. Their sizes are in bytes.
    pub fn read<E: Pod>(&self, mut offset: u64, sizes: &[usize]) -> io::Result<Vec<Vec<E>>> {
        let mut parts = Vec::new();
        for &size in sizes {
            let mut cells = bytemuck::try_zeroed_vec(size / size_of::<E>())
                .map_err(|()| io::Error::from(io::ErrorKind::OutOfMemory))?;
            self.0.read_exact_at(bytemuck::cast_slice_mut(&mut cells), offset)?;
            offset += size as u64;
            parts.push(cells);
        }
        Ok(parts)
    }
}

/// An array of any type of number.
pub trait Part: Send + Sync {
    fn bytes(&self) -> &[u8];
}

impl<E: Pod + Send + Sync> Part for ArcArray1<E> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self.as_slice().expect("the library's results have no gaps"))
    }
}
