//! What a run notes about its workers: statistics, recorded series, the timeline and its trace.

mod series;
mod stats;
mod timeline;
mod trace;

pub use series::Point;
pub(crate) use series::{Recorder, Series};
pub(crate) use stats::Meter;
pub use stats::WorkerStats;
pub(crate) use timeline::{ShardTrack, Timeline};
pub use timeline::{Span, SpanKind};
pub(crate) use trace::TraceFile;
