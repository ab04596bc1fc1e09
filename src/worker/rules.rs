//! The worker's rules, as the trainer's handles and the engine call them: what may start, whose
//! turn it is, and where each message goes.

use std::sync::Arc;
use std::task::Waker;

use super::answers;
use super::call_table::{Progress, Release, Turn};
use super::calls::{Calls, Start};
use super::checkpoints::{Checkpoints, Load};
use super::context::Context;
use super::crash_plan::CrashPlan;
use super::requests::Requests;
use super::spin::{Repetition, SpinCounter};
use crate::diagnosis;
use crate::error::{Error, ErrorKind};
use crate::observe::{Event, Observer};
use crate::payload::Form;
use crate::protocol::{
    CallId, Combine, Contribution, Effect, Membership, Operation, Outbox, Receive, Reply,
    Signature, Site, Spinning, ToWorker, Verb, WorkerId, WorldId,
};
use crate::settings::{FiniteCheck, Nanos, Settings, TableSpec};

/// Calls after which a worker lets the others run, though none had to wait.
const CALLS_PER_TURN: u32 = 512;

pub(crate) struct WorkerRules {
    pub(super) id: WorkerId,
    /// The time that the engine gave last.
    pub(super) now: Nanos,
    pub(super) phase: Phase,
    /// How often the worker has crashed.
    pub(super) incarnation: u32,
    pub(super) trainer: TrainerState,
    pub(super) calls: Calls,
    pub(super) observer: Observer,
    pub(super) requests: Requests,
    pub(super) checkpoints: Checkpoints,
    pub(super) crash_plan: CrashPlan,
    /// Whether the series already have what the set-up records, from an earlier attempt of the job.
    pub(super) has_recorded_set_up: bool,
    /// Whether its trainer's error has counted as a crash.
    pub(super) has_failed: bool,
    pub(super) settings: Arc<Settings>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Running,
    /// It has crashed, and is ready to start again at this time, if ever.
    Down {
        ready_at: Option<Nanos>,
    },
    /// The trainer has returned, and some of what it sent has not arrived.
    Returned,
    Retired,
    /// The run has ended without it.
    Dismissed,
}

/// What the rules keep about the running trainer, apart from its calls.
#[derive(Default)]
pub(super) struct TrainerState {
    pub(super) last_call: Option<(Verb, Site)>,
    /// What a dropped call has lost. It fails the run at the next call or at the return.
    pub(super) loss: Option<Error>,
    pub(super) calls_this_turn: u32,
    /// Whether it waits for the other actors to have a turn.
    pub(super) is_yielding: bool,
    pub(super) spin: SpinCounter,
    /// Receives made during a replay. One may have been dropped later in the log, and must not hold
    /// a message meanwhile, so they are submitted when the log has run out.
    pub(super) deferred_receives: Vec<(CallId, Receive)>,
}

/// What the trainer does.
impl WorkerRules {
    /// The trainer makes a call or starts a delay. `submit` follows if this says so, then `end_start`.
    #[inline]
    pub fn start(&mut self, signature: Signature, out: &mut Outbox) -> Start {
        let (verb, is_local) = (signature.verb, self.is_local(&signature));
        if verb.is_call() {
            if !self.admit(&signature, !is_local && verb.spec().is_some(), out) {
                return Start::DEAD;
            }
            if let Err(error) =
                self.checkpoints.admit(&signature, &self.calls.table, &self.settings)
            {
                self.fail(error, out);
                return Start::DEAD;
            }
        }
        let started = match is_local {
            true => Ok(Start::Submit(self.calls.table.insert(signature, Turn::Free))),
            false => self.calls.start(signature, !self.trainer.is_yielding),
        };
        let start = started.unwrap_or_else(|strayed| {
            self.fail(strayed, out);
            Start::DEAD
        });
        self.note_start(start.id());
        match start {
            _ if !verb.is_call() => self.count_spin(Repetition::Steps(1), out),
            Start::Submit(_)
                if matches!(
                    verb,
                    Verb::Send
                        | Verb::Add
                        | Verb::AddRows
                        | Verb::AddAsync
                        | Verb::AddRowsAsync
                        | Verb::AddReplicated
                ) =>
            {
                self.count_spin(Repetition::Steps(1), out)
            }
            Start::Submit(_) if !verb.receives() => self.count_spin(Repetition::Poll, out),
            _ => {}
        }
        self.submit_deferred(out);
        start
    }

