//! The actors of a run in this process, by their addresses.

use std::sync::{Arc, OnceLock, Weak};

use dashmap::DashMap;
use rustc_hash::FxBuildHasher;

use super::server::Server;
use crate::collective::Coordinator;
use crate::error::{Error, ErrorKind};
use crate::observe::ShardTrack;
use crate::payload::Data;
use crate::protocol::{Envelope, Rules, ShardId, ToShard, Transport};
use crate::settings::TableSpec;
use crate::table::Shard;
use crate::worker::{Inlet, Mailbox, mailbox};

/// An engine's choice of the thread on which a server handles a message.
pub(super) trait Dispatch {
    fn dispatch<R: Rules>(&self, server: &Arc<Server<R>>, message: R::Message);
}

pub(super) struct Directory {
    transport: Weak<dyn Transport>,
    first_rank: usize,
    workers: Vec<Inlet>,
    coordinator: OnceLock<Arc<Server<Coordinator>>>,
    shards: DashMap<ShardId, Arc<Server<Shard>>, FxBuildHasher>,
}

/// The two ends of a mailbox for each worker.
pub(super) fn mailboxes(workers: usize) -> (Vec<Inlet>, Vec<Mailbox>) {
    (0..workers).map(|_| mailbox()).unzip()
}

impl Directory {
    pub fn new(first_rank: usize, workers: Vec<Inlet>, transport: Weak<dyn Transport>) -> Self {
        let (coordinator, shards) = Default::default();
        Directory { transport, first_rank, workers, coordinator, shards }
    }

    /// The coordinator needs the transport, so it starts once that exists.
    pub fn start(&self, coordinator: Coordinator) {
        self.coordinator.get_or_init(|| Server::new(coordinator, self.transport()));
    }

    pub fn deliver(&self, envelope: Envelope, engine: &impl Dispatch) {
        match envelope {
            Envelope::Worker(rank, message) => {
                self.workers[rank - self.first_rank].deliver(message)
            }
            Envelope::Coordinator(message) => {
                // There is none if it could not start, and then the run has failed.
                if let Some(coordinator) = self.coordinator.get() {
                    engine.dispatch(coordinator, message);
                }
            }
            Envelope::Shard(id, ToShard::Create(new)) => {
                let transport = self.transport();
                // It must be in the directory before anyone hears of it.
                let (shard, announcement) = Shard::create(id, *new);
                if let Some(shard) = shard {
                    self.shards.insert(id, Server::new(shard, transport.clone()));
                }
                transport.tell_coordinator(announcement);
            }
            Envelope::Shard(id, message) => {
                // The map's lock is not held while the shard works.
                if let Some(server) = self.shards.get(&id).map(|server| server.clone()) {
                    engine.dispatch(&server, message);
                } else if matches!(message, ToShard::Restore { .. }) {
                    // To go on without it would drop the stored table from the next checkpoint.
                    let why =
                        "a table in the checkpoint cannot be restored: the allocator refused it";
                    self.transport().fail(Error::new(ErrorKind::Limit, why));
                }
            }
        }
    }

    pub fn transport(&self) -> Arc<dyn Transport> {
        self.transport.upgrade().expect("the transport owns its directory")
    }

    /// Lets the servers finish their mail and stops them, which frees the transport that they hold.
    /// Returns the tables, each with the values of its shards, and the shards' spans.
    pub fn close(&self) -> (Vec<(TableSpec, Vec<Data>)>, Vec<ShardTrack>) {
        let (now, mut tracks) = (self.transport().now(), Vec::new());
        self.coordinator.get().and_then(|coordinator| coordinator.close());
        let mut servers: Vec<_> =
            self.shards.iter().map(|entry| (*entry.key(), entry.value().clone())).collect();
        servers.sort_unstable_by_key(|(id, _)| *id);
        self.shards.clear();
        let tables = servers.chunk_by(|a, b| a.0.table == b.0.table).filter_map(|table| {
            let mut shards: Vec<_> =
                table.iter().filter_map(|(_, server)| server.close()).collect();
            tracks.extend(shards.iter_mut().filter_map(|shard| shard.track(now)));
            let (mut specs, values): (Vec<_>, Vec<_>) =
                shards.into_iter().map(Shard::into_values).unzip();
            // A table that could be allocated only in part was never opened.
            specs.pop().filter(|spec| spec.shard_count() == values.len()).map(|spec| (spec, values))
        });
        (tables.collect(), tracks)
    }
}
