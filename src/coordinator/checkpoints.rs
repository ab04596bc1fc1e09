//! The coordinator's part in checkpoints: it gathers one for the storage, and hands one out again.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::meeting::Agreed;
use super::newest::Newest;
use super::outcome::Outcome;
use super::resizing;
use super::tensors::Brought;
use crate::diagnosis;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    Checkpoint, Clock, Collective, Effect, Envelope, Loaded, MeetingId, Outbox, PeerMessage, Reply,
    Route, RowsSnapshot, ShardId, Signature, StoredTable, StoredWorker, TableId, ToShard, ToWorker,
    TrainerState, Verb, WorkerId, WorkerSnapshot, World, WorldId,
};
use crate::settings::{Settings, TableSpec};

/// The run's tables, each with its world, which for a shared table is that of all workers.
pub(super) type OpenTables = BTreeMap<TableId, (Arc<TableSpec>, World)>;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// Without a storage, a checkpoint keeps the trainers' states alone.
    has_storage: bool,
    allows_resize: bool,
    allows_new_tables: bool,
    /// Whether a checkpoint is an error, since a failure would end the job and all that it holds.
    lacks_directory: bool,
    workers: usize,
    pub newest: Newest,
    /// The worlds that were made before the first load, which a later run will make again.
    set_up_worlds: BTreeMap<WorldId, World>,
    pub is_set_up_over: bool,
    /// The file that the run has resumed from.
    source: String,
    /// The tables of that file that this run has not opened.
    unopened: BTreeMap<(WorldId, Arc<str>), StoredTable>,
    /// Tables that this run has opened and that file does not have, since the last checkpoint.
    not_stored: Vec<Arc<str>>,
    has_warned_of_messages: bool,
    collecting: Option<Collecting>,
}

/// A checkpoint whose snapshots are coming in.
struct Collecting {
    meeting: MeetingId,
    call: Signature,
    writers: World,
    /// Whether a worker has been lost, so that the run may hold messages that nobody will receive.
    is_after_loss: bool,
    checkpoint: Checkpoint,
    shards: BTreeMap<ShardId, RowsSnapshot>,
    clocks: BTreeMap<(TableId, WorkerId), Clock>,
    missing: usize,
}

impl Checkpoints {
    pub fn new(settings: &Settings) -> Checkpoints {
        let set_up_worlds = BTreeMap::from([(WorldId::WHOLE, World::whole(settings.workers))]);
        Checkpoints {
            has_storage: settings.stores_checkpoints(),
            allows_resize: settings.allows_resize,
            allows_new_tables: settings.allows_new_tables,
            lacks_directory: settings.process.is_some()
                && settings.checkpoint_dir.is_none()
                && !settings.allows_unstored_checkpoints,
            workers: settings.workers,
            newest: Newest::new(settings),
            set_up_worlds,
            ..Checkpoints::default()
        }
    }

    pub fn note_new_worlds(&mut self, outcome: &Outcome) {
        if self.has_storage && !self.is_set_up_over {
            for (reply, _) in &outcome.replies {
                if let Reply::World(member) = reply
                    && member.world.id.is_split()
                {
                    self.set_up_worlds.insert(member.world.id, member.world.clone());
                }
            }
        }
    }

    /// All have come to a `checkpoint`. Returns its outcome, and how many answers that waits for.
    pub fn save(
        &mut self,
        meeting: MeetingId,
        Agreed { world, signature: call, parts, .. }: &mut Agreed,
        is_after_loss: bool,
        tables: &OpenTables,
        out: &mut Outbox,
    ) -> Result<(Outcome, usize)> {
        if self.lacks_directory {
            return Err(diagnosis::checkpoint_not_stored(call));
        }
        let states = parts.drain(..).filter_map(|part| match part {
            Collective::Checkpoint(state) => {
                let TrainerState { global, local, tensors } = *state;
                Some((global, StoredWorker { local, messages: Vec::new() }, tensors))
            }
            _ => None,
        });
        let (globals, workers, tensors): (Vec<_>, Vec<_>, Vec<_>) = states.collect();
        let states = Vec::from_iter(
            world.members().zip(&globals).map(|(id, global)| (id.index(), global.bytes())),
        );
        if states.iter().any(|state| state.1 != states[0].1) {
            return Err(diagnosis::globals_differ(call, &states));
        }
        let brought = Brought(world.members().map(|id| id.index()).zip(tensors).collect());
        brought.check_forms(call)?;
        if let Some(cause) = brought.divergence(call) {
            out.push(Effect::Diagnose(cause));
            // The run ends while the meeting still waits.
            return Ok((Outcome::same_for_all(world, Reply::Done), 1));
        }
        self.check_for_renaming().map_err(|error| call.blame(error))?;
        let tensors = brought.combine();
        let (version, global) = (self.newest.version + 1, globals[0].clone());
        let checkpoint = Checkpoint {
            version,
            global,
            workers,
            worlds: Vec::new(),
            tables: Vec::new(),
            tensors,
        };
        self.newest.replace(&checkpoint, Some(world), self.workers);
        let outcome = self.hand_out(world, Verb::Checkpoint);
        if !self.has_storage {
            return Ok((outcome, 0));
        }
        let workers = world.members().map(|member| Envelope::Worker(member, ToWorker::Snapshot));
        let shards = tables.iter().flat_map(|(&table, (spec, _))| {
            (0..spec.shard_count())
                .map(move |index| Envelope::Shard(ShardId { table, index }, ToShard::Snapshot))
        });
        let missing = send_all(workers.chain(shards), out);
        let (call, (shards, clocks)) = (call.clone(), Default::default());
        let earlier = self.collecting.replace(Collecting {
            meeting,
            call,
            writers: world.clone(),
            is_after_loss,
            checkpoint,
            shards,
            clocks,
            missing,
        });
        assert!(earlier.is_none(), "workers take one checkpoint at a time");
        Ok((outcome, 1))
    }

