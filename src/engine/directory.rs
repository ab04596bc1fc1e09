//! The actors of a run in this process, by their addresses.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use dashmap::DashMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::server::{Serve, Server};
use super::task::{Assignment, WorkerAddress};
use crate::coordinator::Coordinator;
use crate::error::{Error, ErrorKind};
use crate::observe::ShardTrack;
use crate::protocol::{
    Address, Effect, Envelope, Host, NewShard, Outbox, ShardId, TableValues, ToCoordinator,
    ToShard, ToWorker, WorkerId,
};
use crate::settings::Settings;
use crate::shard::Shard;

pub(super) struct Directory {
    first_rank: usize,
    workers: Vec<Arc<WorkerAddress>>,
    /// Under MPI every process has one, and only that of rank 0 gets messages.
    coordinator: Arc<Server<Coordinator>>,
    shards: DashMap<ShardId, Arc<Server<Shard>>, FxBuildHasher>,
}

/// The shards that one thread has sent to. A look into the directory's own map would write to memory
/// that all threads share.
#[derive(Default)]
pub(super) struct KnownShards(FxHashMap<ShardId, Arc<Server<Shard>>>);

impl KnownShards {
    #[inline]
    pub fn find(&mut self, id: ShardId, directory: &Directory) -> Option<&Arc<Server<Shard>>> {
        Some(match self.0.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(directory.shard(id)?),
        })
    }
}

impl Directory {
    pub fn new(settings: &Arc<Settings>, assignments: &[Assignment]) -> Self {
        let workers = assignments.iter().flat_map(|thread| &thread.workers);
        Directory {
            first_rank: settings.process.unwrap_or(0),
            workers: workers.map(|worker| worker.1.clone()).collect(),
            coordinator: Server::new(Coordinator::new(settings)),
            shards: DashMap::default(),
        }
    }

    #[inline]
    pub fn deliver_to_worker(&self, worker: WorkerId, message: ToWorker) {
        self.workers[worker.index() - self.first_rank].deliver(message);
    }

    /// Gives the message to its actor, as [`Server::deliver`] does.
    #[must_use]
    #[inline]
    pub fn deliver(
        &self,
        envelope: Envelope,
        is_small: bool,
        host: &impl Host,
    ) -> Option<Arc<dyn Serve>> {
        match envelope {
            Envelope::Worker(worker, message) => self.deliver_to_worker(worker, message),
            Envelope::Coordinator(message) => {
                return self.coordinator.deliver(message, is_small, host);
            }
            Envelope::NewShard(id, new) => self.create_shard(id, *new, host),
            Envelope::Shard(id, message) => match self.shard(id) {
                Some(server) => return server.deliver(message, is_small, host),
                // To go on without it would drop the stored table from the next checkpoint.
                None if matches!(message, ToShard::Restore { .. }) => {
                    let why =
                        "a table in the checkpoint cannot be restored: the allocator refused it";
                    let error = Error::new(ErrorKind::Limit, why);
                    host.apply(Address::Server(id.index), &mut vec![Effect::Fail(error)]);
                }
                None => {}
            },
        }
        None
    }

    /// The map must not stay locked, since the shard's effects may lead to a new shard.
    #[inline]
    fn shard(&self, id: ShardId) -> Option<Arc<Server<Shard>>> {
        self.shards.get(&id).map(|entry| entry.clone())
    }

    /// The shard is in the directory before anyone hears of it.
    fn create_shard(&self, id: ShardId, new: NewShard, host: &dyn Host) {
        let news = match Shard::new(id, new) {
            Some(shard) => {
                self.shards.insert(id, Server::new(shard));
                ToCoordinator::Ready(id.table)
            }
            None => ToCoordinator::NotAllocated(id.table),
        };
        host.apply(Address::Server(id.index), &mut vec![Effect::to_coordinator(news)]);
    }

    /// Lets the servers finish their mail and stops them. Returns the tables and the shards' spans.
    pub fn close(&self, host: &dyn Host) -> (Vec<TableValues>, Vec<ShardTrack>) {
        let (mut effects, mut tracks) = (Outbox::new(), Vec::new());
        if let Some(rules) = self.coordinator.close(host) {
            rules.finish(&mut effects);
        }
        host.apply(Address::Coordinator, &mut effects);
        let mut servers =
            Vec::from_iter(self.shards.iter().map(|entry| (*entry.key(), entry.value().clone())));
        servers.sort_unstable_by_key(|(id, _)| *id);
        self.shards.clear();
        let tables = servers.chunk_by(|a, b| a.0.table == b.0.table).filter_map(|table| {
            let mut shards =
                Vec::from_iter(table.iter().filter_map(|(_, server)| server.close(host)));
            tracks.extend(shards.iter_mut().filter_map(|shard| shard.track(host.now())));
            let (mut specs, (cells, keys)): (Vec<_>, (Vec<_>, _)) =
                shards.into_iter().map(Shard::into_values).unzip();
            // A table that could be allocated only in part was never opened.
            let spec = specs.pop().filter(|spec| spec.shard_count() == cells.len())?;
            Some(TableValues { spec, cells, keys })
        });
        (tables.collect(), tracks)
    }
}
