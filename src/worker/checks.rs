//! The long way through a worker's rules, which a plain call does not take: planned crashes, the replay,
//! the order of checkpoints, labels, the timeline, the journal, and results that must be finite.

use super::call_table::{Hold, Progress};
use super::calls::Start;
use super::checkpoints::Load;
use super::rules::WorkerRules;
use super::spin::Repetition;
use crate::diagnosis;
use crate::error::Error;
use crate::observe::Event;
use crate::payload::Form;
use crate::protocol::{
    CallId, Combine, Contribution, Membership, Operation, Outbox, Receivers, Reply, Signature,
    Spec, Verb,
};
use crate::settings::{FiniteCheck, check_factor};

impl WorkerRules {
    /// Whether even a call that has no labels, and is no duty of the coordinator's, takes the long way.
    #[inline]
    pub(super) fn has_checks(&self) -> bool {
        self.checks_all_calls | self.trainer.loss.is_some() | self.checkpoints.is_busy()
    }

    /// The first half of a start. The trainer may prepare its data before `submit` follows.
    pub fn admit(&mut self, signature: Signature, out: &mut Outbox) -> Start {
        let verb = signature.verb;
        if let Some(factor) = signature.factor().filter(|_| verb.is_call())
            && let Err(error) = check_factor("the factor given to scaled", factor)
        {
            return self.refuse(signature, error, out);
        }
        let is_local = self.is_local(&signature);
        if !self.survives_until(&signature, !is_local && verb.spec().is_some(), out) {
            return Start::DEAD;
        }
        let may_start = self.checkpoints.admit(&signature, &self.calls.table, &self.settings);
        let started = may_start.and_then(|()| match is_local {
            true => Ok(Start::Submit(self.calls.table.insert(signature, Hold::Free))),
            false => self.calls.start(signature, !self.trainer.is_yielding),
        });
        let start = started.unwrap_or_else(|error| {
            self.fail(error, out);
            Start::DEAD
        });
        self.note_start(start.id());
        if start.is_to_submit() || !verb.is_call() {
            self.count_start(verb, out);
        }
        self.submit_deferred(out);
        start
    }

    /// `admit` for a call with a bad argument, whose reply is `error`. A replay refuses it again, so it is
    /// not logged.
    pub fn refuse(&mut self, signature: Signature, error: Error, out: &mut Outbox) -> Start {
        if !self.survives_until(&signature, false, out) {
            return Start::DEAD;
        }
        let call = self.calls.table.insert(signature, Hold::Free);
        self.note_start(call);
        self.count_spin(Repetition::Poll, out);
        self.calls.reply(call, Reply::Refused(error), !self.trainer.is_yielding);
        Start::Settled(call)
    }

    /// Says whether the trainer gets as far as this call, with no failure and no crash.
    fn survives_until(&mut self, call: &Signature, is_collective: bool, out: &mut Outbox) -> bool {
        if let Some(loss) = self.trainer.loss.take_if(|_| call.verb.is_call()) {
            self.fail(loss, out);
            return false;
        }
        if call.is_crash_point()
            && let Some(reason) = self.crash_plan.before_call(self.incarnation, is_collective)
        {
            self.crash_plan.fired_at = Some(Box::new(call.clone()));
            self.crash(reason, out);
            return false;
        }
        self.count_call(call, out);
        true
    }

    /// Opening a table again and loading a checkpoint again involve nobody, and are not logged.
    fn is_local(&self, call: &Signature) -> bool {
        match call.table() {
            Some(name) if call.verb == Verb::Open => self.open_table(call.world, name).is_some(),
            _ => call.verb.loads() && self.checkpoints.first_load == Load::Done,
        }
    }

    fn note_start(&mut self, call: CallId) {
        if let Some(claim) = self.calls.table.claim(call) {
            self.observer.note(self.now, Event::Started(call, &claim.signature));
        }
    }

    /// Corrects the form of a call whose data the trainer has only now prepared.
    pub fn set_form(&mut self, call: CallId, form: Form) {
        if let Some(claim) = self.calls.table.claim(call) {
            claim.signature.form = form;
        }
    }

    /// The second half of a start, with an `operation` if the first has asked for one.
    pub fn submit(
        &mut self,
        start: Start,
        operation: Option<Operation<'_>>,
        out: &mut Outbox,
    ) -> CallId {
        let call = start.id();
        let Some(claim) = self.calls.table.claim(call) else { return call };
        let (verb, is_crash_point) = (claim.signature.verb, claim.signature.is_crash_point());
        match operation {
            Some(Operation::Receive(receive)) if self.calls.is_replaying() => {
                self.trainer.deferred_receives.push((call, receive));
            }
            Some(Operation::Collective(member, _)) if verb.loads() => {
                self.load(call, verb, member, out)
            }
            Some(operation) => self.note_and_send(call, operation, !self.trainer.is_yielding, out),
            None => {}
        }
        if is_crash_point && let Some(reason) = self.crash_plan.after_call(self.incarnation) {
            let signature = self.calls.table.claim(call).map(|claim| claim.signature.clone());
            self.crash_plan.fired_at = signature.map(Box::new);
            self.crash(reason, out);
        }
        call
    }

