//! What an engine gives back when a run has ended, well or badly.

use crate::error::Result;
use crate::network::LinkUsage;
use crate::observe::{JournalEntry, ShardTrack};
use crate::payload::Data;
use crate::settings::TableSpec;
use crate::worker::WorkerReport;

/// A table, with the values of its shards in order.
pub(crate) type TableValues = (TableSpec, Vec<Data>);

pub(crate) struct RunOutput {
    pub result: Result<()>,
    /// In rank order.
    pub workers: Vec<WorkerReport>,
    pub tables: Vec<TableValues>,
    pub shards: Vec<ShardTrack>,
    pub links: Vec<LinkUsage>,
    pub journal: Vec<JournalEntry>,
}
