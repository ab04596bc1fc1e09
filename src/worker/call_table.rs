//! The one table of a worker's unfinished calls and delays.
//!
//! An entry has two sides. Its *claim* is the trainer's interest in the reply, and its *progress*
//! is what is still expected of other actors. An `add_async` keeps its progress after the trainer
//! has the reply, and a crash ends claims but not progress. The entry goes when both are over.

use std::collections::VecDeque;
use std::task::Waker;

use smallvec::SmallVec;

use super::split::RowGroups;
use crate::diagnosis::WaitsFor;
use crate::payload::Data;
use crate::protocol::{
    Answers, CallId, Receive, Reply, Signature, Site, Verb, Wait, WorkerId, WorldId,
};
use crate::settings::Scale;

/// A longer table is emptied when its calls are over, or one burst of calls would slow every later look
/// at all entries.
const FEW_ENTRIES: usize = 16;

#[derive(Default)]
pub(super) struct CallTable {
    /// An entry is large, so it stays where it is when its call is over, for the next to use.
    entries: Vec<CallEntry>,
    vacant: SmallVec<[u32; 2]>,
    /// The call whose reply the trainer took last, for the wording of an error.
    pub taken: Option<Signature>,
    pub last_number: u64,
    /// The claims that are on calls, and not on delays.
    claimed_calls: usize,
    /// Replies that have come and are not released yet, oldest first.
    pub unreleased: VecDeque<CallId>,
}

#[derive(Default)]
struct CallEntry {
    /// `None` while it is vacant.
    id: Option<CallId>,
    claim: Option<Claim>,
    progress: Progress,
}

pub(super) struct Claim {
    pub signature: Signature,
    pub reply: Option<Reply>,
    /// Replies are released one at a time, so that the order in which the trainer sees them does
    /// not depend on how many came while it was busy.
    pub is_released: bool,
    pub hold: Hold,
    pub waker: Option<Waker>,
}

/// Whether a replay decides when the trainer may take a reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Hold {
    /// It may once the reply is released.
    Free,
    /// Not yet.
    Held,
    /// As soon as the reply is there.
    Due,
}

#[derive(Default)]
pub(super) enum Progress {
    #[default]
    Nothing,
    Meeting {
        number: u64,
        verb: Verb,
        /// The trainer's buffer as it was, if the collective may come to nothing.
        lent: Option<Box<Data>>,
    },
    /// `others` are later calls that open the same table.
    Opening {
        number: u64,
        table: usize,
        others: Vec<CallId>,
    },
    Write(Write),
    Read(PendingRead),
    Receive(Receive),
    Work(Site),
    Sleep,
}

/// An add, a send or a `finish` that waits for its targets' receipts.
#[derive(Clone, Copy, Default)]
pub(super) struct Write {
    pub lane: usize,
    /// The room that it takes in the lane's window, if it takes any.
    pub size: Option<usize>,
    pub wait: Wait,
    /// The clock that all workers must reach before it takes effect, if it is an add.
    pub needs: Option<u64>,
    /// The receiver, the world and the tag, if it is a send.
    pub message: Option<(WorkerId, WorldId, u32)>,
    /// How many fences had been held back when it was made. The lanes set this and the two counts.
    pub epoch: u64,
    pub unarrived: u32,
    pub unapplied: u32,
}

/// A read that waits for its shards' answers.
pub(super) struct PendingRead {
    pub answers: Answers,
    pub missing: u32,
    /// What the answers count as.
    pub bytes: u64,
    pub needs: u64,
    pub then: Assembly,
}

/// What is made of a read's answers.
pub(super) enum Assembly {
    AsTheyAre,
    /// Rows from several shards go back in the order in which they were asked for.
    Join(Box<RowGroups>),
    /// The query is open, so what the answers count as is known only now.
    Open(Scale, Option<Refresh>),
}

#[derive(Clone, Copy)]
pub(super) struct Refresh {
    /// The table's place among those that the worker has opened.
    pub table: usize,
    /// A restarted trainer has lost its copy, and is replayed from the start of a round. So the
    /// round's first reply has all rows, and the later ones only what has changed.
    pub is_first_of_round: bool,
}

