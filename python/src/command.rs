//! The `trainyard` program, for those who have no Rust.

use std::ffi::OsString;

use pyo3::prelude::*;

#[pyfunction]
pub fn run_command(python: Python<'_>, arguments: Vec<OsString>) -> u8 {
    python.detach(|| trainyard::cli::main(arguments))
}
