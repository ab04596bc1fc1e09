//! The coordinator's part in checkpoints: it gathers one for the storage, and hands one out again.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::meeting::Meeting;
use super::newest::Newest;
use super::resizing;
use super::tensors::MembersTensors;
use crate::collective::Received;
use crate::diagnosis;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    Checkpoint, Clock, Contribution, Effect, Loaded, MeetingId, Outbox, PeerMessage, Reply,
    RowsSnapshot, ShardId, Signature, StoredTable, StoredWorker, TableId, ToShard, ToWorker, Verb,
    WorkerId, WorkerSnapshot, World, WorldId,
};
use crate::settings::{Settings, TableSpec};

/// The run's tables, each with its world, which for a shared table is that of all workers.
pub(super) type OpenTables = BTreeMap<TableId, (Arc<TableSpec>, World)>;

#[derive(Default)]
pub(super) struct Checkpointer {
    settings: Arc<Settings>,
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
    /// Whether a worker was lost before the newest save, so that the run may hold messages that nobody will receive.
    pub is_after_loss: bool,
    has_warned_of_messages: bool,
    collecting: Option<Collecting>,
}

/// A checkpoint whose snapshots are coming in.
struct Collecting {
    meeting: MeetingId,
    call: Signature,
    writers: World,
    checkpoint: Checkpoint,
    shards: BTreeMap<ShardId, RowsSnapshot>,
    clocks: BTreeMap<(TableId, WorkerId), Clock>,
    missing: usize,
}

impl Checkpointer {
    pub fn new(settings: &Arc<Settings>) -> Checkpointer {
        Checkpointer {
            settings: settings.clone(),
            newest: Newest::new(settings),
            set_up_worlds: BTreeMap::from([(WorldId::WHOLE, World::whole(settings.workers))]),
            ..Checkpointer::default()
        }
    }

    #[inline]
    pub fn note_new_worlds(&mut self, replies: &[Received]) {
        if !self.is_set_up_over && self.settings.stores_checkpoints() {
            for (reply, _) in replies {
                if let Reply::World(member) = reply
                    && member.world.id.is_split()
                {
                    self.set_up_worlds.insert(member.world.id, member.world.clone());
                }
            }
        }
    }

    /// All have come to a `checkpoint`. Returns how many answers it waits for.
    pub fn save(
        &mut self,
        id: MeetingId,
        meeting: &Meeting,
        brought: Vec<Contribution>,
        tables: &OpenTables,
        out: &mut Outbox,
    ) -> Result<usize> {
        let (call, writers, settings) = (meeting.call(), &meeting.world, &self.settings);
        let is_stored = settings.stores_checkpoints();
        if settings.process.is_some() && !is_stored && !settings.allows_unstored_checkpoints {
            return Err(diagnosis::checkpoint_not_stored(call));
        }
        let mut globals = Vec::new();
        let mut workers = Vec::new();
        let mut tensors = MembersTensors(Vec::new());
        for (member, own) in writers.members().zip(brought) {
            let Contribution::State(state) = own else {
                unreachable!("a checkpoint brings a state")
            };
            globals.push((member.index(), state.global));
            workers.push(StoredWorker { local: state.local, messages: Vec::new() });
            tensors.0.push((member.index(), state.tensors));
        }
        let states = Vec::from_iter(globals.iter().map(|(rank, global)| (*rank, global.bytes())));
        if states.iter().any(|state| state.1 != states[0].1) {
            return Err(diagnosis::globals_differ(call, &states));
        }
        tensors.check_forms(call)?;
        if let Some(cause) = tensors.divergence(call) {
            out.push(Effect::Diagnose(cause));
            // The run ends while the meeting still waits.
            return Ok(1);
        }
        self.check_for_renaming().map_err(|error| call.blame(error))?;
        let checkpoint = Checkpoint {
            version: self.newest.version + 1,
            global: globals.swap_remove(0).1,
            workers,
            worlds: Vec::new(),
            tables: Vec::new(),
            tensors: tensors.combine(),
        };
        self.newest.replace(&checkpoint, Some(writers), self.settings.workers);
        if !is_stored {
            return Ok(0);
        }
        let first = out.len();
        out.extend(writers.members().map(|member| Effect::to_worker(member, ToWorker::Snapshot)));
        for (&table, (spec, _)) in tables {
            tell_shards(table, spec, |_| ToShard::Snapshot, out);
        }
        let earlier = self.collecting.replace(Collecting {
            meeting: id,
            call: call.clone(),
            writers: writers.clone(),
            checkpoint,
            shards: BTreeMap::new(),
            clocks: BTreeMap::new(),
            missing: out.len() - first,
        });
        assert!(earlier.is_none(), "workers take one checkpoint at a time");
        Ok(1)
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
        let clocks = own.clocks.into_iter().map(|(table, clock)| ((table, worker), clock));
        collecting.clocks.extend(clocks);
        self.on_snapshot(tables, out)
    }

