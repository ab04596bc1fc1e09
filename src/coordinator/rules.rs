//! The rules of the coordinator: meetings are matched by number, and end when all have come.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::checkpoints::{Checkpointer, OpenTables};
use super::gathering::Gathering;
use super::meeting::{Groups, Meeting};
use super::members::Members;
use crate::collective::{LineOrder, Received, Resolver};
use crate::error::Result;
use crate::payload::Data;
use crate::protocol::{
    Address, Caller, Contribution, Duty, Effect, Envelope, Join, MeetingId, Membership, NewShard,
    Outbox, Reply, Route, Rules, ShardId, Signature, TableId, Timer, ToCoordinator, ToWorker, Verb,
    When, World, WorldId,
};
use crate::settings::{FiniteCheck, Nanos, Settings, TableSpec};

/// How long to wait for the rest of a mismatched meeting, so as to name them all.
const LATECOMERS_TIME: Nanos = 500_000_000;

pub(crate) struct Coordinator {
    pub(super) settings: Arc<Settings>,
    pub(super) gathering: Gathering,
    /// The one of those whose mismatch will end the run.
    pub(super) mismatched: Option<MeetingId>,
    /// The meetings that all have joined, and that wait for shards, workers or the storage.
    preparing: FxHashMap<MeetingId, Preparing>,
    pub(super) groups: Groups,
    pub(super) members: Members,
    /// Loads without a meeting, while the first load of the run is under way.
    waiting_loads: Vec<(Caller, Verb)>,
    line_order: LineOrder,
    pub(super) tables: OpenTables,
    pub(super) checkpoints: Checkpointer,
}

struct Preparing {
    meeting: Meeting,
    replies: Vec<Received>,
    /// The answers that it still waits for.
    missing: usize,
}

impl Coordinator {
    pub fn new(settings: &Arc<Settings>) -> Coordinator {
        Coordinator {
            settings: settings.clone(),
            groups: Groups::default(),
            members: Members::new(settings.workers),
            waiting_loads: Vec::new(),
            line_order: LineOrder::default(),
            gathering: Gathering::default(),
            mismatched: None,
            preparing: FxHashMap::default(),
            tables: OpenTables::new(),
            checkpoints: Checkpointer::new(settings),
        }
    }

    /// The run is over.
    pub fn finish(mut self, out: &mut Outbox) {
        out.extend(self.checkpoints.check_for_renaming().err().map(Effect::Fail));
    }

    #[inline]
    fn join(&mut self, now: Nanos, join: Box<Join>, out: &mut Outbox) -> Result<()> {
        let verb = join.signature.verb;
        if verb == Verb::Regroup {
            self.members.wait(*join);
            return self.on_change_of_members(now, out);
        }
        // A loss ends the meetings that it breaks, so one that is gathering is whole.
        if self.members.has_lost_any()
            && (verb == Verb::Group || self.gathering.get(join.meeting()).is_none())
            && let Some(lost) = self.members.lost_to(&join.world)
        {
            self.refuse(join.caller(), &join.signature, lost, out);
            return Ok(());
        }
        let id = match verb {
            Verb::Group => self.groups.meeting_of(&join, &self.gathering),
            _ => join.meeting(),
        };
        self.gather(id, join, out)
    }

    /// If the run has not loaded yet, the first to ask has the tables and messages restored for all.
    pub(super) fn load_alone(&mut self, caller: Caller, call: &Signature, out: &mut Outbox) {
        self.waiting_loads.push((caller, call.verb));
        if !self.checkpoints.is_set_up_over {
            let id = MeetingId { world: WorldId::LOADING, number: 0 };
            let meeting = Meeting::unattended(World::new(id.world, &[]), call);
            let missing = self.checkpoints.begin_load(id, out);
            self.prepare(id, Preparing { meeting, replies: Vec::new(), missing }, out);
        }
        self.answer_loads(out);
    }

    fn answer_loads(&mut self, out: &mut Outbox) {
        let is_loading = |preparing: &Preparing| preparing.meeting.call().verb.loads();
        if !self.waiting_loads.is_empty() && !self.preparing.values().any(is_loading) {
            for (caller, verb) in self.waiting_loads.drain(..) {
                let saved = self.checkpoints.newest.after_loss(caller.worker, verb);
                out.push(Effect::reply(caller, Reply::Saved(saved)));
            }
        }
    }

