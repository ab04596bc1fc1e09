//! Arithmetic on slices and arrays, in vector code and on a thread pool.

pub(crate) mod fold;
pub(crate) mod memory;
pub(crate) mod parallel;
pub(crate) mod vector;