    /// A call with a bad argument, whose reply is `error`. A replay refuses it again, so it is not
    /// logged.
    pub fn refuse(&mut self, signature: Signature, error: Error, out: &mut Outbox) -> Start {
        if !self.admit(&signature, false, out) {
            return Start::DEAD;
        }
        let id = self.calls.table.insert(signature, Turn::Free);
        self.note_start(id);
        self.count_spin(Repetition::Poll, out);
        self.calls.reply(id, Reply::Refused(error), !self.trainer.is_yielding);
        Start::Settled(id)
    }

    /// What comes before any call. Says whether the trainer is still running afterwards.
    #[inline]
    fn admit(&mut self, signature: &Signature, is_collective: bool, out: &mut Outbox) -> bool {
        if let Some(loss) = self.trainer.loss.take() {
            self.fail(loss, out);
            return false;
        }
        if let Some(reason) = self.crash_plan.before_call(self.incarnation, is_collective) {
            self.crash_plan.fired_at = Some(Box::new(signature.clone()));
            self.crash(reason, out);
            return false;
        }
        self.trainer.calls_this_turn += 1;
        if self.trainer.calls_this_turn == CALLS_PER_TURN {
            self.yield_turn(out);
        }
        self.trainer.last_call = Some((signature.verb, signature.site.clone()));
        true
    }

    /// Opening a table again and loading a checkpoint again involve nobody, and are not logged.
    #[inline]
    fn is_local(&self, call: &Signature) -> bool {
        match call.verb {
            Verb::Open => {
                call.table().is_some_and(|name| self.open_table(call.world, name).is_some())
            }
            verb if verb.loads() => self.checkpoints.first_load == Load::Done,
            _ => false,
        }
    }

    #[inline]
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

    #[inline]
    pub fn submit(&mut self, call: CallId, operation: Operation<'_>, out: &mut Outbox) {
        let at_once = if self.trainer.is_yielding { CallId::NONE } else { call };
        match operation {
            Operation::Receive(receive) if self.calls.is_replaying() => {
                self.trainer.deferred_receives.push((call, receive));
            }
            Operation::Collective(member, _)
                if self
                    .calls
                    .table
                    .claim(call)
                    .is_some_and(|claim| claim.signature.verb.loads()) =>
            {
                self.load(call, member, at_once, out)
            }
            operation => self.send(call, operation, at_once, out),
        }
    }

    /// Only a first load is a meeting, and only while no worker is lost.
    fn load(&mut self, call: CallId, member: &Membership, at_once: CallId, out: &mut Outbox) {
        let is_again = self.checkpoints.first_load == Load::Done;
        // Under MPI the worker holds no other's state, and after a loss it may have missed a checkpoint.
        // It holds tensors only in a run with crashes.
        let must_ask = match self.calls.table.claim(call).map(|claim| claim.signature.verb) {
            Some(Verb::LoadCheckpointAll) => {
                self.settings.process.is_some() || self.settings.regroups()
            }
            Some(Verb::LoadCheckpointTensors) => !self.settings.has_crashes(),
            _ => false,
        };
        if is_again && !must_ask {
            return self.calls.reply(
                call,
                Reply::Saved(self.checkpoints.latest.clone()),
                call == at_once,
            );
        }
        let is_alone =
            is_again || self.requests.losses.as_ref().is_some_and(|losses| losses.knows_of_any());
        let load = match is_alone {
            true => Operation::LoadAlone(member),
            false => Operation::Collective(member, Contribution::Nothing),
        };
        self.send(call, load, at_once, out);
    }