    fn collecting(&mut self) -> &mut Collecting {
        self.collecting.as_mut().expect("only a checkpoint asks for snapshots")
    }

    pub fn add_shard(
        &mut self,
        shard: ShardId,
        rows: RowsSnapshot,
        tables: &OpenTables,
        out: &mut Outbox,
    ) -> Result<()> {
        self.collecting().shards.insert(shard, rows);
        self.on_snapshot(tables, out)
    }

    pub fn add_worker(
        &mut self,
        worker: WorkerId,
        own: WorkerSnapshot,
        tables: &OpenTables,
        out: &mut Outbox,
    ) -> Result<()> {
        let collecting = self.collecting();
        if let Some(messages) = own.messages.filter(|messages| !messages.is_empty()) {
            let rank = collecting.writers.members().position(|member| member == worker);
            collecting.checkpoint.workers[rank.expect("only writers are asked")].messages =
                messages;
        }
        collecting
            .clocks
            .extend(own.clocks.into_iter().map(|(table, clock)| ((table, worker), clock)));
        self.on_snapshot(tables, out)
    }

    /// With the last snapshot, the checkpoint goes to the storage.
    fn on_snapshot(&mut self, tables: &OpenTables, out: &mut Outbox) -> Result<()> {
        self.collecting().missing -= 1;
        let Some(collected) = self.collecting.take_if(|collecting| collecting.missing == 0) else {
            return Ok(());
        };
        let Collecting {
            meeting,
            call,
            writers,
            is_after_loss,
            mut checkpoint,
            shards,
            clocks,
            ..
        } = collected;
        let shards = Vec::from_iter(shards);
        for shards in shards.chunk_by(|a, b| a.0.table == b.0.table) {
            let id = shards[0].0.table;
            let (spec, world) = &tables[&id];
            if !self.set_up_worlds.contains_key(&world.id) {
                return Err(diagnosis::split_after_load(&call, &format!("table {:?}", spec.name)));
            }
            checkpoint.tables.push(StoredTable {
                world: world.id,
                spec: TableSpec::clone(spec),
                clocks: world
                    .members()
                    .map(|member| clocks.get(&(id, member)).copied().unwrap_or_default())
                    .collect(),
                parts: shards.iter().map(|(_, rows)| rows.clone()).collect(),
            });
        }
        let is_everybody = writers.size() == self.workers;
        if is_after_loss || !is_everybody {
            // No later run has the worlds that these were sent in.
            let is_kept = |message: &PeerMessage| {
                is_everybody && self.set_up_worlds.contains_key(&message.world)
            };
            let messages = checkpoint.workers.iter_mut().map(|worker| &mut worker.messages);
            let left_out: usize =
                messages.map(|own| own.extract_if(.., |message| !is_kept(message)).count()).sum();
            if left_out > 0 && !std::mem::replace(&mut self.has_warned_of_messages, true) {
                let messages = diagnosis::count(left_out, "unreceived message");
                out.push(Effect::Warn(format!(
                    "{call} leaves out {messages}, since the world has changed"
                )));
            }
        }
        let mut messages = checkpoint.workers.iter().flat_map(|worker| &worker.messages);
        if let Some(late) =
            messages.find(|message| !self.set_up_worlds.contains_key(&message.world))
        {
            let what = format!("the unreceived message from {}", late.site);
            return Err(diagnosis::split_after_load(&call, &what));
        }
        checkpoint.tables.extend(self.unopened.values().cloned());
        checkpoint.worlds = self.set_up_worlds.values().cloned().collect();
        if !is_everybody {
            resizing::renumber(&mut checkpoint, &writers).map_err(|what| {
                let why =
                    format!("{call} is made by fewer than all workers, and cannot store {what}");
                Error::new(ErrorKind::Checkpoint, why)
            })?;
        }
        out.push(Effect::WriteCheckpoint(meeting, Box::new(checkpoint)));
        Ok(())
    }

    /// All have come to the first `load_checkpoint`. Returns its outcome if there is nothing to
    /// load, and how many answers that waits for.
    pub fn begin_load(
        &mut self,
        meeting: MeetingId,
        world: &World,
        out: &mut Outbox,
    ) -> (Outcome, usize) {
        self.is_set_up_over = true;
        out.extend(self.has_storage.then_some(Effect::LoadCheckpoint(meeting)));
        (Outcome::same_for_all(world, Reply::Saved(None)), usize::from(self.has_storage))
    }