    /// Only a first load is a collective, and only while no worker is lost.
    fn load(&mut self, call: CallId, verb: Verb, member: &Membership, out: &mut Outbox) {
        let is_again = self.checkpoints.first_load == Load::Done;
        let may_end_at_once = !self.trainer.is_yielding;
        let must_ask = match verb {
            // Under MPI the worker holds no other's state, and after a loss it may have missed a checkpoint.
            Verb::LoadCheckpointAll => self.settings.process.is_some() || self.settings.regroups(),
            // It holds tensors only in a run with crashes.
            Verb::LoadCheckpointTensors => !self.settings.has_crashes(),
            _ => false,
        };
        if is_again && !must_ask {
            let reply = Reply::Saved(self.checkpoints.latest.clone());
            return self.calls.reply(call, reply, may_end_at_once);
        }
        let has_lost_any =
            self.requests.losses.as_ref().is_some_and(|losses| losses.knows_of_any());
        let load = match is_again || has_lost_any {
            true => Operation::LoadAlone(member),
            false => Operation::Collective(member, Contribution::Nothing),
        };
        self.note_and_send(call, load, may_end_at_once, out);
    }

    fn note_and_send(
        &mut self,
        call: CallId,
        operation: Operation<'_>,
        may_end_at_once: bool,
        out: &mut Outbox,
    ) {
        // The trainer may have dropped a deferred receive.
        let Some(claim) = self.calls.table.claim(call) else { return };
        self.observer.note(self.now, Event::Submitted(call, &claim.signature, &operation));
        if claim.signature.verb.saves() && self.settings.restarts() {
            self.observer.note(self.now, Event::Checkpointing(self.checkpoints.version + 1));
        }
        self.send(call, operation, may_end_at_once, out);
    }

    pub(super) fn submit_deferred(&mut self, out: &mut Outbox) {
        if !self.trainer.deferred_receives.is_empty() && !self.calls.is_replaying() {
            for (call, receive) in std::mem::take(&mut self.trainer.deferred_receives) {
                self.note_and_send(call, Operation::Receive(receive), false, out);
            }
        }
    }

    /// The reply to a collective has come.
    pub(super) fn check_reply(&mut self, call: CallId, reply: &Reply, out: &mut Outbox) {
        if let Some(Progress::Meeting { verb, .. }) = self.calls.table.progress(call)
            && verb.saves()
            && self.calls.table.claim(call).is_none()
            && !self.calls.is_replaying()
        {
            // A checkpoint that the trainer has dropped was under way until now.
            self.checkpoints.under_way = None;
        }
        if self.settings.finite_check == FiniteCheck::All
            && let Reply::Data(result) = reply
            && let Some(claim) = self.calls.table.claim(call)
            && let Some(Spec { combine: Combine::Fold, receivers, .. }) =
                claim.signature.verb.spec()
            && let Some(index) = result.non_finite().next()
        {
            let is_share = receivers == Receivers::EachItsShare;
            let error = diagnosis::reduction_overflowed(&claim.signature, result, index, is_share);
            self.fail(error, out);
        }
    }

    /// The trainer takes this reply.
    pub(super) fn check_end(
        &mut self,
        call: CallId,
        verb: Verb,
        reply: &mut Reply,
        out: &mut Outbox,
    ) {
        if let Some(replay) = &mut self.calls.replay {
            replay.on_take(call, verb, reply, &mut self.calls.table);
        }
        self.note(Event::Closed(call, verb));
        self.submit_deferred(out);
        if verb.is_call() && verb != Verb::Open {
            self.checkpoints.since_resume = None;
        }
        match (reply, &mut self.requests.losses) {
            (Reply::Saved(saved), _) => {
                let replays = self.calls.replay.is_some();
                if self.checkpoints.on_take(verb, saved, replays, &self.settings) {
                    self.crash_plan.set_version(self.checkpoints.version);
                }
            }
            (Reply::Lost(..), _) if verb.saves() => self.checkpoints.under_way = None,
            (Reply::World(member), Some(losses)) if verb == Verb::Regroup => {
                losses.newest = Some(member.clone());
            }
            _ => {}
        }
    }
}