    #[inline]
    fn send(&mut self, call: CallId, operation: Operation<'_>, at_once: CallId, out: &mut Outbox) {
        // The trainer may have crashed while it prepared the data, or dropped a deferred receive.
        let Some(claim) = self.calls.table.claim(call) else { return };
        self.observer.note(self.now, Event::Submitted(call, &claim.signature, &operation));
        if claim.signature.verb.saves() && self.settings.restarts() {
            self.observer.note(self.now, Event::Checkpointing(self.checkpoints.version + 1));
        }
        let check = self.settings.finite_check;
        if let Some(error) = diagnosis::not_finite(&claim.signature, &operation, check) {
            out.push(Effect::Fail(error.on_rank(self.id.index())));
        }
        let scale = claim.signature.scale(self.settings.scale);
        let (requests, mut cx) = self.context(out);
        (cx.at_once, cx.scale) = (at_once, scale);
        requests.submit(call, operation, &mut cx);
    }

    #[inline]
    fn submit_deferred(&mut self, out: &mut Outbox) {
        if !self.trainer.deferred_receives.is_empty() && !self.calls.is_replaying() {
            for (call, receive) in std::mem::take(&mut self.trainer.deferred_receives) {
                self.send(call, Operation::Receive(receive), CallId::NONE, out);
            }
        }
    }

    /// The call that was started last has left, or has been refused.
    #[inline]
    pub fn end_start(&mut self, call: CallId, out: &mut Outbox) {
        if let Some(reason) = self.crash_plan.after_call(self.incarnation) {
            let signature = self.calls.table.claim(call).map(|claim| claim.signature.clone());
            self.crash_plan.fired_at = signature.map(Box::new);
            self.crash(reason, out);
        }
    }

    /// Gives the trainer its reply, if it may have it now.
    #[inline]
    pub fn take(&mut self, call: CallId, waker: &Waker, out: &mut Outbox) -> Option<Reply> {
        let (mut reply, verb) = self.calls.take(call, waker, |reply, receive| {
            let Reply::Matched(filter) = *reply else { return };
            let message = self.requests.inbox.take(call, filter);
            let bytes = message.bytes(receive.scale(self.settings.scale));
            self.observer.note(self.now, Event::Received(bytes));
            *reply = Reply::Message(Some(message));
        })?;
        self.observer.note(self.now, Event::Closed(call, verb));
        self.submit_deferred(out);
        if self.checkpoints.since_resume.is_some() && verb.is_call() && verb != Verb::Open {
            self.checkpoints.since_resume = None;
        }
        match &mut reply {
            Reply::Message(None) => self.count_spin(Repetition::Poll, out),
            Reply::Saved(saved) => {
                let begins_round = self.checkpoints.on_take(
                    verb,
                    saved,
                    self.calls.replay.is_some(),
                    &self.settings,
                );
                if begins_round {
                    self.crash_plan.set_version(self.checkpoints.version);
                }
            }
            Reply::Lost(..) if verb.saves() => self.checkpoints.under_way = None,
            Reply::World(member) if verb == Verb::Regroup => {
                self.requests
                    .losses
                    .iter_mut()
                    .for_each(|losses| losses.newest = Some(member.clone()));
            }
            _ => {}
        }
        Some(reply)
    }

    /// Says that `error` came from the call whose reply the trainer took last.
    pub fn blame_taken(&self, error: Error) -> Error {
        self.calls.taken.as_ref().expect("a reply has been taken").blame(error)
    }

    /// The trainer has dropped a call or a delay without taking its reply.
    pub fn drop_call(&mut self, call: CallId, borrows_buffer: bool, out: &mut Outbox) {
        let Some(claim) = self.calls.table.unclaim(call) else { return };
        let verb = claim.signature.verb;
        self.observer.note(self.now, Event::Closed(call, verb));
        let (requests, mut cx) = self.context(out);
        requests.on_drop(call, claim.reply.as_ref(), &mut cx);
        if verb.receives() {
            self.count_spin(Repetition::Poll, out);
        }
        let loss = match claim.reply {
            Some(Reply::Refused(error)) => diagnosis::dropped_refusal(&error),
            Some(Reply::Saved(_) | Reply::Lost(..)) if verb.saves() => {
                return self.checkpoints.under_way = None;
            }
            _ if borrows_buffer => diagnosis::dropped_buffer(),
            _ => return,
        };
        self.trainer.loss.get_or_insert(claim.signature.blame(loss));
    }