    /// The storage has found a checkpoint. Returns the load's outcome, and how many further answers
    /// that waits for.
    pub fn restore(
        &mut self,
        Loaded { mut checkpoint, source }: Loaded,
        (meeting, world, verb): (MeetingId, &World, Verb),
        tables: &OpenTables,
        out: &mut Outbox,
    ) -> Result<(Outcome, usize)> {
        self.source = source;
        let (workers, everybody) = (self.workers, World::whole(self.workers));
        let is_resized = checkpoint.workers.len() != workers;
        let is_other_split =
            !checkpoint.worlds.iter().map(members).eq(self.set_up_worlds.values().map(members));
        let stored = diagnosis::count(checkpoint.workers.len(), "worker");
        let sizes = format!("was written by {stored}, and this run has {workers}");
        if is_resized && !self.allows_resize {
            return Err(self.unfit(&format!("{sizes}; allow_resize lets it resume")));
        } else if is_resized {
            let resized = resizing::resize(&mut checkpoint, workers);
            resized.map_err(|what| self.unfit(&format!("{sizes}, but it holds {what}")))?;
        } else if is_other_split && !(self.allows_resize && checkpoint.worlds.len() == 1) {
            return Err(
                self.unfit("was written after another split of the workers than this run has made")
            );
        }
        self.newest.replace(&checkpoint, (!is_resized).then_some(&everybody), workers);
        let outcome = self.hand_out(world, verb);
        let by_name = |table: StoredTable| ((table.world, table.spec.name.clone()), table);
        self.unopened = checkpoint.tables.into_iter().map(by_name).collect();
        let mut stored = checkpoint.workers.into_iter().map(|worker| worker.messages);
        let inboxes = everybody.members().map(|worker| {
            let messages = Some(stored.next().unwrap_or_default());
            restore_worker(worker, WorkerSnapshot { clocks: Vec::new(), messages }, meeting)
        });
        let mut missing = send_all(inboxes, out);
        for (&table, (spec, world)) in tables {
            missing += self.restore_table(table, spec, world, meeting, out)?;
        }
        Ok((outcome, missing))
    }

    /// Restores a table if it is stored. Returns the number of answers to wait for.
    pub fn restore_table(
        &mut self,
        table: TableId,
        spec: &TableSpec,
        world: &World,
        answer_to: MeetingId,
        out: &mut Outbox,
    ) -> Result<usize> {
        let Some(stored) = self.unopened.remove(&(world.id, spec.name.clone())) else {
            if !self.unopened.is_empty() {
                self.not_stored.push(spec.name.clone());
            }
            return Ok(0);
        };
        if !stored.spec.has_the_state_of(spec) {
            let (name, stored) = (&spec.name, &stored.spec);
            return Err(self.unfit(&format!(
                "holds table {name:?} as ({stored}), and this run opens it as ({spec})"
            )));
        }
        let clocks: Arc<[u64]> = stored.clocks.iter().map(|clock| clock.reading()).collect();
        let shards = (0..spec.shard_count()).map(|index| {
            let snapshot = Box::new(stored.parts[0].part(spec, index));
            Envelope::Shard(
                ShardId { table, index },
                ToShard::Restore { snapshot, clocks: clocks.clone(), answer_to },
            )
        });
        let workers = world.members().zip(&stored.clocks).map(|(member, &clock)| {
            restore_worker(
                member,
                WorkerSnapshot { clocks: vec![(table, clock)], messages: None },
                answer_to,
            )
        });
        Ok(send_all(shards.chain(workers), out))
    }

    /// A stored table may be opened at any point of a round, so only the round's end, or the run's,
    /// shows that one was left out while a new one was opened.
    pub fn check_for_renaming(&mut self) -> Result<()> {
        let new = std::mem::take(&mut self.not_stored);
        if new.is_empty() || self.unopened.is_empty() || self.allows_new_tables {
            return Ok(());
        }
        let unopened = self.unopened.keys().map(|key| &key.1);
        Err(self.unfit(&diagnosis::perhaps_renamed(new.iter(), unopened)))
    }

    /// Gives each member its state.
    fn hand_out(&self, world: &World, verb: Verb) -> Outcome {
        let saved = |member| Reply::Saved(self.newest.for_worker(member, verb).map(Arc::new));
        Outcome::meeting(world.members().map(saved))
    }

    fn unfit(&self, why: &str) -> Error {
        Error::new(ErrorKind::Checkpoint, format!("{} {why}", self.source))
    }
}

fn members(world: &World) -> (WorldId, Vec<WorkerId>) {
    (world.id, world.members().collect())
}

fn restore_worker(worker: WorkerId, snapshot: WorkerSnapshot, answer_to: MeetingId) -> Envelope {
    Envelope::Worker(worker, ToWorker::Restore { snapshot: Box::new(snapshot), answer_to })
}

/// Returns their number.
fn send_all(envelopes: impl Iterator<Item = Envelope>, out: &mut Outbox) -> usize {
    envelopes.map(|envelope| out.push(Effect::Send(envelope, Route::Control))).count()
}