    /// With the last snapshot, the checkpoint goes to the storage.
    fn on_snapshot(&mut self, tables: &OpenTables, out: &mut Outbox) -> Result<()> {
        self.collecting().missing -= 1;
        let Some(collected) = self.collecting.take_if(|collecting| collecting.missing == 0) else {
            return Ok(());
        };
        let Collecting { call, writers, mut checkpoint, clocks, .. } = collected;
        let shards = Vec::from_iter(collected.shards);
        for shards in shards.chunk_by(|a, b| a.0.table == b.0.table) {
            let id = shards[0].0.table;
            let (spec, world) = &tables[&id];
            if !self.set_up_worlds.contains_key(&world.id) {
                return Err(diagnosis::split_after_load(&call, &format!("table {:?}", spec.name)));
            }
            let clock = |member| clocks.get(&(id, member)).copied().unwrap_or_default();
            checkpoint.tables.push(StoredTable {
                world: world.id,
                spec: TableSpec::clone(spec),
                clocks: world.members().map(clock).collect(),
                parts: shards.iter().map(|(_, rows)| rows.clone()).collect(),
            });
        }
        let is_everybody = writers.size() == self.settings.workers;
        if self.is_after_loss || !is_everybody {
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
        out.push(Effect::WriteCheckpoint(collected.meeting, Box::new(checkpoint)));
        Ok(())
    }

    /// Asks the storage for the newest checkpoint, if the run has one. Returns how many answers the
    /// load waits for.
    pub fn begin_load(&mut self, meeting: MeetingId, out: &mut Outbox) -> usize {
        self.is_set_up_over = true;
        let is_stored = self.settings.stores_checkpoints();
        out.extend(is_stored.then_some(Effect::LoadCheckpoint(meeting)));
        is_stored.into()
    }

    /// The storage has found a checkpoint. Returns how many further answers the load waits for.
    pub fn restore(
        &mut self,
        Loaded { mut checkpoint, source }: Loaded,
        meeting: MeetingId,
        tables: &OpenTables,
        out: &mut Outbox,
    ) -> Result<usize> {
        self.source = source;
        let Settings { workers, allows_resize, .. } = *self.settings;
        let everybody = World::whole(workers);
        let is_resized = checkpoint.workers.len() != workers;
        let is_other_split =
            !checkpoint.worlds.iter().map(members).eq(self.set_up_worlds.values().map(members));
        let stored = diagnosis::count(checkpoint.workers.len(), "worker");
        let sizes = format!("was written by {stored}, and this run has {workers}");
        if is_resized && !allows_resize {
            return Err(self.unfit(&format!("{sizes}; allow_resize lets it resume")));
        } else if is_resized {
            let resized = resizing::resize(&mut checkpoint, workers);
            resized.map_err(|what| self.unfit(&format!("{sizes}, but it holds {what}")))?;
        } else if is_other_split && !(allows_resize && checkpoint.worlds.len() == 1) {
            let why = "was written after another split of the workers than this run has made";
            return Err(self.unfit(why));
        }
        self.newest.replace(&checkpoint, (!is_resized).then_some(&everybody), workers);
        let by_name = |table: StoredTable| ((table.world, table.spec.name.clone()), table);
        self.unopened = checkpoint.tables.into_iter().map(by_name).collect();
        let mut stored = checkpoint.workers.into_iter().map(|worker| worker.messages);
        for worker in everybody.members() {
            let messages = Some(stored.next().unwrap_or_default());
            let snapshot = WorkerSnapshot { clocks: Vec::new(), messages };
            out.push(restore_worker(worker, snapshot, meeting));
        }
        let mut missing = workers;
        for (&table, (spec, world)) in tables {
            missing += self.restore_table(table, spec, world, meeting, out)?;
        }
        Ok(missing)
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
        let restore = |index| {
            let snapshot = Box::new(stored.parts[0].part(spec, index));
            ToShard::Restore { snapshot, clocks: clocks.clone(), answer_to }
        };
        let first = out.len();
        tell_shards(table, spec, restore, out);
        for (member, &clock) in world.members().zip(&stored.clocks) {
            let snapshot = WorkerSnapshot { clocks: vec![(table, clock)], messages: None };
            out.push(restore_worker(member, snapshot, answer_to));
        }
        Ok(out.len() - first)
    }

    /// A stored table may be opened at any point of a round, so only the round's end, or the run's,
    /// shows that one was left out while a new one was opened.
    pub fn check_for_renaming(&mut self) -> Result<()> {
        let new = std::mem::take(&mut self.not_stored);
        if new.is_empty() || self.unopened.is_empty() || self.settings.allows_new_tables {
            return Ok(());
        }
        let unopened = self.unopened.keys().map(|key| &key.1);
        Err(self.unfit(&diagnosis::perhaps_renamed(new.iter(), unopened)))
    }

    /// Gives each member its state.
    pub fn hand_out(&self, world: &World, verb: Verb) -> Vec<Received> {
        let saved = |member| Reply::Saved(self.newest.for_worker(member, verb).map(Arc::new));
        world.members().map(|member| (saved(member), 0)).collect()
    }

    fn unfit(&self, why: &str) -> Error {
        Error::new(ErrorKind::Checkpoint, format!("{} {why}", self.source))
    }
}

fn members(world: &World) -> (WorldId, Vec<WorkerId>) {
    (world.id, world.members().collect())
}

fn restore_worker(worker: WorkerId, snapshot: WorkerSnapshot, answer_to: MeetingId) -> Effect {
    Effect::to_worker(worker, ToWorker::Restore { snapshot: Box::new(snapshot), answer_to })
}

/// Sends each shard of a table the message that is made for its index.
pub(super) fn tell_shards(
    table: TableId,
    spec: &TableSpec,
    message: impl Fn(usize) -> ToShard,
    out: &mut Outbox,
) {
    for index in 0..spec.shard_count() {
        out.push(Effect::to_shard(ShardId { table, index }, message(index)));
    }
}
