//! What a worker leaves when the run is over.

use super::call_table::CallTable;
use super::requests::Requests;
use crate::diagnosis::{Activity, Status};
use crate::observe::Observations;
use crate::protocol::{Site, Verb};
use crate::settings::Crash;

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct WorkerReport {
    pub status: Status,
    pub observed: Observations,
    /// The warning of a payload that `payload_scale` has left as it was.
    pub unscaled: Option<Box<str>>,
    /// The calls of its first incarnation.
    pub calls: u64,
    /// Its planned crashes that never fired.
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub unfired: Vec<Crash>,
}

/// What a trainer that is still running waits for.
pub(super) fn running(table: &CallTable, last_call: Option<(Verb, Site)>) -> Activity {
    let awaited = table.awaited().into_iter().map(|(_, call, waits_for)| (call.clone(), waits_for));
    match Vec::from_iter(awaited) {
        calls if calls.is_empty() => Activity::Outside(last_call),
        calls => Activity::Waiting(calls),
    }
}

pub(super) fn returned(requests: &Requests) -> Activity {
    match requests.tables.opened.iter().find(|table| requests.lanes.is_blocked(table.lane)) {
        Some(table) => Activity::Draining(table.spec.name.clone()),
        None => Activity::Returned { collectives: requests.collectives },
    }
}

pub(super) fn status(activity: Activity, requests: &Requests) -> Status {
    let clocked = requests.tables.opened.iter().filter(|table| table.spec.keeps_clocks());
    let clocks =
        clocked.map(|table| (table.id.world, table.spec.name.clone(), table.clock.reading()));
    let unreceived = requests.inbox.messages().next().map(|oldest| {
        let what =
            format!("from rank {} with tag {}, sent at {}", oldest.from, oldest.tag, oldest.site);
        (requests.inbox.messages().len(), what)
    });
    Status { activity, clocks: clocks.collect(), unreceived }
}
