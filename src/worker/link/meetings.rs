//! A worker's collectives: their numbers, and the wait of a barrier for earlier adds.

use std::collections::VecDeque;

use super::Wire;
use super::lanes::Lanes;
use crate::protocol::{
    CallId, Detail, Envelope, Join, MeetingId, Part, Route, Signature, ToCoordinator,
};

pub(in crate::worker) struct Meetings {
    workers: usize,
    joined: u64,
    /// A fence that waits for earlier adds to arrive, and the collectives made after it.
    held: VecDeque<Join>,
}

impl Meetings {
    pub(super) fn new(workers: usize) -> Meetings {
        Meetings { workers, joined: 0, held: VecDeque::new() }
    }

    /// The collectives that the worker has made.
    pub fn joined(&self) -> u64 {
        self.joined
    }

    /// The buffer that a broadcast is to fill is not sent.
    pub(super) fn sent_size(&self, signature: &Signature, part: &Part, rank: usize) -> usize {
        match signature.detail {
            Detail::Root(root) if root != rank => 0,
            _ => part.size(),
        }
    }

    pub(super) fn join(
        &mut self,
        call: CallId,
        signature: &Signature,
        part: Part,
        lanes: &Lanes,
        wire: &Wire,
    ) -> MeetingId {
        let meeting = MeetingId { number: self.joined };
        self.joined += 1;
        let work = part.size().saturating_mul(self.workers);
        let join =
            Join { meeting, caller: wire.caller(call), signature: signature.clone(), part, work };
        if self.held.is_empty() && may_leave(&join, lanes) {
            post(join, wire);
        } else {
            self.held.push_back(join);
        }
        meeting
    }

    pub(super) fn release(&mut self, lanes: &Lanes, wire: &Wire) {
        while let Some(join) = self.held.pop_front_if(|join| may_leave(join, lanes)) {
            post(join, wire);
        }
    }
}

fn may_leave(join: &Join, lanes: &Lanes) -> bool {
    !join.signature.verb.is_fence()
        || lanes.oldest_unarrived().is_none_or(|add| add > join.caller.call)
}

fn post(join: Join, wire: &Wire) {
    wire.transport.post(Envelope::Coordinator(ToCoordinator::Join(join)), Route::Direct);
}
