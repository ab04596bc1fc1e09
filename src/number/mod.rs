//! The element types, their names at run time, and the ops that reduce them.

mod arithmetic;
mod dtype;
mod element;
mod half_precision;
mod mix;
mod op;

pub(crate) use arithmetic::Arithmetic;
pub(crate) use dtype::{Dtype, all_numbers, match_dtype, with_dtype, with_float};
pub(crate) use element::{Element, Real};
pub use element::{Float, Number};
pub(crate) use mix::mix;
pub use op::Op;
