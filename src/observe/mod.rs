//! What a run notes about its workers: statistics and recorded series.

mod series;
mod stats;

pub use series::Point;
pub(crate) use series::{Recorder, Series};
pub(crate) use stats::Meter;
pub use stats::WorkerStats;
