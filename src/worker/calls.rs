//! A call from its start until the trainer has its reply: the table of calls with the replay layer round
//! it, and the context in which the other parts of the rules work on them.

use super::call_table::{CallTable, Hold, Progress};
use super::replay::Replay;
use crate::diagnosis::Strayed;
use crate::error::Result;
use crate::observe::{Event, Observer};
use crate::protocol::{CallId, Caller, Outbox, Reply, Signature, WorkerId};
use crate::settings::{Nanos, Scale, Settings};

pub(super) struct Calls {
    pub table: CallTable,
    pub replay: Option<Box<Replay>>,
}

/// How a call goes on after its start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Start {
    /// Its operation is to be submitted.
    Submit(CallId),
    /// Nothing is to be sent: it was refused, or an earlier incarnation sent it.
    Settled(CallId),
}

impl Start {
    /// A call made by a trainer that has already crashed is never sent and never completes.
    pub const DEAD: Start = Start::Settled(CallId::NONE);

    pub fn is_to_submit(self) -> bool {
        matches!(self, Start::Submit(_))
    }

    pub fn id(self) -> CallId {
        let (Start::Submit(id) | Start::Settled(id)) = self;
        id
    }
}

impl Calls {
    pub fn is_replaying(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| replay.is_replaying())
    }

    /// How many rounds the replay's log has begun, or 0 without one.
    pub fn round(&self) -> u64 {
        self.replay.as_ref().map_or(0, |replay| replay.round())
    }

    /// Starts a call or a delay. `Err` if a restarted trainer strays with it. A reply that the log
    /// has can be taken at once if `may_end_at_once`.
    #[inline]
    pub fn start(&mut self, signature: Signature, may_end_at_once: bool) -> Result<Start> {
        let Some(replay) = &mut self.replay else {
            return Ok(Start::Submit(self.table.insert(signature, Hold::Free)));
        };
        replay.start(signature, may_end_at_once, &mut self.table)
    }

    /// The call's reply has come.
    #[inline(always)]
    pub fn reply(&mut self, id: CallId, reply: Reply, is_released: bool) {
        if let Some(replay) = &mut self.replay {
            replay.on_reply(id, &reply);
        }
        self.table.put_reply(id, reply, is_released);
    }

    /// `Err` if the trainer has returned with less done than an earlier incarnation had.
    pub fn check_return(&self) -> Result<()> {
        let Some(replay) = &self.replay else { return Ok(()) };
        replay.check_nothing_is_left(Strayed::Returned)
    }
}

pub(super) struct Context<'a> {
    pub worker: WorkerId,
    pub now: Nanos,
    pub settings: &'a Settings,
    /// That of the call that the trainer is making, or else the run's.
    pub scale: Scale,
    pub calls: &'a mut Calls,
    pub observer: &'a mut Observer,
    pub out: &'a mut Outbox,
    /// The call that the trainer is making, if it may have the reply without waiting for a release.
    pub at_once: CallId,
}

impl Context<'_> {
    pub fn caller(&self, call: CallId) -> Caller {
        Caller { worker: self.worker, call }
    }

    #[inline(always)]
    pub fn note(&mut self, event: Event<'_>) {
        self.observer.note(self.now, event);
    }

    /// Notes what the call, which has just started, waits for.
    #[inline]
    pub fn expect(&mut self, call: CallId, progress: Progress) {
        *self.calls.table.progress(call).expect("the call has just started") = progress;
    }

    /// An answer has come for a call that is not waiting for one.
    pub fn assert_forgotten(&self, call: CallId) {
        assert!(self.settings.regroups(), "only a loss makes a worker forget {call:?}");
    }

    #[inline]
    pub fn reply(&mut self, call: CallId, reply: Reply) {
        self.calls.reply(call, reply, call == self.at_once);
    }
}
