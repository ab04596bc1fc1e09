//! What an engine gives back when a run has ended, well or badly.

use crate::error::Result;
use crate::network::LinkUsage;
use crate::observe::{JournalEntry, ShardTrack};
use crate::protocol::TableValues;
use crate::settings::{Fault, Nanos};
use crate::worker::WorkerReport;

pub(crate) struct RunOutput {
    pub result: Result<()>,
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

impl RunOutput {
    pub fn new(result: Result<()>, workers: Vec<WorkerReport>) -> RunOutput {
        let (departed, restarts_at, tables, shards, links, journal, unmet_outages, faults) =
            Default::default();
        RunOutput {
            result,
            workers,
            departed,
            restarts_at,
            tables,
            shards,
            links,
            journal,
            unmet_outages,
            faults,
        }
    }
}
