//! What a run notes about its actors. They emit [`Event`]s, and all else here is made from those.

mod event;
mod journal;
mod observer;
mod series;
mod stats;
mod timeline;
mod trace;

pub(crate) use event::Event;
pub(crate) use journal::{Journal, JournalEntry};
pub(crate) use observer::{Observations, Observer};
pub use series::Point;
pub(crate) use series::{Recorder, Series};
pub use stats::WorkerStats;
pub(crate) use timeline::{ShardTrack, Timeline};
pub use timeline::{Span, SpanKind};
pub(crate) use trace::TraceFile;
