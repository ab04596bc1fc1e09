//! The worker's rules, as the trainer's handles and the engine call them: what may start, whose
//! turn it is, and when the worker crashes, restarts and retires.

use std::sync::Arc;
use std::task::Waker;

use super::call_table::{CallTable, Progress, Release, Turn};
use super::calls::{Calls, Start};
use super::checkpoints::{Checkpoints, Load};
use super::context::Context;
use super::crash_plan::CrashPlan;
use super::report::{self, WorkerReport};
use super::requests::Requests;
use super::spin::{Repetition, SpinCounter};
use super::tables;
use crate::diagnosis::{self, Activity};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{Event, Observer};
use crate::payload::Form;
use crate::protocol::{
    CallId, Collective, Effect, Filter, Operation, Outbox, Reply, Signature, Site, Spinning, Timer,
    ToWorker, Verb, When, WorkerId, WorldId,
};
use crate::settings::{Nanos, Settings, TableSpec};

/// Calls after which a worker lets the others run, though none had to wait.
const CALLS_PER_TURN: u32 = 512;
/// Restarts without a new checkpoint, after which the run would probably never end.
const MOST_RESTARTS: u32 = 1000;

pub(crate) struct WorkerRules {
    id: WorkerId,
    /// The time that the engine gave last.
    now: Nanos,
    phase: Phase,
    /// How often the worker has crashed.
    incarnation: u32,
    trainer: TrainerState,
    calls: Calls,
    observer: Observer,
    requests: Requests,
    checkpoints: Checkpoints,
    crash_plan: CrashPlan,
    /// The warning for its first payload that should have been scaled, and was too small.
    unscaled: Option<Box<str>>,
    settings: Arc<Settings>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// It has crashed, and waits to be started again.
    Down,
    /// The trainer has returned, and some of what it sent has not arrived.
    Returned,
    Retired,
}

/// What the rules keep about the running trainer, apart from its calls.
#[derive(Default)]
struct TrainerState {
    last_call: Option<(Verb, Site)>,
    /// What a dropped call has lost. It fails the run at the next call or at the return.
    loss: Option<Error>,
    calls_this_turn: u32,
    /// Whether it waits for the other actors to have a turn.
    is_yielding: bool,
    spin: SpinCounter,
    /// Receives made during a replay. One may have been dropped later in the log, and must not hold
    /// a message meanwhile, so they are submitted when the log has run out.
    deferred_receives: Vec<(CallId, Filter, Option<Nanos>)>,
}

