//! The rules of the coordinator: meetings are matched by number, and end when all have come.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::keeper::Keeper;
use super::meeting::Meeting;
use super::outcome::{Agreed, Outcome};
use crate::error::Result;
use crate::protocol::{
    Caller, Detail, Envelope, Join, MeetingId, NewShard, Part, Reply, Route, Rules, ShardId,
    Signature, ToCoordinator, ToShard, ToWorker, Transport, Verb, World, WorldId,
};
use crate::settings::{Nanos, Scale, Settings, TableSpec};

/// How long to wait for the rest of a mismatched meeting, so as to name them all.
const PATIENCE: Nanos = 500_000_000;

pub(crate) struct Coordinator {
    /// Whether replies are kept or serialised, so that workers need no copy of their own.
    shares: bool,
    scale: Scale,
    keeps_timeline: bool,
    registry: Registry,
    meetings: FxHashMap<MeetingId, Meeting>,
    /// The meeting whose mismatch will end the run.
    mismatched: Option<MeetingId>,
    preparing: FxHashMap<MeetingId, Preparing>,
    keeper: Keeper,
}

/// What the run has made so far.
pub(super) struct Registry {
    pub worlds: BTreeMap<WorldId, World>,
    /// By the meeting that opened each.
    pub tables: BTreeMap<MeetingId, Arc<TableSpec>>,
}

/// A meeting that all have joined, and that ends when some shards and workers say they are ready.
struct Preparing {
    callers: Vec<Caller>,
    outcome: Outcome,
    missing: usize,
}

impl Coordinator {
    /// Fails if the checkpoint directory cannot be used.
    pub fn new(settings: &Settings) -> Result<Coordinator> {
        let mut worlds = BTreeMap::new();
        worlds.insert(WorldId::WHOLE, World::Whole(settings.workers));
        Ok(Coordinator {
            shares: settings.has_crashes() || settings.process.is_some(),
            scale: settings.scale,
            keeps_timeline: settings.keeps_timeline(),
            registry: Registry { worlds, tables: BTreeMap::new() },
            meetings: FxHashMap::default(),
            mismatched: None,
            preparing: FxHashMap::default(),
            keeper: Keeper::new(settings.checkpoint_dir.as_deref())?,
        })
    }

    fn join(&mut self, join: Join, transport: &dyn Transport) -> Result<()> {
        let id = join.meeting;
        let world = &self.registry.worlds[&id.world];
        let meeting = self.meetings.entry(id).or_insert_with(|| Meeting::new(world));
        meeting.admit(join);
        let is_full = meeting.is_full();
        if is_full && !meeting.is_mismatched {
            let meeting = self.meetings.remove(&id).expect("it was just there");
            return self.hold(id, meeting, transport);
        }
        if meeting.is_mismatched && self.mismatched.is_none() {
            self.mismatched = Some(id);
            transport.suspect(meeting.mismatch(id.number));
            let give_up = Envelope::Coordinator(ToCoordinator::GiveUp(id));
            transport.set_timer(transport.now().saturating_add(PATIENCE), give_up);
        }
        if is_full && self.mismatched == Some(id) { self.give_up(id, transport) } else { Ok(()) }
    }

    fn give_up(&self, id: MeetingId, transport: &dyn Transport) -> Result<()> {
        let error = self.meetings[&id].mismatch(id.number);
        transport.suspect(error.clone());
        Err(error)
    }

