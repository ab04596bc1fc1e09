//! The rules of the coordinator: meetings are matched by number, and end when all have come.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::checkpoints::{Checkpoints, OpenTables};
use super::groups::Groups;
use super::line_order::LineOrder;
use super::meeting::{Agreed, Meeting};
use super::outcome::{Outcome, Resolver};
use crate::error::Result;
use crate::payload::Data;
use crate::protocol::{
    Address, CallId, Collective, Effect, Envelope, Join, MeetingId, NewShard, Outbox, Reply, Route,
    Rules, ShardId, Signature, TableId, Timer, ToCoordinator, ToWorker, When, World,
};
use crate::settings::{Nanos, Settings, TableSpec};

/// How long to wait for the rest of a mismatched meeting, so as to name them all.
const LATECOMERS_TIME: Nanos = 500_000_000;

pub(crate) struct Coordinator {
    settings: Arc<Settings>,
    /// The meetings that some members have joined.
    gathering: FxHashMap<MeetingId, Meeting>,
    /// The one of those whose mismatch will end the run.
    mismatched: Option<MeetingId>,
    /// The meetings that all have joined, and that wait for shards, workers or the storage.
    preparing: FxHashMap<MeetingId, Preparing>,
    groups: Groups,
    line_order: LineOrder,
    tables: OpenTables,
    checkpoints: Checkpoints,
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
        self.checkpoints.warn_of_renaming(out);
    }

    #[inline]
    fn join(&mut self, join: Join, out: &mut Outbox) -> Result<()> {
        let id = match join.collective {
            Collective::Group { .. } => self.groups.meeting_of(&join, &self.gathering),
            _ => MeetingId { world: join.world.id, number: join.number },
        };
        let begin = || Meeting::new(join.world.clone(), self.settings.checks_call_lines);
        let meeting = self.gathering.entry(id).or_insert_with(begin);
        meeting.admit(join);
        let is_full = meeting.is_full();
        if is_full && !meeting.is_mismatched {
            let meeting = self.gathering.remove(&id).expect("it was just there");
            self.line_order.note(&meeting, out);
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

    fn carry_out(&mut self, id: MeetingId, agreed: Agreed, out: &mut Outbox) -> Result<()> {
        let Agreed { world, calls, signature, parts } = agreed;
        self.groups.on_end(id, &world);
        let (outcome, missing) = match &parts[0] {
            Collective::Checkpoint { .. } => {
                self.checkpoints.save(id, &signature, parts, &self.tables, out)?
            }
            Collective::LoadCheckpoint => self.checkpoints.begin_load(id, &world, out),
            Collective::Open { spec, init } => {
                let missing = self.open(id, &world, spec, init.as_ref(), out);
                (
                    Outcome::same_for_all(&world, Reply::Done),
                    missing.map_err(|error| signature.blame(error))?,
                )
            }
            _ => {
                // Replies that are kept for a replay, or serialised, need not be each worker's own.
                let shares_results = self.settings.has_crashes() || self.settings.process.is_some();
                let scale = signature.scale(self.settings.scale);
                let outcome = Resolver { call: &signature, world: &world, shares_results, scale }
                    .resolve(parts)?;
                self.checkpoints.note_new_worlds(&outcome);
                (outcome, 0)
            }
        };
        let meeting = Preparing { world, calls, signature, outcome, missing };
        if missing == 0 {
            meeting.conclude(out);
        } else {
            self.preparing.insert(id, meeting);
        }
        Ok(())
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
        for index in 0..spec.shard_count() {
            let values = init.map(|values| values.slice(spec.cells_of(index)));
            let new = Box::new(NewShard {
                spec: spec.clone(),
                world: world.clone(),
                values,
                keeps_timeline: self.settings.keeps_timeline(),
                checks_finite: self.settings.checks_finite,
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
    fn try_handle(&mut self, message: ToCoordinator, out: &mut Outbox) -> Result<()> {
        let id = match message {
            ToCoordinator::Join(join) => return self.join(join, out),
            ToCoordinator::GiveUp(id) => return self.give_up(id, out),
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
                result.map_err(|error| self.preparing(id).signature.blame(error))?;
                id
            }
            ToCoordinator::Loaded(id, Ok(None)) => id,
            ToCoordinator::Loaded(id, loaded) => {
                let restored = loaded.and_then(|loaded| {
                    self.checkpoints.restore(
                        *loaded.expect("`None` is handled above"),
                        id,
                        &self.tables,
                        out,
                    )
                });
                let meeting = self.preparing(id);
                let (outcome, missing) =
                    restored.map_err(|error| meeting.signature.blame(error))?;
                meeting.outcome = outcome;
                meeting.missing += missing;
                id
            }
        };
        self.preparing(id).missing -= 1;
        if self.preparing(id).missing == 0 {
            self.preparing.remove(&id).into_iter().for_each(|meeting| meeting.conclude(out));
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

    #[inline]
    fn handle(&mut self, _: Nanos, message: ToCoordinator, out: &mut Outbox) {
        if let Err(error) = self.try_handle(message, out) {
            out.push(Effect::Fail(error));
        }
    }

    fn work(message: &ToCoordinator) -> usize {
        if let ToCoordinator::Join(join) = message { join.work() } else { 0 }
    }
}