/// What a release has done.
pub(crate) enum Release {
    /// No reply was waiting.
    Nothing,
    /// With the waker of whatever awaits the reply.
    Released(Option<Waker>),
}

impl CallTable {
    #[inline]
    pub fn insert(&mut self, signature: Signature, hold: Hold) -> CallId {
        let slot = self.vacant.pop().unwrap_or_else(|| self.add_entry());
        self.last_number += 1;
        let id = CallId { number: self.last_number, slot };
        self.entries[slot as usize].id = Some(id);
        self.reclaim(id, signature, hold);
        id
    }

    #[cold]
    fn add_entry(&mut self) -> u32 {
        // Most trainers have one call under way at a time, and there may be a million workers.
        self.entries.reserve_exact(usize::from(self.entries.is_empty()));
        self.entries.push(CallEntry::default());
        self.entries.len() as u32 - 1
    }

    /// Claims a call that is in progress, as a restarted trainer does.
    #[inline(always)]
    pub fn reclaim(&mut self, id: CallId, signature: Signature, hold: Hold) {
        self.claimed_calls += usize::from(signature.verb.is_call());
        let claim = &mut self.entries[id.slot as usize].claim;
        assert!(claim.is_none(), "a crash ends all claims");
        *claim = Some(Claim { signature, reply: None, is_released: false, hold, waker: None });
    }

    #[inline]
    fn entry(&mut self, id: CallId) -> Option<&mut CallEntry> {
        self.entries.get_mut(id.slot as usize).filter(|entry| entry.id == Some(id))
    }

    fn occupied(&self) -> impl Iterator<Item = (CallId, &CallEntry)> {
        self.entries.iter().filter_map(|entry| Some((entry.id?, entry)))
    }

    #[inline]
    pub fn claim(&mut self, id: CallId) -> Option<&mut Claim> {
        self.entry(id)?.claim.as_mut()
    }

    #[inline]
    pub fn progress(&mut self, id: CallId) -> Option<&mut Progress> {
        self.entry(id).map(|entry| &mut entry.progress)
    }

    /// Ends the claim, if there is one.
    #[inline]
    pub fn unclaim(&mut self, id: CallId) -> Option<Claim> {
        let claim = self.entry(id)?.claim.take()?;
        self.claimed_calls -= usize::from(claim.signature.verb.is_call());
        self.remove_if_over(id);
        Some(claim)
    }

    /// Nothing more is expected of others. Returns what was.
    #[inline(always)]
    pub fn complete(&mut self, id: CallId) -> Progress {
        let Some(progress) = self.progress(id).map(std::mem::take) else {
            return Progress::Nothing;
        };
        self.remove_if_over(id);
        progress
    }

    #[inline(always)]
    fn remove_if_over(&mut self, id: CallId) {
        let entry = &mut self.entries[id.slot as usize];
        if let CallEntry { claim: None, progress: Progress::Nothing, .. } = entry {
            entry.id = None;
            self.vacant.push(id.slot);
            if self.entries.len() > FEW_ENTRIES && self.vacant.len() == self.entries.len() {
                self.entries.clear();
                self.vacant.clear();
            }
        }
    }

    /// Stores a reply, unless the trainer has dropped the call.
    #[inline]
    pub fn put_reply(&mut self, id: CallId, reply: Reply, is_released: bool) {
        let Some(claim) = self.claim(id) else { return };
        debug_assert!(claim.reply.is_none(), "{} is answered twice", claim.signature);
        claim.reply = Some(reply);
        if is_released {
            claim.is_released = true;
        } else if claim.hold == Hold::Free {
            self.unreleased.push_back(id);
        }
    }

    /// Takes a claim out of a replay's order. If its reply is there, that waits to be released.
    pub fn set_free(&mut self, id: CallId) {
        let Some(claim) = self.claim(id) else { return };
        claim.hold = Hold::Free;
        if claim.reply.is_some() {
            self.unreleased.push_back(id);
        }
    }