    /// Carries out a collective on which all members agree.
    fn hold(&mut self, id: MeetingId, meeting: Meeting, transport: &dyn Transport) -> Result<()> {
        let (call, callers, parts) = meeting.into_agreed();
        let agreed = Agreed {
            call: &call,
            world: &self.registry.worlds[&id.world],
            shares: self.shares,
            scale: self.scale,
        };
        let (outcome, missing) = match (call.verb, &call.detail) {
            (Verb::Checkpoint, _) => {
                self.keeper.save(id, &call, parts, &self.registry, transport)?
            }
            (Verb::LoadCheckpoint, _) => self
                .keeper
                .load(id, &self.registry, transport)
                .map_err(|error| call.blame(error))?,
            (_, Detail::Settings(spec)) => {
                let outcome = agreed.same_for_all(Reply::Done);
                (outcome, self.open(id, &call, spec, &parts[0], transport)?)
            }
            _ => (agreed.outcome(parts)?, 0),
        };
        for (reply, _) in outcome.replies.iter().filter(|_| call.verb == Verb::Split) {
            if let Reply::World(world) = reply {
                self.registry.worlds.insert(world.id(), world.clone());
            }
        }
        let meeting = Preparing { callers, outcome, missing };
        if missing == 0 {
            meeting.conclude(transport);
        } else {
            self.preparing.insert(id, meeting);
        }
        Ok(())
    }

    /// Creates a table's shards. Returns the number of answers to wait for.
    fn open(
        &mut self,
        table: MeetingId,
        call: &Signature,
        spec: &Arc<TableSpec>,
        init: &Part,
        transport: &dyn Transport,
    ) -> Result<usize> {
        let world = &self.registry.worlds[&table.world];
        for index in 0..spec.shard_count() {
            let values = if let Part::Data(values) = init {
                Some(values.slice(spec.cells_of(index)))
            } else {
                None
            };
            let new = NewShard {
                spec: TableSpec::clone(spec),
                workers: world.size(),
                values,
                keeps_timeline: self.keeps_timeline,
            };
            transport.post(
                Envelope::Shard(ShardId { table, index }, ToShard::Create(Box::new(new))),
                Route::Direct,
            );
        }
        self.registry.tables.insert(table, spec.clone());
        let restored = self
            .keeper
            .restore_late(table, spec, world, transport)
            .map_err(|error| call.blame(error))?;
        Ok(spec.shard_count() + restored)
    }

    /// The allocator has refused a shard, so the table is not opened.
    fn refuse(&mut self, table: MeetingId) {
        if let (Some(spec), Some(opening)) =
            (self.registry.tables.remove(&table), self.preparing.get_mut(&table))
        {
            opening
                .outcome
                .replies
                .fill((Reply::Refused(spec.too_large("the allocator refused it")), 0));
        }
    }

    fn ready(&mut self, id: MeetingId, transport: &dyn Transport) -> Result<()> {
        let meeting =
            self.preparing.get_mut(&id).expect("only a meeting in preparation is answered");
        meeting.missing -= 1;
        if meeting.missing == 0 {
            self.keeper.write_if_due(id, &self.registry)?;
            self.preparing.remove(&id).into_iter().for_each(|meeting| meeting.conclude(transport));
        }
        Ok(())
    }

    fn handle(&mut self, message: ToCoordinator, transport: &dyn Transport) -> Result<()> {
        let meeting = match message {
            ToCoordinator::Join(join) => return self.join(join, transport),
            ToCoordinator::GiveUp(id) => return self.give_up(id, transport),
            ToCoordinator::Ready(id) => id,
            ToCoordinator::NotAllocated(table) => {
                self.refuse(table);
                table
            }
            ToCoordinator::OfShard(shard, snapshot) => self.keeper.add_shard(shard, *snapshot),
            ToCoordinator::OfWorker(rank, snapshot) => self.keeper.add_worker(rank, *snapshot),
        };
        self.ready(meeting, transport)
    }
}

impl Preparing {
    fn conclude(self, transport: &dyn Transport) {
        let Outcome { movement, replies } = self.outcome;
        let address = |(caller, (reply, bytes)): (Caller, _)| {
            (caller.rank, ToWorker::Reply { call: caller.call, reply, bytes })
        };
        transport.conclude(movement, self.callers.into_iter().zip(replies).map(address).collect());
    }
}

impl Rules for Coordinator {
    type Message = ToCoordinator;

    fn receive(&mut self, message: ToCoordinator, transport: &dyn Transport) {
        if let Err(error) = self.handle(message, transport) {
            transport.fail(error);
        }
    }

    fn work(message: &ToCoordinator) -> usize {
        match message {
            ToCoordinator::Join(join) => join.work,
            _ => 0,
        }
    }
}