    pub fn record(&mut self, series: &str, step: u64, value: f64) {
        if !self.has_recorded_set_up || self.checkpoints.first_load == Load::Done {
            self.note(Event::Recorded { series, step, value });
        }
    }

    pub fn on_panic(&self, message: &str, out: &mut Outbox) {
        self.fail(diagnosis::panicked(self.trainer.last_call.as_ref(), message), out);
    }

    pub fn fail(&self, error: Error, out: &mut Outbox) {
        out.push(Effect::Fail(error.on_rank(self.id.index())));
    }

    #[inline]
    fn count_spin(&mut self, repetition: Repetition, out: &mut Outbox) {
        if let Some(what) = self.trainer.spin.count(self.now, repetition) {
            let last_call = self.trainer.last_call.clone();
            out.push(Effect::Spinning(Box::new(Spinning { worker: self.id, what, last_call })));
        }
    }
}

/// What the engine does.
impl WorkerRules {
    #[inline]
    pub fn set_time(&mut self, now: Nanos) {
        self.now = now;
    }

    #[inline(always)]
    pub fn note(&mut self, event: Event<'_>) {
        self.observer.note(self.now, event);
    }

    /// Handles a message from another actor or from the engine.
    pub fn handle(&mut self, message: ToWorker, out: &mut Outbox) {
        if let ToWorker::Reply { call, .. } = message
            && self.checkpoints.under_way.is_some()
            && let Some(Progress::Meeting { verb, .. }) = self.calls.table.progress(call)
            && verb.saves()
            && self.calls.table.claim(call).is_none()
            && !self.calls.is_replaying()
        {
            // A checkpoint that the trainer has dropped was under way until now.
            self.checkpoints.under_way = None;
        }
        if self.settings.finite_check == FiniteCheck::All
            && let ToWorker::Reply { call, reply: Reply::Data(result), .. } = &message
            && let Some(claim) = self.calls.table.claim(*call)
            && claim.signature.verb.combine() == Some(Combine::Fold)
            && let Some(index) = result.non_finite().next()
        {
            let is_share = claim.signature.verb == Verb::ReduceScatter;
            let error = diagnosis::reduction_overflowed(&claim.signature, result, index, is_share);
            self.fail(error, out);
        }
        let (requests, mut cx) = self.context(out);
        let cx = &mut cx;
        match message {
            ToWorker::Reply { call, reply, bytes } => {
                cx.note(Event::Received(bytes));
                requests.on_reply(call, reply, cx);
            }
            ToWorker::Answer { call, part, data, ids } => {
                answers::on_answer(call, part, (data, ids), &mut requests.tables, cx)
            }
            ToWorker::Receipt(call, receipt) => requests.lanes.on_receipt(call, receipt, cx),
            ToWorker::Message { sender, wait, generation, message } => {
                requests.on_message((sender, wait, generation), message, cx)
            }
            ToWorker::Lost { worker, generation, sent } => {
                requests.on_loss(worker, generation, sent, cx)
            }
            ToWorker::TableOpened(id, spec) => {
                _ = requests.tables.learn_of(id, spec, &mut requests.lanes)
            }
            ToWorker::Snapshot => requests.snapshot(cx),
            ToWorker::Restore { snapshot, answer_to } => requests.restore(*snapshot, answer_to, cx),
            ToWorker::Alarm(call) => requests.on_alarm(call, cx),
            ToWorker::Worked { call, panic } => self.on_worked(call, panic, out),
            ToWorker::Resume => self.trainer.is_yielding = false,
            ToWorker::Crash { incarnation, is_planned } => {
                self.on_crash_time(incarnation, is_planned, out)
            }
            ToWorker::Noticed => self.on_noticed(out),
            ToWorker::Restart => self.begin_incarnation(out),
            ToWorker::Admitted(admission) => self.on_admitted(*admission),
            ToWorker::Dismissed => self.on_dismissed(out),
        }
        self.retire_if_settled(out);
    }

