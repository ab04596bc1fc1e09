//! The transport of one MPI process: its own actors directly, all others through the MPI thread.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak, mpsc};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::exchange::Reduction;
use super::frame::{Frame, encode};
use super::session::Order;
use crate::engine::ending::Cause;
use crate::engine::threads::Host;
use crate::error::Error;
use crate::protocol::{
    CallId, Detail, Envelope, Job, Join, Movement, Part, Reply, Route, Timer, ToCoordinator,
    ToWorker, Token, Transport, Verb,
};
use crate::settings::{Nanos, Settings};
use crate::worker::Inlet;

/// A reduction of this many bytes in all is exchanged between its members, and not sent to rank 0.
const EXCHANGE_BYTES: usize = 128 << 10;

pub(super) struct Node {
    pub host: Host,
    pub rank: usize,
    pub size: usize,
    orders: mpsc::Sender<Order>,
    /// Envelopes and exchanges that have been ordered, to tell whether any is still on its way.
    pub sent: AtomicU64,
    /// The data of reductions whose header has gone to the coordinator alone.
    pub held: Mutex<FxHashMap<CallId, Reduction>>,
}

impl Node {
    pub fn new(
        rank: usize,
        settings: &Arc<Settings>,
        worker: Vec<Inlet>,
        orders: mpsc::Sender<Order>,
        transport: Weak<dyn Transport>,
    ) -> Node {
        let (sent, held) = Default::default();
        Node {
            host: Host::new(settings, rank, worker, 1, transport),
            rank,
            size: settings.workers,
            orders,
            sent,
            held,
        }
    }

    /// After the run's end nobody listens, and nobody needs to.
    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    fn send(&self, to: usize, frame: &Frame) {
        self.order(Order::Send(to, encode(frame)));
    }

    /// Keeps out of `join` the data that the coordinator does not need.
    fn lighten(&self, join: &mut Join) {
        match (join.signature.verb, &join.signature.detail) {
            (verb, &Detail::Op(op)) if join.work >= EXCHANGE_BYTES => {
                let data = std::mem::replace(&mut join.part, Part::Held).into_data();
                self.held.lock().insert(
                    join.caller.call,
                    Reduction { data, op, scatters: verb == Verb::ReduceScatter },
                );
                join.work = 0;
            }
            (Verb::Broadcast, &Detail::Root(root)) if root != join.rank => {
                join.part = Part::Nothing
            }
            _ => {}
        }
    }
}

impl Transport for Node {
    fn post(&self, mut envelope: Envelope, route: Route) {
        let to = match &mut envelope {
            Envelope::Worker(rank, _) => *rank,
            Envelope::Shard(id, _) => id.index % self.size,
            Envelope::Coordinator(message) => {
                if let ToCoordinator::Join(join) = message {
                    self.lighten(join);
                }
                0
            }
        };
        if to == self.rank {
            return self.host.post(envelope, route);
        }
        self.sent.fetch_add(1, Ordering::SeqCst);
        self.send(to, &Frame::Envelope(envelope));
    }

    fn conclude(&self, _: Movement, replies: Vec<(usize, ToWorker)>) {
        let mut exchange = Vec::new();
        for (rank, reply) in replies {
            match reply {
                ToWorker::Reply { call, reply: Reply::Exchange(world), .. } => {
                    exchange.push((rank, encode(&Frame::Exchange(call, world))))
                }
                reply => self.post(Envelope::Worker(rank, reply), Route::Direct),
            }
        }
        if !exchange.is_empty() {
            self.sent.fetch_add(exchange.len() as u64, Ordering::SeqCst);
            self.order(Order::Exchange(exchange));
        }
    }

    fn retire(&self, _: usize) {
        self.send(0, &Frame::Retired);
    }

    fn fail(&self, error: Error) {
        if !self.has_stopped() {
            self.host.fail(error.clone());
            self.send(0, &Frame::Failed(Cause::Error(error)));
        }
    }

    fn now(&self) -> Nanos {
        self.host.now()
    }

    fn processor_name(&self, rank: usize) -> String {
        self.host.processor_name(rank)
    }

    fn set_timer(&self, at: Nanos, envelope: Envelope) -> Timer {
        self.host.set_timer(at, envelope)
    }

    fn set_fuse(&self, at: Nanos, envelope: Envelope) -> Timer {
        self.host.set_fuse(at, envelope)
    }

    fn cancel(&self, timer: Timer) {
        self.host.cancel(timer);
    }

    fn work(&self, rank: usize, token: Token, cost: Nanos, job: Option<Job>) {
        self.host.work(rank, token, cost, job);
    }

    fn suspect(&self, error: Error) {
        self.host.suspect(error);
    }

    fn has_stopped(&self) -> bool {
        self.host.has_stopped()
    }
}