/// What the trainer does.
impl WorkerRules {
    /// The trainer makes a call or starts a delay. `submit` follows if this says so, then `end_start`.
    #[inline]
    pub fn start(&mut self, signature: Signature, out: &mut Outbox) -> Start {
        let (verb, is_local) = (signature.verb, self.is_local(&signature));
        if verb.is_call() {
            if !self.admit(&signature, !is_local && verb.is_collective(), out) {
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
            Start::Submit(_) if verb.writes() => self.count_spin(Repetition::Steps(1), out),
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
        if self.crash_plan.before_call(self.incarnation, is_collective) {
            self.crash(out);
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
            Verb::LoadCheckpoint => self.checkpoints.first_load == Load::Done,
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
            Operation::Receive { filter, deadline } if self.calls.is_replaying() => {
                self.trainer.deferred_receives.push((call, filter, deadline));
            }
            Operation::Collective(_, Collective::LoadCheckpoint)
                if self.checkpoints.first_load == Load::Done =>
            {
                self.calls.reply(call, Reply::Saved(None), call == at_once);
            }
            operation => self.send(call, operation, at_once, out),
        }
    }

    #[inline]
    fn send(&mut self, call: CallId, operation: Operation<'_>, at_once: CallId, out: &mut Outbox) {
        // The trainer may have crashed while it prepared the data, or dropped a deferred receive.
        let Some(claim) = self.calls.table.claim(call) else { return };
        self.observer.note(self.now, Event::Submitted(&claim.signature, &operation));
        if self.settings.checks_finite
            && let Some(error) = diagnosis::not_finite(&claim.signature, &operation)
        {
            out.push(Effect::Fail(error.on_rank(self.id.index())));
        }
        let scale = claim.signature.scale(self.settings.scale);
        if self.unscaled.is_none() && scale.factor() != 1.0 {
            self.unscaled = diagnosis::left_unscaled(&claim.signature, &operation, scale);
        }
        let (requests, mut cx) = self.context(out);
        (cx.at_once, cx.scale) = (at_once, scale);
        requests.submit(call, operation, &mut cx);
    }

    #[inline]
    fn submit_deferred(&mut self, out: &mut Outbox) {
        if !self.trainer.deferred_receives.is_empty() && !self.calls.is_replaying() {
            for (call, filter, deadline) in std::mem::take(&mut self.trainer.deferred_receives) {
                self.send(call, Operation::Receive { filter, deadline }, CallId::NONE, out);
            }
        }
    }

    /// The call that was started last has left, or has been refused.
    #[inline]
    pub fn end_start(&mut self, out: &mut Outbox) {
        if self.crash_plan.after_call(self.incarnation) {
            self.crash(out);
        }
    }

    /// Gives the trainer its reply, if it may have it now.
    #[inline]
    pub fn take(
        &mut self,
        call: CallId,
        waker: &Waker,
        out: &mut Outbox,
    ) -> Option<(Reply, Signature)> {
        let (mut reply, signature) = self.calls.take(call, waker, |reply, receive| {
            let Reply::Matched(filter) = reply else { return reply };
            let message = self.requests.inbox.take(call, filter);
            let bytes = message.bytes(receive.scale(self.settings.scale));
            self.observer.note(self.now, Event::Received(bytes));
            Reply::Message(Some(message))
        })?;
        self.observer.note(self.now, Event::Closed(call, signature.verb));
        self.submit_deferred(out);
        match &mut reply {
            Reply::Message(None) => self.count_spin(Repetition::Poll, out),
            Reply::Saved(saved) => {
                if self.checkpoints.on_take(signature.verb, saved.take()) {
                    self.crash_plan.set_version(Some(self.checkpoints.version));
                }
                *saved = self.checkpoints.latest.clone();
            }
            _ => {}
        }
        Some((reply, signature))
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
            Some(Reply::Saved(_)) if verb == Verb::Checkpoint => {
                return self.checkpoints.under_way = None;
            }
            _ if borrows_buffer => diagnosis::dropped_buffer(),
            _ => return,
        };
        self.trainer.loss.get_or_insert(claim.signature.blame(loss));
    }

    pub fn on_return(&mut self, result: Result<()>, out: &mut Outbox) {
        let loss = self.trainer.loss.take().map_or(Ok(()), Err);
        if let Err(error) = result.and(loss).and_then(|()| self.calls.check_return()) {
            return self.fail(error, out);
        }
        if self.crash_plan.at_return(self.now) {
            return self.crash(out);
        }
        (self.calls.replay, self.phase) = (None, Phase::Returned);
        let (requests, mut cx) = self.context(out);
        requests.tables.close(&mut requests.lanes, &mut cx);
        self.retire_if_settled(out);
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
    pub fn new(
        id: WorkerId,
        settings: &Arc<Settings>,
        observer: Observer,
        out: &mut Outbox,
    ) -> Self {
        let planned = settings.crashes.get(&id.index()).cloned().unwrap_or_default();
        let mut rules = WorkerRules {
            id,
            now: 0,
            phase: Phase::Down,
            incarnation: 0,
            trainer: TrainerState::default(),
            calls: Calls {
                table: CallTable::default(),
                replay: settings.has_crashes().then(Box::default),
            },
            observer,
            requests: Requests::default(),
            checkpoints: Checkpoints::default(),
            crash_plan: CrashPlan::new(planned),
            unscaled: None,
            settings: settings.clone(),
        };
        rules.begin_incarnation(out);
        rules
    }

    #[inline]
    pub fn set_time(&mut self, now: Nanos) {
        self.now = now;
    }

    #[inline]
    pub fn note(&mut self, event: Event<'_>) {
        self.observer.note(self.now, event);
    }

    /// Handles a message from another actor or from the engine.
    pub fn handle(&mut self, message: ToWorker, out: &mut Outbox) {
        if let ToWorker::Reply { call, reply: Reply::Saved(Some(_)), .. } = message
            && self.calls.table.claim(call).is_none()
            && !self.calls.is_replaying()
        {
            // A checkpoint that the trainer has dropped was under way until now.
            self.checkpoints.under_way = None;
        }
        if self.settings.checks_finite
            && let ToWorker::Reply { call, reply: Reply::Data(result), .. } = &message
            && let Some(claim) = self.calls.table.claim(*call)
            && let Some(error) = diagnosis::reduction_not_finite(&claim.signature, result)
        {
            self.fail(error, out);
        }
        let (requests, mut cx) = self.context(out);
        let cx = &mut cx;
        match message {
            ToWorker::Reply { call, reply, bytes } => {
                cx.note(Event::Received(bytes));
                requests.on_reply(call, reply, cx);
            }
            ToWorker::Answer { call, part, data } => tables::on_answer(call, part, data, cx),
            ToWorker::Receipt(call, receipt) => requests.lanes.on_receipt(call, receipt, cx),
            ToWorker::Message(sender, wait, message) => {
                requests.on_message(sender, wait, message, cx)
            }
            ToWorker::Snapshot => requests.snapshot(cx),
            ToWorker::Restore { snapshot, answer_to } => requests.restore(*snapshot, answer_to, cx),
            ToWorker::Alarm(call) => requests.on_alarm(call, cx),
            ToWorker::Worked { call, panic } => self.on_worked(call, panic, out),
            ToWorker::Resume => self.trainer.is_yielding = false,
            ToWorker::Crash { incarnation, is_planned } => {
                if self.is_alive(incarnation) && (!is_planned || self.crash_plan.at_time(self.now))
                {
                    self.crash(out);
                }
            }
            ToWorker::Restart => self.begin_incarnation(out),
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

    fn begin_incarnation(&mut self, out: &mut Outbox) {
        assert!(self.phase == Phase::Down, "only a worker that is down starts");
        self.phase = Phase::Running;
        if self.calls.replay.is_some() {
            self.note(Event::Restarted);
            let (at, planned) = (self.now, self.crash_plan.on_start(self.now));
            out.push(Effect::Started {
                worker: self.id,
                incarnation: self.incarnation,
                at,
                planned,
            });
        }
    }

    /// Ends this incarnation at once. Its trainer may be in the middle of a poll, and may still use
    /// its handles; they carry the number of their incarnation, and do nothing from now on.
    fn crash(&mut self, out: &mut Outbox) {
        self.note(Event::Crashed);
        (self.phase, self.incarnation) = (Phase::Down, self.incarnation + 1);
        let timed = self.calls.table.crash().into_iter();
        out.extend(timed.map(|call| Effect::CancelTimer(Timer::Alarm(self.id, call))));
        out.push(Effect::Crashed(self.id));
        out.push(Effect::SetTimer(
            Timer::Restart(self.id),
            When::After(self.settings.restart_delay),
        ));
        let trainer = &mut self.trainer;
        (trainer.last_call, trainer.loss, trainer.deferred_receives) = (None, None, Vec::new());
        self.requests.inbox.cancel_all();
        self.calls.replay.as_mut().expect("a run with crashes keeps a log").rewind();
        self.crash_plan.set_version(None);
        self.checkpoints.on_crash();
        if self.checkpoints.restarts_since == MOST_RESTARTS {
            self.fail(diagnosis::too_many_restarts(MOST_RESTARTS, self.now), out);
        }
    }

    #[inline]
    fn retire_if_settled(&mut self, out: &mut Outbox) {
        if self.phase == Phase::Returned
            && self.requests.lanes.fences.have_all_arrived()
            && self.checkpoints.under_way.is_none()
        {
            self.note(Event::Retired);
            self.phase = Phase::Retired;
            out.push(Effect::Retired);
        }
    }

    #[inline]
    fn context<'a>(&'a mut self, out: &'a mut Outbox) -> (&'a mut Requests, Context<'a>) {
        let WorkerRules { id, now, calls, observer, requests, settings, .. } = self;
        let (worker, now, scale, at_once) = (*id, *now, settings.scale, CallId::NONE);
        (requests, Context { worker, now, settings, scale, calls, observer, out, at_once })
    }

    pub fn report(&mut self) -> WorkerReport {
        let activity = match self.phase {
            Phase::Down => Activity::Down,
            Phase::Running => report::running(&self.calls.table, self.trainer.last_call.clone()),
            Phase::Returned | Phase::Retired => report::returned(&self.requests),
        };
        WorkerReport {
            status: report::status(activity, &self.requests),
            observed: self.observer.finish(self.now),
            unscaled: self.unscaled.take(),
            calls: self.crash_plan.calls(),
            unfired: self.crash_plan.pending().to_vec(),
        }
    }
}

/// Questions, which change nothing.
impl WorkerRules {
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