    /// The work of an incarnation that has crashed since is no longer in the table.
    fn on_worked(&mut self, call: CallId, panic: Option<String>, out: &mut Outbox) {
        let Progress::Work(site) = self.calls.table.complete(call) else { return };
        self.note(Event::Worked(call));
        match panic.map(|message| format!("compute at {site} panicked: {message}")) {
            None => self.calls.reply(call, Reply::Done, false),
            Some(message) => self.fail(Error::new(ErrorKind::Panic, message), out),
        }
    }

    /// The worker has its thread again, after the others had a chance at it.
    pub fn begin_turn(&mut self) {
        self.trainer.calls_this_turn = 0;
    }

    /// The trainer is at rest, and may have one more reply.
    #[inline]
    pub fn release_next(&mut self, out: &mut Outbox) -> Release {
        let release = self.calls.release_next().unwrap_or_else(|strayed| {
            self.fail(strayed, out);
            Release::Nothing
        });
        self.submit_deferred(out);
        release
    }

    /// The trainer has woken itself so many `times` in a row, and must let the others run.
    pub fn on_self_wakes(&mut self, times: u32, out: &mut Outbox) {
        self.yield_turn(out);
        self.count_spin(Repetition::Steps(times), out);
    }

    /// Holds the trainer back until the messages now on their way have been handled.
    fn yield_turn(&mut self, out: &mut Outbox) {
        if !std::mem::replace(&mut self.trainer.is_yielding, true) {
            out.push(Effect::to_worker(self.id, ToWorker::Resume));
        }
    }

    #[inline]
    pub(super) fn context<'a>(
        &'a mut self,
        out: &'a mut Outbox,
    ) -> (&'a mut Requests, Context<'a>) {
        let WorkerRules { id, now, calls, observer, requests, settings, .. } = self;
        let (worker, now, scale, at_once) = (*id, *now, settings.scale, CallId::NONE);
        (requests, Context { worker, now, settings, scale, calls, observer, out, at_once })
    }
}

/// Questions, which change nothing.
impl WorkerRules {
    /// The time that the engine gave last.
    pub fn now(&self) -> Nanos {
        self.now
    }

    pub fn incarnation(&self) -> u32 {
        self.incarnation
    }

    /// Whether what the trainer of this incarnation does still has an effect.
    #[inline]
    pub fn is_alive(&self, incarnation: u32) -> bool {
        incarnation == self.incarnation && self.phase == Phase::Running
    }

    /// Whether the trainer may be polled.
    #[inline]
    pub fn may_run(&self) -> bool {
        self.phase == Phase::Running && !self.trainer.is_yielding
    }

    /// Whether nothing but another actor can make this worker go on.
    pub fn depends_on_others(&self) -> bool {
        let mut claims = self.calls.table.claims();
        self.phase != Phase::Running
            || claims.any(|(_, claim)| claim.waker.is_some() && claim.signature.verb.is_call())
    }

    pub fn version(&self) -> u64 {
        self.checkpoints.version
    }

    /// The world in which a new shared table is opened, if not that of the handle.
    pub fn newest_world(&self) -> Option<&Arc<Membership>> {
        self.requests.losses.as_ref()?.newest.as_ref()
    }

    pub fn is_first_load_unfinished(&self) -> bool {
        self.checkpoints.first_load == Load::Unfinished
    }

    /// The table that opening this name would return without a meeting, real or replayed.
    pub fn open_table(&self, world: WorldId, name: &Arc<str>) -> Option<Arc<TableSpec>> {
        let is_replayed =
            self.calls.replay.as_ref().is_some_and(|replay| replay.expects_open(world, name));
        let place = self.requests.tables.find(world, name).filter(|_| !is_replayed)?;
        Some(self.requests.tables.opened[place].spec.clone())
    }
}
