//! Reading users' files. `docs/data-files.md` states the rules.
//!
//! A training file is read twice, so that its text is never held in memory. The first pass, the
//! survey, decides the [`Encoder`]. The second encodes the rows with it, which is all that test
//! files and the files of `predict` need. `load` drives both, `source` gives the text, and `table`
//! and `libsvm` hold what is particular to each format.

mod args;
mod categories;
mod classes;
mod collector;
mod decimal;
mod encoder;
mod libsvm;
#[cfg(test)]
mod limit_tests;
mod limits;
mod load;
mod missing;
mod notes;
mod number;
mod numbering;
mod pipeline;
mod source;
mod split;
mod table;

pub use self::args::{DataArgs, Dialect};
pub use self::encoder::Encoder;
pub use self::load::{load, load_unlabelled};
pub use self::source::InputFile;
