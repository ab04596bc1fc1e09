//! The host as one thread of workers sees it, with a short way to the shards that it knows.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::host::ThreadHost;
use crate::engine::directory::KnownShards;
use crate::protocol::{Address, Effect, Envelope, Host, Outbox, Rules, WorkerId};
use crate::settings::Nanos;
use crate::shard::Shard;

pub(super) struct WorkersHost {
    host: ThreadHost,
    shards: RefCell<KnownShards>,
}

impl WorkersHost {
    pub fn new(host: ThreadHost) -> WorkersHost {
        WorkersHost { host, shards: RefCell::default() }
    }
}

impl Host for WorkersHost {
    fn now(&self) -> Nanos {
        self.host.now()
    }

    fn stop_flag(&self) -> &Arc<AtomicBool> {
        self.host.stop_flag()
    }

    fn processor_name(&self, worker: WorkerId) -> String {
        self.host.processor_name(worker)
    }

    fn apply(&self, from: Address, effects: &mut Outbox) {
        let (host, shards) = (&self.host, &mut self.shards.borrow_mut());
        for effect in effects.drain(..) {
            match effect {
                Effect::Send(Envelope::Shard(id, message), _)
                    if host.is_alone()
                        && let Some(shard) = shards.find(id, &host.directory) =>
                {
                    host.serve(Shard::work(&message), |is_small| {
                        shard.deliver(message, is_small, host)
                    })
                }
                other => host.apply_one(from, other),
            }
        }
    }
}
