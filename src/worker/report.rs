//! What a worker leaves when the run is over.

use super::call_table::CallTable;
use super::crash_plan::CrashPlan;
use super::requests::Requests;
use crate::diagnosis::{Activity, Status};
use crate::observe::{Observations, Observer};
use crate::protocol::{Signature, Site, Verb, WorkerId};
use crate::settings::{Crash, Nanos};

#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct WorkerReport {
    /// Its rank in the job's first attempt.
    pub place: usize,
    pub status: Status,
    pub observed: Observations,
    /// The calls of its first incarnation.
    pub calls: u64,
    /// Its planned crashes that never fired.
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub unfired: Vec<Crash>,
    /// The call at which its last planned crash fired, unless that was at no call.
    pub crashed_at: Option<Box<Signature>>,
    /// Whether its trainer has returned.
    pub has_returned: bool,
    /// The call that it made after a replay's load, if no call has ended since.
    pub call_after_resume: Option<Box<Signature>>,
    /// In place of `observed`, if the job restarts.
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub survivor: Option<Box<Survivor>>,
}

/// What outlasts a restart of the whole job.
pub(crate) struct Survivor {
    pub(super) observer: Observer,
    pub(super) crash_plan: CrashPlan,
    pub(super) last_call: u64,
    /// `None` if it has crashed for good. Otherwise it cannot start before then.
    pub ready_at: Option<Nanos>,
    /// Whether it is its trainer's error that restarts the job.
    pub has_failed: bool,
}

impl WorkerReport {
    /// The worker takes part in no further attempt.
    pub fn close(&mut self, now: Nanos) {
        if let Some(mut survivor) = self.survivor.take() {
            self.observed = survivor.observer.finish(now);
        }
    }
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
        None => Activity::Returned,
    }
}

pub(super) fn status(worker: WorkerId, activity: Activity, requests: &Requests) -> Status {
    let clocked = requests.tables.clocks();
    let clocks = clocked
        .map(|table| (table.id.world.of_tables(), table.spec.name.clone(), table.clock.reading()));
    let mut messages = requests.inbox.messages();
    let count = messages.len();
    let unreceived = messages.next().map(|oldest| (count, oldest.from, oldest.send(worker)));
    Status { activity, clocks: clocks.collect(), collectives: requests.collectives, unreceived }
}