    #[inline]
    pub(super) fn gather(
        &mut self,
        id: MeetingId,
        join: Box<Join>,
        out: &mut Outbox,
    ) -> Result<()> {
        let meeting = self.gathering.get_or_begin(id, &join.world);
        meeting.admit(join, self.settings.checks_call_lines);
        let is_full = meeting.is_full();
        if is_full && !meeting.is_mismatched {
            let meeting = self.gathering.remove(id).expect("it was just there");
            return self.carry_out(id, meeting, out);
        }
        if meeting.is_mismatched && self.mismatched.is_none() {
            self.mismatched = Some(id);
            out.push(Effect::Suspect(meeting.mismatch(id.number)));
            out.push(Effect::SetTimer(Timer::GiveUp(id), When::After(LATECOMERS_TIME)));
        }
        if is_full && self.mismatched == Some(id) { self.give_up(id, out) } else { Ok(()) }
    }

    fn give_up(&self, id: MeetingId, out: &mut Outbox) -> Result<()> {
        let error = self.gathering[id].mismatch(id.number);
        out.push(Effect::Suspect(error.clone()));
        Err(error)
    }

    /// All have come, with the same call.
    fn carry_out(&mut self, id: MeetingId, mut meeting: Meeting, out: &mut Outbox) -> Result<()> {
        meeting.check_order(&mut self.line_order)?;
        let brought = std::mem::take(&mut meeting.brought).into_vec();
        let (call, world) = (meeting.call(), &meeting.world);
        let members_of = |world: World| {
            let member = |rank| (Reply::World(Membership::new(world.clone(), rank)), 0);
            Vec::from_iter((0..world.size()).map(member))
        };
        let (replies, missing) = match call.verb.duty() {
            None => {
                let resolver = Resolver::new(call, world, 0..world.size(), &self.settings);
                let (replies, bytes) = resolver.resolve(brought)?;
                self.checkpoints.note_new_worlds(&replies);
                out.push(meeting.conclude(replies, bytes));
                return Ok(());
            }
            Some(Duty::Group) => {
                self.groups.on_end(id, world);
                let (_, split) = brought[0].choice();
                (members_of(world.with_id(WorldId { leader: world.member(0).0, split })), 0)
            }
            Some(Duty::Regroup) => (members_of(world.clone()), 0),
            Some(Duty::Open) => {
                let Contribution::Table { spec, init } = &brought[0] else {
                    unreachable!("an open brings a table")
                };
                let missing = self.open(id, world, spec, init.as_ref(), out);
                (meeting.all_get(Reply::Done), missing.map_err(|error| call.blame(error))?)
            }
            Some(Duty::Save) => {
                self.checkpoints.is_after_loss = self.members.has_lost_any();
                let missing = self.checkpoints.save(id, &meeting, brought, &self.tables, out)?;
                (self.checkpoints.hand_out(world, Verb::Checkpoint), missing)
            }
            Some(Duty::Load) => {
                (meeting.all_get(Reply::Saved(None)), self.checkpoints.begin_load(id, out))
            }
        };
        self.checkpoints.note_new_worlds(&replies);
        self.prepare(id, Preparing { meeting, replies, missing }, out);
        Ok(())
    }

    /// Concludes the meeting, unless it waits for answers.
    fn prepare(&mut self, id: MeetingId, preparing: Preparing, out: &mut Outbox) {
        if preparing.missing > 0 {
            self.preparing.insert(id, preparing);
            return;
        }
        if self.settings.regroups()
            && let Some((spec, world)) = self.tables.get(&id).filter(|_| !id.world.is_split())
        {
            for worker in world.members() {
                out.push(Effect::to_worker(worker, ToWorker::TableOpened(id, spec.clone())));
            }
        }
        if !preparing.replies.is_empty() {
            out.push(preparing.meeting.conclude(preparing.replies, 0));
        }
    }

