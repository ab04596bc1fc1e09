//! One collective while its members arrive, and its replies once all have.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::gathering::Gathering;
use crate::collective::{LineOrder, OutOfOrder, Received};
use crate::diagnosis;
use crate::error::{Error, Result};
use crate::payload::Shape;
use crate::protocol::{
    CallId, Caller, Contribution, Effect, Join, MeetingId, Reply, Signature, TimedAs, ToWorker,
    Traffic, World, WorldId,
};

pub(super) struct Meeting {
    pub world: World,
    /// In rank order. A member that has not come has the call `NONE`.
    calls: SmallVec<[CallId; 2]>,
    pub brought: SmallVec<[Contribution; 2]>,
    /// A member that has withheld its data has only given notice, and is not counted.
    arrivals: usize,
    /// The first signature to come, then those that are not just the same, with their ranks.
    signatures: SmallVec<[(usize, Signature); 1]>,
    /// The shape of a broadcast, once the root or a buffer of a fixed shape has come.
    shape: Option<Shape>,
    pub is_mismatched: bool,
}

impl Meeting {
    pub fn new(world: World) -> Meeting {
        Meeting {
            calls: smallvec![CallId::NONE; world.size()],
            brought: (0..world.size()).map(|_| Contribution::Nothing).collect(),
            world,
            arrivals: 0,
            signatures: SmallVec::new(),
            shape: None,
            is_mismatched: false,
        }
    }

    /// A meeting without members, in which the coordinator does for itself what `call` asks.
    pub fn unattended(world: World, call: &Signature) -> Meeting {
        Meeting { signatures: smallvec![(0, call.clone())], ..Meeting::new(world) }
    }

    #[inline]
    pub fn admit(&mut self, mut join: Box<Join>, checks_lines: bool) {
        join.fix_root_length();
        let rank = join.rank;
        let is_new = !self.has_come(rank) || self.brought[rank].is_withheld();
        assert!(is_new, "rank {rank} joins a meeting twice");
        if let Some(shape) = join.signature.fixed_shape() {
            self.is_mismatched |= self.shape.get_or_insert_with(|| shape.clone()) != shape;
        }
        let first = self.signatures.first().map(|(_, first)| first);
        if first != Some(&join.signature) {
            let own = join.signature.agreement(checks_lines);
            self.is_mismatched |= first.is_some_and(|first| first.agreement(checks_lines) != own);
            self.signatures.push((rank, join.signature));
        }
        self.arrivals += usize::from(!join.contribution.is_withheld());
        self.calls[rank] = join.call;
        self.brought[rank] = join.contribution;
    }

    /// That of rank 0 if it has come, so that a message does not depend on who came first.
    pub fn call(&self) -> &Signature {
        let of_rank_0 = self.signatures.iter().find(|(rank, _)| *rank == 0);
        &of_rank_0.unwrap_or(&self.signatures[0]).1
    }

    /// Those who have come.
    pub fn callers(&self) -> impl Iterator<Item = Caller> {
        let callers =
            self.world.members().zip(&self.calls).map(|(worker, &call)| Caller { worker, call });
        callers.filter(|caller| caller.call != CallId::NONE)
    }

    pub fn has_come(&self, rank: usize) -> bool {
        self.calls[rank] != CallId::NONE
    }

    pub fn is_full(&self) -> bool {
        self.arrivals == self.calls.len()
    }

    /// All have come and agree. Fails if two of them have reached lines in different orders.
    #[inline]
    pub fn check_order(&self, order: &mut LineOrder) -> Result<()> {
        let first = &self.signatures[0].1;
        let is_alike =
            |call: &Signature| call.site == first.site && call.order_keys() == first.order_keys();
        if self.signatures[1..].iter().all(|(_, call)| is_alike(call)) {
            return Ok(());
        }
        let Some(usual) = first.origin() else { return Ok(()) };
        let mut origins = vec![usual; self.calls.len()];
        for (rank, call) in &self.signatures {
            origins[*rank] = call.origin().unwrap_or(usual);
        }
        let known = self.signatures.iter().map(|(rank, call)| (origins[*rank], call));
        let noted = order.note(&self.world, origins.iter().copied(), known);
        noted.map_err(|OutOfOrder(why)| why.expect("the coordinator knows every call"))
    }

    pub fn mismatch(&self, number: u64) -> Error {
        let first = |call: &CallId| (*call != CallId::NONE).then_some(&self.signatures[0].1);
        let members = self.world.members().map(|member| member.index());
        let mut calls = Vec::from_iter(members.zip(self.calls.iter().map(first)));
        for (rank, call) in &self.signatures {
            calls[*rank].1 = Some(call);
        }
        calls.sort_unstable_by_key(|call| call.0);
        diagnosis::mismatch(number, &calls)
    }

    /// The same reply for every member.
    pub fn all_get(&self, reply: Reply) -> Vec<Received> {
        vec![(reply, 0); self.calls.len()]
    }

    /// Gives each member its reply, once so many `bytes` have moved.
    pub fn conclude(&self, replies: Vec<Received>, bytes: u64) -> Effect {
        assert_eq!(replies.len(), self.calls.len(), "every member gets a reply");
        let pattern = self.call().verb.spec().expect("the call is a collective").pattern;
        let messages = self.calls.iter().zip(replies);
        let messages =
            messages.map(|(&call, (reply, bytes))| ToWorker::Reply { call, reply, bytes });
        let replies = self.world.members().zip(messages).collect();
        let given = self.signatures.iter().filter_map(|(_, call)| call.timed_as());
        match given.max_by_key(|timed| timed.bytes) {
            Some(TimedAs { members, bytes }) => {
                Effect::Conclude(Traffic { pattern, bytes: *bytes }, replies, Some(members.clone()))
            }
            None => Effect::Conclude(Traffic { pattern, bytes }, replies, None),
        }
    }
}

/// Finds the meeting of a `group` call. Its members have no world yet in which to count their calls.
#[derive(Default)]
pub(super) struct Groups {
    /// The unfinished meetings of each list of members, oldest first.
    forming: FxHashMap<World, VecDeque<MeetingId>>,
    begun: u64,
}

impl Groups {
    /// The oldest meeting with this list that the caller has not come to, or a new one.
    pub fn meeting_of(&mut self, join: &Join, gathering: &Gathering) -> MeetingId {
        let meetings = self.forming.entry(join.world.clone()).or_default();
        let place = meetings.partition_point(|&id| gathering[id].has_come(join.rank));
        if place == meetings.len() {
            self.begun += 1;
            meetings.push_back(MeetingId { world: WorldId::FORMING, number: self.begun - 1 });
        }
        meetings[place]
    }

    /// A meeting no longer gathers.
    #[inline]
    pub fn on_end(&mut self, id: MeetingId, world: &World) {
        if id.world == WorldId::FORMING
            && let Some(meetings) = self.forming.get_mut(world)
        {
            meetings.remove(meetings.partition_point(|&earlier| earlier < id));
            if meetings.is_empty() {
                self.forming.remove(world);
            }
        }
    }
}
