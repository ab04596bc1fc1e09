//! The coordinator's part in checkpoints: it gathers one for the disk, and hands one out again.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::coordinator::Registry;
use super::outcome::Outcome;
use crate::checkpoint::{Checkpoint, Folder, StoredTable, StoredWorker};
use crate::diagnosis;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    Clock, Envelope, MeetingId, Part, Reply, Route, RowsSnapshot, Saved, ShardId, Signature,
    ToShard, ToWorker, Transport, WorkerSnapshot, World, WorldId,
};
use crate::settings::TableSpec;

#[derive(Default)]
pub(super) struct Keeper {
    folder: Option<Folder>,
    version: u64,
    /// The worlds of the set-up, which a later run can be expected to make again.
    worlds: BTreeMap<WorldId, World>,
    /// Tables from the disk that this run has not opened.
    unopened: BTreeMap<(WorldId, Arc<str>), StoredTable>,
    /// Tables that this run has opened and the disk does not have, until they are warned of.
    not_stored: Vec<Arc<str>>,
    gathering: Option<Gathering>,
}

/// A checkpoint whose snapshots are coming in.
struct Gathering {
    meeting: MeetingId,
    call: Signature,
    checkpoint: Checkpoint,
    shards: BTreeMap<ShardId, RowsSnapshot>,
    clocks: BTreeMap<(MeetingId, usize), Clock>,
}

impl Keeper {
    pub fn new(path: Option<&Path>) -> Result<Keeper> {
        let mut keeper = Keeper::default();
        keeper.folder = path.map(Folder::open).transpose()?;
        Ok(keeper)
    }

    /// All have come to a `checkpoint`. Returns its outcome, and how many snapshots that waits for.
    pub fn save(
        &mut self,
        meeting: MeetingId,
        call: &Signature,
        parts: Vec<Part>,
        registry: &Registry,
        transport: &dyn Transport,
    ) -> Result<(Outcome, usize)> {
        let (globals, locals): (Vec<_>, Vec<_>) = parts.into_iter().map(Part::into_state).unzip();
        let states: Vec<_> = globals.iter().map(|global| global.bytes()).collect();
        if states.iter().any(|state| *state != states[0]) {
            return Err(diagnosis::globals_differ(call, &states));
        }
        self.warn_of_renaming();
        self.version += 1;
        let workers =
            locals.into_iter().map(|local| StoredWorker { local, letters: Vec::new() }).collect();
        let (version, global) = (self.version, globals[0].clone());
        let checkpoint =
            Checkpoint { version, global, workers, worlds: Vec::new(), tables: Vec::new() };
        let outcome = handing_out(&checkpoint);
        if self.folder.is_none() {
            return Ok((outcome, 0));
        }
        let (shards, clocks) = Default::default();
        self.gathering =
            Some(Gathering { meeting, call: call.clone(), checkpoint, shards, clocks });
        let workers = (0..globals.len()).map(|rank| Envelope::Worker(rank, ToWorker::Snapshot));
        let shards = registry.tables.iter().flat_map(|(&table, spec)| {
            (0..spec.shard_count())
                .map(move |index| Envelope::Shard(ShardId { table, index }, ToShard::Snapshot))
        });
        Ok((outcome, post_all(workers.chain(shards), transport)))
    }

    fn gathering(&mut self) -> &mut Gathering {
        self.gathering.as_mut().expect("only a checkpoint asks for snapshots")
    }

    /// Returns the meeting that asked for the snapshot.
    pub fn add_shard(&mut self, shard: ShardId, snapshot: RowsSnapshot) -> MeetingId {
        self.gathering().shards.insert(shard, snapshot);
        self.gathering().meeting
    }

    pub fn add_worker(&mut self, rank: usize, snapshot: WorkerSnapshot) -> MeetingId {
        let gathering = self.gathering();
        gathering.checkpoint.workers[rank].letters = snapshot.letters.unwrap_or_default();
        gathering
            .clocks
            .extend(snapshot.clocks.into_iter().map(|(table, clock)| ((table, rank), clock)));
        gathering.meeting
    }

    /// All answers for `meeting` are in. If it is a checkpoint, that is written now.
    pub fn write_if_due(&mut self, meeting: MeetingId, registry: &Registry) -> Result<()> {
        let gathered = self.gathering.take_if(|gathering| gathering.meeting == meeting);
        let (Some(folder), Some(Gathering { call, mut checkpoint, shards, clocks, .. })) =
            (&mut self.folder, gathered)
        else {
            return Ok(());
        };
        let shards: Vec<_> = shards.into_iter().collect();
        for shards in shards.chunk_by(|a, b| a.0.table == b.0.table) {
            let (id, spec) = (shards[0].0.table, &registry.tables[&shards[0].0.table]);
            let late = || diagnosis::split_after_load(&call, &format!("table {:?}", spec.name));
            let world = self.worlds.get(&id.world).ok_or_else(late)?;
            let clock = |rank| clocks.get(&(id, world.member(rank))).copied().unwrap_or_default();
            checkpoint.tables.push(StoredTable {
                world: id.world,
                spec: TableSpec::clone(spec),
                clocks: (0..world.size()).map(clock).collect(),
                parts: shards.iter().map(|shard| shard.1.clone()).collect(),
            });
        }
        let mut letters = checkpoint.workers.iter().flat_map(|worker| &worker.letters);
        if let Some(letter) = letters.find(|letter| !self.worlds.contains_key(&letter.world)) {
            return Err(diagnosis::split_after_load(
                &call,
                &format!("the unreceived message from {}", letter.site),
            ));
        }
        checkpoint.tables.extend(self.unopened.values().cloned());
        checkpoint.worlds = self.worlds.values().cloned().collect();
        folder.write(&checkpoint).map_err(|error| call.blame(error))
    }

