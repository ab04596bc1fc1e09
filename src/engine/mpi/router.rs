//! Sorts the effects of one MPI process: those for other processes go to the MPI thread.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::exchange::Reduction;
use super::frame::{Command, Frame, encode};
use super::loans::Loans;
use crate::engine::threads::Remote;
use crate::engine::verdict::Cause;
use crate::protocol::{
    Address, CallId, Collective, Effect, Envelope, Join, Reply, ToCoordinator, ToWorker, WorkerId,
};

/// A reduction of this many bytes in all is exchanged between its members, and not sent to rank 0.
const EXCHANGE_BYTES: usize = 128 << 10;

pub(super) struct Router {
    pub rank: usize,
    pub size: usize,
    commands: mpsc::Sender<Command>,
    /// The envelopes and exchanges that it has passed on, to tell whether any is still on its way.
    pub sent: AtomicU64,
    /// The data of reductions that have joined their meeting without it.
    pub kept: Mutex<FxHashMap<CallId, Reduction>>,
    pub loans: Arc<Loans>,
}

impl Router {
    pub fn new(rank: usize, size: usize, commands: mpsc::Sender<Command>) -> Router {
        let loans = Loans::new(size, commands.clone());
        Router { rank, size, commands, loans, sent: AtomicU64::new(0), kept: Mutex::default() }
    }

    /// After the run's end nobody listens, and nobody needs to.
    pub fn command(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    fn send(&self, to: usize, frame: &Frame) {
        self.command(Command::Send(to, encode(frame)));
    }

    /// Returns the envelope if it is for this process.
    fn route(&self, mut envelope: Envelope) -> Option<Envelope> {
        let to = match envelope.address() {
            Address::Worker(worker) => worker.index(),
            Address::Server(index) => index % self.size,
            Address::Coordinator => 0,
        };
        // What the coordinator sends may lie in the file, and rank 0 fetches that as the others do.
        let stays = to == self.rank && matches!(envelope, Envelope::Coordinator(_));
        let frame = match (!stays).then(|| self.loans.lend(&mut envelope)).flatten() {
            Some(lent) => Frame::Lending(envelope, lent),
            None if to == self.rank => return Some(envelope),
            None => Frame::Envelope(envelope),
        };
        self.sent.fetch_add(1, Ordering::SeqCst);
        self.send(to, &frame);
        None
    }

    /// Takes out of `join` the data that the coordinator does not need.
    fn keep_data(&self, join: &mut Join) {
        let is_large = join.work() >= EXCHANGE_BYTES;
        let keep = |reduction| {
            self.kept.lock().insert(join.call, reduction);
            Collective::Exchange
        };
        join.collective = match std::mem::replace(&mut join.collective, Collective::Exchange) {
            Collective::Allreduce(op, data) if is_large => {
                keep(Reduction { data, op, scatters: false })
            }
            Collective::ReduceScatter(op, data) if is_large => {
                keep(Reduction { data, op, scatters: true })
            }
            Collective::Broadcast { root, .. } if root != join.rank => {
                Collective::Broadcast { root, data: None }
            }
            Collective::Checkpoint(mut state) => {
                for tensor in state.tensors.iter_mut().filter(|tensor| !tensor.is_divided) {
                    tensor.digest = Some(crc32fast::hash(tensor.piece().data().bytes()));
                }
                Collective::Checkpoint(state)
            }
            other => other,
        };
    }

    /// Returns the reply for this process's worker, unless an exchange is to produce it.
    fn conclude(&self, replies: Vec<(WorkerId, ToWorker)>) -> Vec<(WorkerId, ToWorker)> {
        let (mut own, mut exchange) = (Vec::new(), Vec::new());
        for (worker, reply) in replies {
            if let ToWorker::Reply { call, reply: Reply::Exchange(world), .. } = reply {
                exchange.push((worker.index(), encode(&Frame::Exchange(call, world))));
            } else if let Some(Envelope::Worker(_, reply)) =
                self.route(Envelope::Worker(worker, reply))
            {
                own.push((worker, reply));
            }
        }
        if !exchange.is_empty() {
            self.sent.fetch_add(exchange.len() as u64, Ordering::SeqCst);
            self.command(Command::Exchange(exchange));
        }
        own
    }
}

impl Remote for Router {
    fn forward(&self, effect: Effect, has_stopped: bool) -> Option<Effect> {
        match effect {
            Effect::Send(mut envelope, route) => {
                if let Envelope::Coordinator(ToCoordinator::Join(join)) = &mut envelope {
                    self.keep_data(join);
                }
                self.route(envelope).map(|envelope| Effect::Send(envelope, route))
            }
            Effect::Conclude(traffic, replies) => {
                Some(Effect::Conclude(traffic, self.conclude(replies)))
            }
            // The process goes on serving its shards until all have retired.
            Effect::Retired => {
                self.send(0, &Frame::Retired);
                None
            }
            Effect::Fail(error) if !has_stopped => {
                // Rank 0 has its own cause already, with the source that would be lost on the way.
                if self.rank != 0 {
                    self.send(0, &Frame::Failed(Cause::Error(error.clone())));
                }
                Some(Effect::Fail(error))
            }
            other => Some(other),
        }
    }
}