    /// Creates a table's shards, and restores them if the table is stored. Returns the number of
    /// answers to wait for.
    fn open(
        &mut self,
        table: TableId,
        present: &World,
        spec: &Arc<TableSpec>,
        init: Option<&Data>,
        out: &mut Outbox,
    ) -> Result<usize> {
        let whole = World::whole(self.settings.workers);
        let world = if present.id.is_split() { present } else { &whole };
        let absent = (self.settings.regroups() || present.size() < world.size()).then(|| {
            let present = FxHashSet::from_iter(present.members());
            Vec::from_iter(world.members().filter(|member| !present.contains(member)))
        });
        for index in 0..spec.shard_count() {
            let new = Box::new(NewShard {
                spec: spec.clone(),
                world: world.clone(),
                absent: absent.clone(),
                values: init.map(|values| values.slice(spec.cells_of(index))),
                keeps_timeline: self.settings.keeps_timeline(),
                checks_finite: self.settings.finite_check != FiniteCheck::Off,
            });
            let envelope = Envelope::NewShard(ShardId { table, index }, new);
            out.push(Effect::Send(envelope, Route::Control));
        }
        self.tables.insert(table, (spec.clone(), world.clone()));
        Ok(spec.shard_count() + self.checkpoints.restore_table(table, spec, world, table, out)?)
    }

    /// One of the answers has come that a meeting in preparation waits for. `take_in` gets it first.
    fn on_answer(
        &mut self,
        id: MeetingId,
        out: &mut Outbox,
        take_in: impl FnOnce(&mut Self, &mut Preparing, &mut Outbox) -> Result<()>,
    ) -> Result<()> {
        let mut preparing = self.preparing.remove(&id).expect("the meeting is in preparation");
        take_in(self, &mut preparing, out)
            .map_err(|error| preparing.meeting.call().blame(error))?;
        preparing.missing -= 1;
        let is_last = preparing.missing == 0;
        self.prepare(id, preparing, out);
        if is_last {
            self.answer_loads(out);
        }
        Ok(())
    }

    #[inline]
    fn try_handle(&mut self, now: Nanos, message: ToCoordinator, out: &mut Outbox) -> Result<()> {
        match message {
            ToCoordinator::Join(join) => self.join(now, join, out),
            ToCoordinator::LoadAlone(join) => {
                self.load_alone(join.caller(), &join.signature, out);
                Ok(())
            }
            ToCoordinator::Finished(worker) => {
                self.members.finish(worker);
                self.on_change_of_members(now, out)
            }
            ToCoordinator::Lost(loss) => {
                self.on_loss(*loss, out);
                self.on_change_of_members(now, out)
            }
            ToCoordinator::GiveUp(id) => self.give_up(id, out),
            #[cfg(feature = "mpi")]
            ToCoordinator::Agreed(id) => {
                self.gathering.remove(id);
                Ok(())
            }
            ToCoordinator::Ready(id) => self.on_answer(id, out, |_, _, _| Ok(())),
            ToCoordinator::NotAllocated(id) => self.on_answer(id, out, |rules, preparing, _| {
                if let Some((spec, _)) = rules.tables.remove(&id) {
                    let refusal = Reply::Refused(spec.too_large("the allocator refused it"));
                    preparing.replies.fill((refusal, 0));
                }
                Ok(())
            }),
            // A checkpoint's one answer is the storage's, which comes after all snapshots.
            ToCoordinator::ShardSnapshot(shard, rows) => {
                self.checkpoints.add_shard(shard, *rows, &self.tables, out)
            }
            ToCoordinator::WorkerSnapshot(id, own) => {
                self.checkpoints.add_worker(id, *own, &self.tables, out)
            }
            ToCoordinator::Written(id, result) => self.on_answer(id, out, |rules, _, _| {
                if let Some(tensors) = result? {
                    rules.checkpoints.newest.tensors = tensors;
                }
                Ok(())
            }),
            ToCoordinator::Loaded(id, result) => {
                self.on_answer(id, out, |rules, preparing, out| {
                    if let Some(loaded) = result? {
                        let meeting = &preparing.meeting;
                        preparing.missing +=
                            rules.checkpoints.restore(*loaded, id, &rules.tables, out)?;
                        preparing.replies =
                            rules.checkpoints.hand_out(&meeting.world, meeting.call().verb);
                    }
                    Ok(())
                })
            }
        }
    }
}

impl Rules for Coordinator {
    type Message = ToCoordinator;

    fn address(&self) -> Address {
        Address::Coordinator
    }

    fn needs_time(&self) -> bool {
        self.settings.has_crashes()
    }

    #[inline]
    fn handle(&mut self, now: Nanos, message: ToCoordinator, out: &mut Outbox) {
        if let Err(error) = self.try_handle(now, message, out) {
            out.push(Effect::Fail(error));
        }
    }

    fn work(message: &ToCoordinator) -> usize {
        if let ToCoordinator::Join(join) = message { join.work() } else { 0 }
    }
}
