//! Tables: CSV, TSV and their like. `rows` cuts text into cells, `sample` examines the first rows,
//! and `layout` tells data from the rest. `survey` then decides the features from what each column
//! of a training file holds, and `encode` makes them.

pub mod encode;
pub mod layout;
mod rows;
mod sample;
pub mod survey;
