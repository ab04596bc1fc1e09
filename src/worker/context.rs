//! What the parts of a worker's rules work on while they handle one call or one message.

use super::call_table::Progress;
use super::calls::Calls;
use crate::observe::{Event, Observer};
use crate::protocol::{CallId, Caller, Outbox, Reply, WorkerId};
use crate::settings::{Nanos, Scale, Settings};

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
