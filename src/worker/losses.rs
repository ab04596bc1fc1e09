//! What a worker knows of lost workers, itself included, under `Recovery::Regroup`.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::protocol::{CallId, Caller, Loss, Membership, Receive, SentMessage, WorkerId};

#[derive(Default)]
pub(super) struct Losses {
    /// The last generation that each is lost to.
    lost_to: FxHashMap<WorkerId, u32>,
    /// The messages of lost workers that are still on their way here, oldest first.
    coming: FxHashMap<WorkerId, VecDeque<SentMessage>>,
    /// Messages from one sender come in order, so this says which have.
    last_arrived: FxHashMap<WorkerId, CallId>,
    /// The worker's place in the last regrouped world that its trainer has seen.
    pub newest: Option<Arc<Membership>>,
    /// Its own loss, from the crash until that is noticed.
    pub unnoticed: Option<Box<Loss>>,
}

impl Losses {
    pub fn knows_of_any(&self) -> bool {
        !self.lost_to.is_empty()
    }

    /// The first of `workers` that is lost to a world of this generation.
    pub fn lost_among(&self, workers: [Option<WorkerId>; 2], generation: u32) -> Option<WorkerId> {
        let is_lost =
            |worker: &WorkerId| self.lost_to.get(worker).is_some_and(|&last| generation <= last);
        workers.into_iter().flatten().find(is_lost)
    }

    /// Until the coordinator gives the generation, the worker is lost to all.
    pub fn on_own_crash(&mut self, loss: Loss) {
        self.lost_to.insert(loss.worker, u32::MAX);
        self.unnoticed = Some(Box::new(loss));
    }

    pub fn on_loss(&mut self, worker: WorkerId, generation: u32, sent: Vec<SentMessage>) {
        self.lost_to.insert(worker, generation);
        let last = self.last_arrived.get(&worker).copied().unwrap_or(CallId::NONE);
        for message in sent.into_iter().filter(|message| message.call > last) {
            self.coming.entry(worker).or_default().push_back(message);
        }
    }

    /// Says whether it was one that a lost worker had on its way.
    pub fn on_arrival(&mut self, Caller { worker, call }: Caller) -> bool {
        self.last_arrived.insert(worker, call);
        let coming = self.coming.get_mut(&worker);
        coming.is_some_and(|coming| coming.pop_front_if(|first| first.call == call).is_some())
    }

    /// The lost worker, if there is one, because of which no message will come for `own`'s receive.
    pub fn starves(&self, own: WorkerId, receive: &Receive) -> Option<WorkerId> {
        let lost = self.lost_among([Some(own), receive.from], receive.generation)?;
        let wanted = (receive.filter.world, receive.filter.tag);
        let mut coming = self.coming.get(&lost).into_iter().flatten();
        (lost == own || !coming.any(|message| (message.world, message.tag) == wanted))
            .then_some(lost)
    }
}