    /// All have come to the first `load_checkpoint`. Returns its outcome, and how many answers that
    /// waits for.
    pub fn load(
        &mut self,
        meeting: MeetingId,
        registry: &Registry,
        transport: &dyn Transport,
    ) -> Result<(Outcome, usize)> {
        self.worlds = registry.worlds.clone();
        let workers = self.worlds[&WorldId::WHOLE].size();
        let Some(checkpoint) = self.folder.as_mut().map(Folder::read_newest).transpose()?.flatten()
        else {
            return Ok((Outcome::meeting(std::iter::repeat_n(Reply::Saved(None), workers)), 0));
        };
        if checkpoint.workers.len() != workers {
            let stored = diagnosis::count(checkpoint.workers.len(), "worker");
            return Err(self.unfit(format!("was written by {stored}, and this run has {workers}")));
        }
        if !checkpoint.worlds.iter().eq(self.worlds.values()) {
            return Err(self.unfit(
                "was written after another split of the workers than this run has made".into(),
            ));
        }
        self.version = checkpoint.version;
        let outcome = handing_out(&checkpoint);
        self.unopened = checkpoint
            .tables
            .into_iter()
            .map(|table| ((table.world, table.spec.name.clone()), table))
            .collect();
        let inboxes = checkpoint.workers.into_iter().enumerate().map(|(rank, worker)| {
            restoring(
                rank,
                WorkerSnapshot { clocks: Vec::new(), letters: Some(worker.letters) },
                meeting,
            )
        });
        let mut missing = post_all(inboxes, transport);
        for (&table, spec) in &registry.tables {
            missing +=
                self.restore(table, spec, &registry.worlds[&table.world], meeting, transport)?;
        }
        Ok((outcome, missing))
    }

    /// Restores a table that is being opened, if it is stored. Returns the number of answers to
    /// wait for.
    pub fn restore_late(
        &mut self,
        table: MeetingId,
        spec: &TableSpec,
        world: &World,
        transport: &dyn Transport,
    ) -> Result<usize> {
        self.restore(table, spec, world, table, transport)
    }

    fn restore(
        &mut self,
        table: MeetingId,
        spec: &TableSpec,
        world: &World,
        answer_to: MeetingId,
        transport: &dyn Transport,
    ) -> Result<usize> {
        let Some(stored) = self.unopened.remove(&(table.world, spec.name.clone())) else {
            if !self.unopened.is_empty() {
                self.not_stored.push(spec.name.clone());
            }
            return Ok(0);
        };
        if !stored.spec.has_the_state_of(spec) {
            return Err(self.unfit(format!(
                "holds table {:?} as ({}), and this run opens it as ({spec})",
                spec.name, stored.spec
            )));
        }
        let clocks: Arc<[u64]> = stored.clocks.iter().map(|clock| clock.reading()).collect();
        let shards = (0..spec.shard_count()).map(|index| {
            let snapshot = Box::new(stored.parts[0].part(spec.rows_of(index), spec.columns));
            Envelope::Shard(
                ShardId { table, index },
                ToShard::Restore { snapshot, clocks: clocks.clone(), answer_to },
            )
        });
        let workers = stored.clocks.iter().enumerate().map(|(rank, &clock)| {
            restoring(
                world.member(rank),
                WorkerSnapshot { clocks: vec![(table, clock)], letters: None },
                answer_to,
            )
        });
        Ok(post_all(shards.chain(workers), transport))
    }

    /// A stored table may be opened at any point of a round, so only the round's end, or the run's,
    /// shows that one was left out while a new one was opened.
    fn warn_of_renaming(&mut self) {
        let new = std::mem::take(&mut self.not_stored);
        if !new.is_empty() && !self.unopened.is_empty() {
            let why =
                diagnosis::perhaps_renamed(new.iter(), self.unopened.keys().map(|key| &key.1));
            tracing::warn!(target: "trainyard", parent: None, "{}", self.unfit(why));
        }
    }

    fn unfit(&self, why: String) -> Error {
        let file = self
            .folder
            .as_ref()
            .and_then(Folder::resumed_from)
            .unwrap_or(Path::new("the checkpoint"));
        Error::new(ErrorKind::Checkpoint, format!("{} {why}", file.display()))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.warn_of_renaming();
    }
}

/// Gives each worker its state.
fn handing_out(checkpoint: &Checkpoint) -> Outcome {
    let Checkpoint { version, global, workers, .. } = checkpoint;
    let saved = |worker: &StoredWorker| Saved {
        version: *version,
        global: global.clone(),
        local: worker.local.clone(),
    };
    Outcome::meeting(workers.iter().map(|worker| Reply::Saved(Some(Arc::new(saved(worker))))))
}

fn restoring(rank: usize, snapshot: WorkerSnapshot, answer_to: MeetingId) -> Envelope {
    Envelope::Worker(rank, ToWorker::Restore { snapshot: Box::new(snapshot), answer_to })
}

fn post_all(envelopes: impl Iterator<Item = Envelope>, transport: &dyn Transport) -> usize {
    envelopes.map(|envelope| transport.post(envelope, Route::Direct)).count()
}
