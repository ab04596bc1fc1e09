//! Tables: CSV, TSV and their like. `rows` cuts text into cells, `delimiter` and `header` examine
//! the first rows, and `layout` tells data from the rest. `survey` then decides the features from
//! the `column_stats` of a training file, and `encode` makes them.

mod column_stats;
mod delimiter;
pub mod encode;
mod header;
pub mod layout;
mod rows;
pub mod survey;
