//! Tables: CSV, TSV and their like. `rows` cuts text into cells, `delimiter` and `header` examine
//! the first rows, and `layout` tells data from the rest. `survey` then decides the features from
//! what each `column` of a training file holds, and `encode` makes them.

mod column;
mod delimiter;
pub mod encode;
mod header;
pub mod layout;
mod rows;
pub mod survey;
