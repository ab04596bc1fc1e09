//! What an engine gives back when a run has ended, well or badly.

use crate::error::Error;
use crate::network::LinkUsage;
use crate::observe::{JournalEntry, ShardTrack};
use crate::protocol::TableValues;
use crate::settings::{Fault, Nanos};
use crate::worker::WorkerReport;

#[derive(Default)]
pub(crate) struct RunOutput {
    pub failure: Option<Error>,
    /// In rank order.
    pub workers: Vec<WorkerReport>,
    /// Those that crashed for good in an earlier attempt of the job.
    pub departed: Vec<WorkerReport>,
    /// If this is only the end of an attempt: when that was.
    pub restarts_at: Option<Nanos>,
    pub tables: Vec<TableValues>,
    pub shards: Vec<ShardTrack>,
    pub links: Vec<LinkUsage>,
    pub journal: Vec<JournalEntry>,
    /// The planned outages that no traffic met, by their place in the settings.
    pub unmet_outages: Vec<usize>,
    /// Those that the schedule drew, if it was to record them.
    pub faults: Vec<Fault>,
}
