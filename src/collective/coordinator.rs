//! The rules of the coordinator: meetings are matched by number, and end when all have come.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::meeting::Meeting;
use super::outcome::Outcome;
use crate::protocol::{
    Caller, Detail, Envelope, Join, MISMATCH_PATIENCE, MeetingId, NewShard, Part, Reply, Route,
    Rules, ShardId, ToCoordinator, ToShard, ToWorker, Transport,
};
use crate::settings::{Settings, TableSpec};

pub(crate) struct Coordinator {
    workers: usize,
    meetings: FxHashMap<MeetingId, Meeting>,
    openings: FxHashMap<MeetingId, Opening>,
    /// The meeting whose mismatch will end the run.
    mismatched: Option<MeetingId>,
}

/// An `open` that all have joined, while its shards are allocated.
struct Opening {
    callers: Vec<Caller>,
    spec: Arc<TableSpec>,
    missing: usize,
    allocated: bool,
}

impl Coordinator {
    pub fn new(settings: &Settings) -> Coordinator {
        let (meetings, openings) = Default::default();
        Coordinator { workers: settings.workers, meetings, openings, mismatched: None }
    }

    fn join(&mut self, join: Join, transport: &dyn Transport) {
        let id = join.meeting;
        let meeting = self.meetings.entry(id).or_default();
        meeting.admit(join);
        let is_full = meeting.arrivals() == self.workers;
        if !meeting.is_mismatched {
            if is_full {
                let joins = self.meetings.remove(&id).unwrap_or_default().into_joins();
                self.hold(id, joins, transport);
            }
            return;
        }
        if self.mismatched.is_none() {
            self.mismatched = Some(id);
            transport.suspect(meeting.mismatch(self.workers));
            let give_up = Envelope::Coordinator(ToCoordinator::GiveUp(id));
            transport.set_timer(transport.now().saturating_add(MISMATCH_PATIENCE), give_up);
        }
        if is_full && self.mismatched == Some(id) {
            self.report_mismatch(id, transport);
        }
    }

    fn report_mismatch(&self, id: MeetingId, transport: &dyn Transport) {
        let error = self.meetings[&id].mismatch(self.workers);
        transport.suspect(error.clone());
        transport.fail(error);
    }

    /// Carries out a collective on which all members agree.
    fn hold(&mut self, id: MeetingId, joins: Vec<Join>, transport: &dyn Transport) {
        let call = joins[0].signature.clone();
        let (callers, parts): (Vec<_>, Vec<_>) =
            joins.into_iter().map(|j| (j.caller, j.part)).unzip();
        match &call.detail {
            Detail::Settings(spec) => self.open(id, spec.clone(), callers, &parts[0], transport),
            _ => conclude(&callers, Outcome::of(&call, parts), transport),
        }
    }

    fn open(
        &mut self,
        table: MeetingId,
        spec: Arc<TableSpec>,
        callers: Vec<Caller>,
        init: &Part,
        transport: &dyn Transport,
    ) {
        for index in 0..spec.shard_count() {
            let values = match init {
                Part::Data(values) => Some(values.slice(spec.cells_of(index))),
                _ => None,
            };
            let new = NewShard { spec: TableSpec::clone(&spec), workers: callers.len(), values };
            let create = Envelope::Shard(ShardId { table, index }, ToShard::Create(Box::new(new)));
            transport.post(create, Route::Direct);
        }
        let missing = spec.shard_count();
        self.openings.insert(table, Opening { callers, spec, missing, allocated: true });
    }

    fn created(&mut self, table: MeetingId, allocated: bool, transport: &dyn Transport) {
        let opening = self.openings.get_mut(&table).expect("only an opening creates shards");
        opening.allocated &= allocated;
        opening.missing -= 1;
        if opening.missing == 0 {
            let refusal = || Reply::Refused(opening.spec.too_large("the allocator refused it"));
            let reply = if opening.allocated { Reply::Done } else { refusal() };
            conclude(&opening.callers, Outcome::meeting(opening.callers.len(), reply), transport);
            self.openings.remove(&table);
        }
    }
}

fn conclude(callers: &[Caller], outcome: Outcome, transport: &dyn Transport) {
    let address = |(caller, (reply, bytes)): (&Caller, _)| {
        (caller.rank, ToWorker::Reply { call: caller.call, reply, bytes })
    };
    transport
        .conclude(outcome.movement, callers.iter().zip(outcome.replies).map(address).collect());
}

impl Rules for Coordinator {
    type Message = ToCoordinator;

    fn receive(&mut self, message: ToCoordinator, transport: &dyn Transport) {
        match message {
            ToCoordinator::Join(join) => self.join(join, transport),
            ToCoordinator::Created { table, allocated } => {
                self.created(table, allocated, transport)
            }
            ToCoordinator::GiveUp(id) => self.report_mismatch(id, transport),
        }
    }

    fn work(message: &ToCoordinator) -> usize {
        match message {
            ToCoordinator::Join(join) => join.work,
            _ => 0,
        }
    }
}