    /// Releases the oldest reply, if there is one.
    #[inline]
    pub fn release_next(&mut self) -> Option<(CallId, Option<Waker>)> {
        let id = self.unreleased.pop_front()?;
        let waker = self.claim(id).and_then(|claim| {
            claim.is_released = true;
            claim.waker.take()
        });
        Some((id, waker))
    }

    /// Ends the claim, if the trainer may have the reply now. Otherwise the waker is kept for when it may.
    #[inline]
    pub fn take(&mut self, id: CallId, waker: &Waker) -> Option<(Reply, &Signature)> {
        let entry = self.entries.get_mut(id.slot as usize).filter(|entry| entry.id == Some(id))?;
        let claim = entry.claim.as_mut()?;
        let may = claim.hold == Hold::Due || (claim.hold == Hold::Free && claim.is_released);
        if !may || claim.reply.is_none() {
            claim.waker = Some(waker.clone());
            return None;
        }
        let reply = claim.reply.take()?;
        self.claimed_calls -= usize::from(claim.signature.verb.is_call());
        // A swap spares the copy of the whole claim that a move would make.
        let taken = self.taken.get_or_insert_with(|| claim.signature.clone());
        std::mem::swap(taken, &mut claim.signature);
        entry.claim = None;
        self.remove_if_over(id);
        Some((reply, self.taken.as_ref()?))
    }

    /// Ends all claims, and all progress that only the trainer had an interest in. Returns the calls
    /// that may have a timer set.
    pub fn crash(&mut self) -> Vec<CallId> {
        let mut timed = Vec::new();
        for id in Vec::from_iter(self.occupied().map(|(id, _)| id)) {
            self.unclaim(id);
            match self.progress(id) {
                Some(Progress::Sleep | Progress::Receive(_)) => timed.push(id),
                Some(Progress::Work(_)) => {}
                _ => continue,
            }
            self.complete(id);
        }
        self.unreleased.clear();
        timed
    }

    /// Forgets all that is expected of others. Their answers will find no call.
    pub fn clear(&mut self) {
        *self = CallTable { last_number: self.last_number, ..CallTable::default() };
    }

    /// What `pick` makes of each call's progress, oldest first.
    pub fn select<T>(&self, pick: impl Fn(&Progress) -> Option<T>) -> Vec<(CallId, T)> {
        let picked = self.occupied().filter_map(|(id, entry)| Some((id, pick(&entry.progress)?)));
        let mut picked = Vec::from_iter(picked);
        picked.sort_unstable_by_key(|call| call.0);
        picked
    }

    /// In no particular order.
    pub fn claims(&self) -> impl Iterator<Item = (CallId, &Claim)> {
        self.occupied().filter_map(|(id, entry)| Some((id, entry.claim.as_ref()?)))
    }

    /// The oldest call whose reply the trainer has neither taken nor dropped.
    pub fn oldest_call(&self) -> Option<&Signature> {
        if self.claimed_calls == 0 {
            return None;
        }
        let calls = self.claims().filter(|(_, claim)| claim.signature.verb.is_call());
        calls.min_by_key(|(id, _)| *id).map(|(_, claim)| &claim.signature)
    }

    /// The calls and delays that the trainer awaits, oldest first.
    pub fn awaited(&self) -> Vec<(CallId, &Signature, WaitsFor)> {
        let awaited = self.claims().filter(|(_, claim)| claim.waker.is_some());
        let mut awaited = Vec::from_iter(awaited.map(|(id, claim)| {
            (id, &claim.signature, self.entries[id.slot as usize].progress.waits_for())
        }));
        awaited.sort_unstable_by_key(|call| call.0);
        awaited
    }
}

impl Progress {
    fn waits_for(&self) -> WaitsFor {
        match *self {
            Progress::Meeting { number, .. } | Progress::Opening { number, .. } => {
                WaitsFor::Meeting(number)
            }
            Progress::Write(Write { needs: Some(needs), .. })
            | Progress::Read(PendingRead { needs, .. }) => WaitsFor::Clock(needs),
            _ => WaitsFor::Other,
        }
    }
}
