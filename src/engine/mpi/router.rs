//! Sorts the effects of one MPI process: those that concern other processes go to its session.

use std::sync::Arc;

use super::commands::{Command, Commands};
use super::frame::Frame;
use super::loans::Loans;
use super::meetings::Meetings;
use super::progress::Poller;
use crate::engine::threads::Remote;
use crate::engine::verdict::Cause;
use crate::engine::wake::ReadyQueue;
use crate::payload::Parcel;
use crate::protocol::{
    Address, Contribution, Effect, Envelope, Join, ToCoordinator, ToWorker, WorkerId,
};
use crate::settings::Settings;

pub(super) struct Router {
    rank: usize,
    settings: Arc<Settings>,
    pub progress: Poller,
    pub loans: Arc<Loans>,
}

impl Router {
    pub fn new(rank: usize, settings: &Arc<Settings>) -> Router {
        let commands = Arc::new(Commands::default());
        let loans = Loans::new(settings.workers, commands.clone());
        Router { rank, settings: settings.clone(), progress: Poller::new(commands), loans }
    }

    /// Returns the envelope if it is for this process.
    fn route(&self, mut envelope: Envelope) -> Option<Envelope> {
        let to = match envelope.address() {
            Address::Worker(worker) => worker.index(),
            Address::Server(index) => index % self.settings.workers,
            Address::Coordinator => 0,
        };
        if let Envelope::Coordinator(ToCoordinator::Join(join)) = &mut envelope {
            digest_tensors(join);
        }
        // What the coordinator sends may lie in the file, and rank 0 fetches that as the others do.
        let stays = to == self.rank && matches!(envelope, Envelope::Coordinator(_));
        let frame = match (!stays).then(|| self.loans.lend(&mut envelope)).flatten() {
            Some(lent) => Frame::Lending(envelope, lent),
            None if to == self.rank => return Some(envelope),
            None => Frame::Envelope(envelope),
        };
        self.progress.command(Command::SendCounted(to, Parcel::of(&frame)));
        None
    }

    /// Returns the reply if it is for this process's worker.
    fn route_reply(&self, (worker, reply): (WorkerId, ToWorker)) -> Option<(WorkerId, ToWorker)> {
        let Envelope::Worker(_, reply) = self.route(Envelope::Worker(worker, reply))? else {
            unreachable!("an envelope stays what it is")
        };
        Some((worker, reply))
    }
}

/// The coordinator compares a checkpoint's tensors by their digests, since it does not get them.
fn digest_tensors(join: &mut Join) {
    if let Contribution::State(state) = &mut join.contribution {
        for tensor in state.tensors.iter_mut().filter(|tensor| !tensor.is_divided) {
            tensor.digest = Some(crc32fast::hash(tensor.piece().data().bytes()));
        }
    }
}

impl Remote for Router {
    fn forward(&self, from: Address, effect: Effect, has_stopped: bool) -> Option<Effect> {
        match effect {
            // A join that `Meetings` hands to the coordinator comes this way too, but from no worker.
            Effect::Send(Envelope::Coordinator(ToCoordinator::Join(join)), _)
                if matches!(from, Address::Worker(_))
                    && Meetings::can_hold(&join, &self.settings) =>
            {
                self.progress.command(Command::Join(join));
                None
            }
            Effect::Send(envelope, route) => {
                self.route(envelope).map(|envelope| Effect::Send(envelope, route))
            }
            Effect::Conclude(traffic, replies, _) => {
                let own = replies.into_iter().filter_map(|reply| self.route_reply(reply));
                Some(Effect::Conclude(traffic, own.collect(), None))
            }
            // The process goes on serving its shards until all have retired.
            Effect::Retired => {
                self.progress.command(Command::Retire);
                None
            }
            Effect::Fail(error) if !has_stopped => {
                // Rank 0 has its own cause already, with the source that would be lost on the way.
                if self.rank != 0 {
                    let failed = Frame::Failed(Cause::Error(error.clone()));
                    self.progress.command(Command::Send(0, Parcel::of(&failed)));
                }
                Some(Effect::Fail(error))
            }
            other => Some(other),
        }
    }

    fn poll_for_news(&self, queue: &ReadyQueue) -> bool {
        self.progress.poll_for_news(queue)
    }

    fn set_awaited(&self, is_awaited: bool) {
        self.progress.set_awaited(is_awaited);
    }
}
