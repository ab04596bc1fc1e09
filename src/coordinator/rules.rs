//! The rules of the coordinator: meetings are matched by number, and end when all have come.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::checkpoints::{Checkpoints, OpenTables};
use super::groups::Groups;
use super::line_order::LineOrder;
use super::meeting::{Agreed, Meeting};
use super::members::Members;
use super::outcome::{Outcome, Resolver};
use crate::error::Result;
use crate::payload::Data;
use crate::protocol::{
    Address, CallId, Caller, Collective, Effect, Envelope, Join, MeetingId, NewShard, Outbox,
    Reply, Route, Rules, ShardId, Signature, TableId, Timer, ToCoordinator, ToWorker, Verb, When,
    World, WorldId,
};
use crate::settings::{FiniteCheck, Nanos, Settings, TableSpec};

/// How long to wait for the rest of a mismatched meeting, so as to name them all.
const LATECOMERS_TIME: Nanos = 500_000_000;

pub(crate) struct Coordinator {
    pub(super) settings: Arc<Settings>,
    /// The meetings that some members have joined.
    pub(super) gathering: FxHashMap<MeetingId, Meeting>,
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
    pub(super) checkpoints: Checkpoints,
}

struct Preparing {
    world: World,
    calls: Vec<CallId>,
    signature: Signature,
    outcome: Outcome,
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
            gathering: FxHashMap::default(),
            mismatched: None,
            preparing: FxHashMap::default(),
            tables: OpenTables::new(),
            checkpoints: Checkpoints::new(settings),
        }
    }

    /// The run is over.
    pub fn finish(mut self, out: &mut Outbox) {
        out.extend(self.checkpoints.check_for_renaming().err().map(Effect::Fail));
    }

    #[inline]
    fn join(&mut self, now: Nanos, join: Box<Join>, out: &mut Outbox) -> Result<()> {
        let id = MeetingId { world: join.world.id, number: join.number };
        let is_group = match join.collective {
            Collective::Regroup(_) => {
                self.members.wait(*join);
                return self.on_change_of_members(now, out);
            }
            Collective::LoadAlone => {
                self.load_alone(join.caller(), &join.signature, out);
                return Ok(());
            }
            ref other => matches!(other, Collective::Group { .. }),
        };
        // A loss ends the meetings that it breaks, so one that is gathering is whole.
        if self.members.has_lost_any()
            && (is_group || !self.gathering.contains_key(&id))
            && let Some(lost) = self.members.lost_to(&join.world)
        {
            self.refuse(join.caller(), &join.signature, lost, out);
            return Ok(());
        }
        let id = if is_group { self.groups.meeting_of(&join, &self.gathering) } else { id };
        self.gather(id, join, out)
    }

    /// If the run has not loaded yet, the first to ask has the tables and messages restored for all.
    pub(super) fn load_alone(&mut self, caller: Caller, call: &Signature, out: &mut Outbox) {
        self.waiting_loads.push((caller, call.verb));
        if !self.checkpoints.is_set_up_over {
            let id = MeetingId { world: WorldId::LOADING, number: 0 };
            let (world, calls, signature) = (World::new(id.world, &[]), Vec::new(), call.clone());
            let (outcome, missing) = self.checkpoints.begin_load(id, &world, out);
            self.prepare(id, Preparing { world, calls, signature, outcome, missing }, out);
        }
        self.answer_loads(out);
    }

    fn answer_loads(&mut self, out: &mut Outbox) {
        if !self.waiting_loads.is_empty()
            && !self.preparing.values().any(|meeting| meeting.signature.verb.loads())
        {
            for (caller, verb) in self.waiting_loads.drain(..) {
                out.push(Effect::reply(
                    caller,
                    Reply::Saved(self.checkpoints.newest.after_loss(caller.worker, verb)),
                ));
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
        let begin = || Meeting::new(join.world.clone(), self.settings.checks_call_lines);
        let meeting = self.gathering.entry(id).or_insert_with(begin);
        meeting.admit(join);
        let is_full = meeting.is_full();
        if is_full && !meeting.is_mismatched {
            let meeting = self.gathering.remove(&id).expect("it was just there");
            meeting.check_order(&mut self.line_order)?;
            return self.carry_out(id, meeting.into_agreed(), out);
        }
        if meeting.is_mismatched && self.mismatched.is_none() {
            self.mismatched = Some(id);
            out.push(Effect::Suspect(meeting.mismatch(id.number)));
            out.push(Effect::SetTimer(Timer::GiveUp(id), When::After(LATECOMERS_TIME)));
        }
        if is_full && self.mismatched == Some(id) { self.give_up(id, out) } else { Ok(()) }
    }

    fn give_up(&self, id: MeetingId, out: &mut Outbox) -> Result<()> {
        let error = self.gathering[&id].mismatch(id.number);
        out.push(Effect::Suspect(error.clone()));
        Err(error)
    }

    fn carry_out(&mut self, id: MeetingId, mut agreed: Agreed, out: &mut Outbox) -> Result<()> {
        self.groups.on_end(id, &agreed.world);
        let Agreed { world, signature, parts, .. } = &mut agreed;
        let (outcome, missing) = match &parts[0] {
            Collective::Checkpoint(_) => self.checkpoints.save(
                id,
                &mut agreed,
                self.members.has_lost_any(),
                &self.tables,
                out,
            )?,
            Collective::LoadCheckpoint => self.checkpoints.begin_load(id, world, out),
            Collective::Open { spec, init } => {
                let missing = self.open(id, world, spec, init.as_ref(), out);
                (
                    Outcome::same_for_all(world, Reply::Done),
                    missing.map_err(|error| signature.blame(error))?,
                )
            }
            _ => {
                // Replies that are kept for a replay need not be each worker's own.
                let shares_results = self.settings.replays();
                let scale = signature.scale(self.settings.scale);
                // The workers look at their own results if all must be finite.
                let checks_overflow = self.settings.finite_check == FiniteCheck::Overflows;
                let outcome =
                    Resolver { call: signature, world, shares_results, scale, checks_overflow }
                        .resolve(std::mem::take(parts))?;
                self.checkpoints.note_new_worlds(&outcome);
                (outcome, 0)
            }
        };
        let Agreed { world, calls, signature, .. } = agreed;
        self.prepare(id, Preparing { world, calls, signature, outcome, missing }, out);
        Ok(())
    }

    /// Concludes the meeting, unless it waits for answers.
    #[inline]
    fn prepare(&mut self, id: MeetingId, meeting: Preparing, out: &mut Outbox) {
        if meeting.missing > 0 {
            self.preparing.insert(id, meeting);
            return;
        }
        if self.settings.regroups()
            && let Some((spec, world)) = self.tables.get(&id).filter(|_| !id.world.is_split())
        {
            let opened =
                |worker| Effect::to_worker(worker, ToWorker::TableOpened(id, spec.clone()));
            out.extend(world.members().map(opened));
        }
        if !meeting.calls.is_empty() {
            meeting.conclude(out);
        }
    }

    /// Creates a table's shards, and restores them if the table is stored. Returns the number of
    /// answers to wait for.
    fn open(
        &mut self,
        table: TableId,
        world: &World,
        spec: &Arc<TableSpec>,
        init: Option<&Data>,
        out: &mut Outbox,
    ) -> Result<usize> {
        let present = world;
        let world =
            &if world.id.is_split() { world.clone() } else { World::whole(self.settings.workers) };
        let absent = (self.settings.regroups() || present.size() < world.size()).then(|| {
            let present = FxHashSet::from_iter(present.members());
            Vec::from_iter(world.members().filter(|member| !present.contains(member)))
        });
        for index in 0..spec.shard_count() {
            let values = init.map(|values| values.slice(spec.cells_of(index)));
            let new = Box::new(NewShard {
                spec: spec.clone(),
                world: world.clone(),
                absent: absent.clone(),
                values,
                keeps_timeline: self.settings.keeps_timeline(),
                checks_finite: self.settings.finite_check != FiniteCheck::Off,
            });
            out.push(Effect::Send(
                Envelope::NewShard(ShardId { table, index }, new),
                Route::Control,
            ));
        }
        self.tables.insert(table, (spec.clone(), world.clone()));
        Ok(spec.shard_count() + self.checkpoints.restore_table(table, spec, world, table, out)?)
    }

    fn preparing(&mut self, id: MeetingId) -> &mut Preparing {
        self.preparing.get_mut(&id).expect("only a meeting in preparation is answered")
    }

    /// Takes in an answer that a meeting in preparation waits for, or any other message.
    #[inline]
    fn try_handle(&mut self, now: Nanos, message: ToCoordinator, out: &mut Outbox) -> Result<()> {
        let id = match message {
            ToCoordinator::Join(join) => return self.join(now, join, out),
            ToCoordinator::Finished(worker) => {
                self.members.finish(worker);
                return self.on_change_of_members(now, out);
            }
            ToCoordinator::Lost(loss) => {
                self.on_loss(*loss, out);
                return self.on_change_of_members(now, out);
            }
            ToCoordinator::GiveUp(id) => return self.give_up(id, out),
            #[cfg(feature = "mpi")]
            ToCoordinator::Agreed(id) => {
                self.gathering.remove(&id);
                return Ok(());
            }
            ToCoordinator::Ready(id) => id,
            ToCoordinator::NotAllocated(table) => {
                if let Some((spec, _)) = self.tables.remove(&table) {
                    let refusal = Reply::Refused(spec.too_large("the allocator refused it"));
                    self.preparing(table).outcome.replies.fill((refusal, 0));
                }
                table
            }
            // A checkpoint's one answer is the storage's, which comes after all snapshots.
            ToCoordinator::ShardSnapshot(shard, rows) => {
                return self.checkpoints.add_shard(shard, *rows, &self.tables, out);
            }
            ToCoordinator::WorkerSnapshot(id, own) => {
                return self.checkpoints.add_worker(id, *own, &self.tables, out);
            }
            ToCoordinator::Written(id, result) => {
                let in_file = result.map_err(|error| self.preparing(id).signature.blame(error))?;
                if let Some(tensors) = in_file {
                    self.checkpoints.newest.tensors = tensors;
                }
                id
            }
            ToCoordinator::Loaded(id, Ok(None)) => id,
            ToCoordinator::Loaded(id, loaded) => {
                let meeting = self.preparing.get_mut(&id).expect("a load is in preparation");
                let load = (id, &meeting.world, meeting.signature.verb);
                let restored = loaded.and_then(|loaded| {
                    let loaded = loaded.expect("`None` is handled above");
                    self.checkpoints.restore(*loaded, load, &self.tables, out)
                });
                let (outcome, missing) =
                    restored.map_err(|error| meeting.signature.blame(error))?;
                meeting.outcome = outcome;
                meeting.missing += missing;
                id
            }
        };
        self.preparing(id).missing -= 1;
        if self.preparing(id).missing == 0 {
            self.preparing
                .remove(&id)
                .into_iter()
                .for_each(|meeting| self.prepare(id, meeting, out));
            self.answer_loads(out);
        }
        Ok(())
    }
}

impl Preparing {
    fn conclude(self, out: &mut Outbox) {
        let Outcome { traffic, replies } = self.outcome;
        assert_eq!(replies.len(), self.calls.len(), "every member gets a reply");
        let messages = self
            .calls
            .into_iter()
            .zip(replies)
            .map(|(call, (reply, bytes))| ToWorker::Reply { call, reply, bytes });
        out.push(Effect::Conclude(traffic, self.world.members().zip(messages).collect()));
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
