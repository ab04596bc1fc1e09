//! The worker's rules, as the trainer's handles and the engine call them: what may start, whose
//! turn it is, and where each message goes.

use std::sync::Arc;
use std::task::Waker;

use super::call_table::{Hold, Progress, Release};
use super::calls::{Calls, Context};
use super::checkpoints::{Checkpoints, Load};
use super::crash_plan::CrashPlan;
use super::requests::Requests;
use super::spin::{Repetition, SpinCounter};
use super::split::on_answer;
use crate::diagnosis;
use crate::error::{Error, ErrorKind};
use crate::observe::{Event, Observer};
use crate::protocol::{
    CallId, Effect, Membership, Operation, Outbox, Receive, Reply, Signature, Site, Spinning,
    ToWorker, Verb, WorkerId, WorldId,
};
use crate::settings::{Nanos, Settings, TableSpec};

/// Calls after which a worker lets the others run, though none had to wait.
const CALLS_PER_TURN: u32 = 512;

pub(crate) struct WorkerRules {
    pub(super) id: WorkerId,
    /// The time that the engine gave last.
    pub now: Nanos,
    pub(super) phase: Phase,
    /// How often the worker has crashed.
    pub incarnation: u32,
    pub(super) trainer: RunningTrainer,
    pub(super) calls: Calls,
    pub(super) observer: Observer,
    pub(super) requests: Requests,
    pub(super) checkpoints: Checkpoints,
    pub(super) crash_plan: CrashPlan,
    /// Whether the series already have what the set-up records, from an earlier attempt of the job.
    pub(super) has_recorded_set_up: bool,
    /// Whether its trainer's error has counted as a crash.
    pub(super) has_failed: bool,
    /// Whether the settings ask for a check of every call: see `checks.rs`.
    pub(super) checks_all_calls: bool,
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
pub(super) struct RunningTrainer {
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
    /// The trainer makes a call or starts a delay. `operation` runs only if that is really carried out,
    /// which a replayed call is not.
    #[inline]
    pub fn start<'a>(
        &mut self,
        signature: Signature,
        operation: &mut dyn FnMut() -> Operation<'a>,
        out: &mut Outbox,
    ) -> CallId {
        if self.has_checks() | signature.labels.is_some() | signature.verb.duty().is_some() {
            let start = self.admit(signature, out);
            return self.submit(start, start.is_to_submit().then(operation), out);
        }
        self.crash_plan.calls += u64::from(signature.verb.is_call());
        self.count_call(&signature, out);
        self.count_start(signature.verb, out);
        self.observer.meter.note(self.now, Event::Started(CallId::NONE, &signature));
        let call = self.calls.table.insert(signature, Hold::Free);
        self.send(call, operation(), !self.trainer.is_yielding, out);
        call
    }

    /// Counts a call against the worker's turn, and keeps it for a diagnosis.
    #[inline]
    pub(super) fn count_call(&mut self, signature: &Signature, out: &mut Outbox) {
        if signature.verb.is_call() {
            self.trainer.last_call = Some((signature.verb, signature.site.clone()));
            self.trainer.calls_this_turn += 1;
            if self.trainer.calls_this_turn == CALLS_PER_TURN {
                self.yield_turn(out);
            }
        }
    }

    /// A receive counts as a poll only once it has got nothing.
    #[inline]
    pub(super) fn count_start(&mut self, verb: Verb, out: &mut Outbox) {
        if !verb.is_call() || verb.writes() {
            self.count_spin(Repetition::Steps(1), out);
        } else if !verb.receives() {
            self.count_spin(Repetition::Poll, out);
        }
    }

    /// Hands the operation to the other actors. If `may_end_at_once`, a reply that needs none of them is
    /// released straight away.
    #[inline]
    pub(super) fn send(
        &mut self,
        call: CallId,
        operation: Operation<'_>,
        may_end_at_once: bool,
        out: &mut Outbox,
    ) {
        let signature = &self.calls.table.claim(call).expect("the call is being made").signature;
        if let Some(error) =
            diagnosis::not_finite(signature, &operation, self.settings.finite_check)
        {
            out.push(Effect::Fail(error.on_rank(self.id.index())));
        }
        let scale = signature.scale(self.settings.scale);
        let (requests, mut cx) = self.context(out);
        cx.scale = scale;
        if may_end_at_once {
            cx.at_once = call;
        }
        requests.submit(call, operation, &mut cx);
    }

    /// Gives the trainer its reply, if it may have it now.
    #[inline]
    pub fn take(&mut self, call: CallId, waker: &Waker, out: &mut Outbox) -> Option<Reply> {
        let (mut reply, signature) = self.calls.table.take(call, waker)?;
        let verb = signature.verb;
        match reply {
            Reply::Matched(filter) => {
                let message = self.requests.inbox.take(call, filter);
                let bytes = message.bytes(signature.scale(self.settings.scale));
                self.observer.note(self.now, Event::Received(bytes));
                reply = Reply::Message(Some(message));
            }
            Reply::Message(None) => self.count_spin(Repetition::Poll, out),
            _ => {}
        }
        if self.has_checks() | verb.duty().is_some() {
            self.check_end(call, verb, &mut reply, out);
        } else {
            self.observer.meter.note(self.now, Event::Closed(call, verb));
        }
        Some(reply)
    }

    /// Says that `error` came from the call whose reply the trainer took last.
    pub fn blame_taken(&self, error: Error) -> Error {
        self.calls.table.taken.as_ref().expect("a reply has been taken").blame(error)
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

    #[inline(always)]
    pub(super) fn count_spin(&mut self, repetition: Repetition, out: &mut Outbox) {
        if let Some(what) = self.trainer.spin.count(self.now, repetition) {
            let last_call = self.trainer.last_call.clone();
            out.push(Effect::Spinning(Box::new(Spinning { worker: self.id, what, last_call })));
        }
    }
}

/// What the engine does.
impl WorkerRules {
    /// The trainer's own code starts or stops running. Returns the time that the engine gave last.
    #[inline(always)]
    pub fn note_polling(&mut self, is_polling: bool) -> Nanos {
        self.observer.meter.note(self.now, Event::Polling(is_polling));
        self.now
    }

    #[inline(always)]
    pub(super) fn note(&mut self, event: Event<'_>) {
        self.observer.note(self.now, event);
    }

    /// Handles a message from another actor or from the engine.
    #[inline]
    pub fn handle(&mut self, message: ToWorker, out: &mut Outbox) {
        if self.has_checks()
            && let ToWorker::Reply { call, reply, .. } = &message
        {
            self.check_reply(*call, reply, out);
        }
        let (requests, mut cx) = self.context(out);
        let cx = &mut cx;
        match message {
            ToWorker::Reply { call, reply, bytes } => {
                cx.note(Event::Received(bytes));
                requests.on_reply(call, reply, cx);
            }
            ToWorker::Answer { call, part, data, ids } => {
                on_answer(call, part, (data, ids), &mut requests.tables, cx)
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
    #[inline(always)]
    pub fn release_next(&mut self, out: &mut Outbox) -> Release {
        let released = self.calls.table.release_next();
        let Some(replay) = &mut self.calls.replay else {
            return released.map_or(Release::Nothing, |(_, waker)| Release::Released(waker));
        };
        let release = replay.release(released, &mut self.calls.table).unwrap_or_else(|strayed| {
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
    /// Whether `release_next` could find anything to do.
    #[inline]
    pub fn may_release(&self) -> bool {
        !self.calls.table.unreleased.is_empty() | self.calls.replay.is_some()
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

    /// Those of the whole job.
    pub fn workers(&self) -> usize {
        self.settings.workers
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
