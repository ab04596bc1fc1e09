//! LIBSVM files. `rows` parses their lines, and `features` turns indices into features.

pub mod features;
pub mod rows;
