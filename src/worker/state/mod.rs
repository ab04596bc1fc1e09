//! The state that the worker actor shares with the trainer's handles: how a call starts and ends.

mod life;
mod slots;

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::life::Phase;
pub(crate) use self::life::Summary;
use self::slots::Slots;
use super::link::{Link, Request};
use crate::error::{Error, ErrorKind};
use crate::observe::{Meter, Point, Recorder};
use crate::protocol::{
    CallId, Envelope, Job, Reply, Route, Signature, Site, ToWorker, Transport, Verb,
};
use crate::settings::{Nanos, Settings, TableSpec};

/// Calls after which a worker lets the others run, though none had to wait.
const CALLS_PER_TURN: u32 = 512;

/// What a `Delay` waits for.
pub(super) enum Wait {
    Work(Nanos, Option<Job>),
    Sleep(Nanos),
}

pub(super) struct State {
    link: Link,
    slots: Slots,
    phase: Phase,
    next_id: CallId,
    /// Each `spend` and `compute` that has not ended, awaited or not.
    costs: FxHashMap<CallId, Site>,
    calls_this_turn: u32,
    /// Whether the trainer waits for the other actors to have a turn.
    is_yielding: bool,
    last_call: Option<(Verb, Site)>,
    /// What a dropped call has lost. It fails the run at the next call or the return.
    loss: Option<Error>,
    meter: Meter,
    recorder: Recorder,
}

impl State {
    pub fn new(rank: usize, settings: &Settings, transport: Arc<dyn Transport>) -> State {
        State {
            link: Link::new(rank, settings.workers, transport),
            slots: Slots::default(),
            phase: Phase::Running,
            next_id: 0,
            costs: FxHashMap::default(),
            calls_this_turn: 0,
            is_yielding: false,
            last_call: None,
            loss: None,
            meter: Meter::default(),
            recorder: Recorder::default(),
        }
    }

    pub fn rank(&self) -> usize {
        self.link.wire.rank
    }

    fn transport(&self) -> &dyn Transport {
        &*self.link.wire.transport
    }

    pub fn now(&self) -> Nanos {
        self.transport().now()
    }

    pub fn processor_name(&self) -> String {
        self.transport().processor_name(self.rank())
    }

    pub fn table_named(&self, name: &str) -> Option<Arc<TableSpec>> {
        self.link.tables.named(name)
    }

    pub fn record(&mut self, series: &str, step: u64, value: f64) {
        let time = Duration::from_nanos(self.now());
        self.recorder.record(series, Point { step, time, rank: self.rank(), value });
    }

    /// Notes that a call starts. Says whether its request is to be submitted.
    pub fn enter(&mut self, signature: Signature) -> (CallId, bool) {
        if let Some(loss) = self.loss.take() {
            self.fail(loss);
        }
        self.calls_this_turn += 1;
        if self.calls_this_turn == CALLS_PER_TURN {
            self.yield_turn();
        }
        self.last_call = Some((signature.verb, signature.site.clone()));
        let id = self.new_id();
        self.slots.open(id, signature);
        (id, self.is_live())
    }

    pub fn submit(&mut self, id: CallId, request: Request) {
        let slot = self.slots.get(id).expect("the call has been entered");
        slot.note = self.link.submit(id, &slot.signature, request);
        self.collect_replies(Some(id));
    }

    /// A call with a bad argument: its reply is `error`.
    pub fn refuse(&mut self, signature: Signature, error: Error) -> CallId {
        let (id, _) = self.enter(signature);
        self.slots.fill(id, Reply::Refused(error), !self.is_yielding);
        id
    }

    pub fn start_delay(&mut self, signature: Signature, wait: Wait) -> CallId {
        let (call, rank) = (self.new_id(), self.rank());
        let transport = &self.link.wire.transport;
        let slot = self.slots.open(call, signature);
        match wait {
            Wait::Work(cost, job) => {
                self.costs.insert(call, slot.signature.site.clone());
                transport.work(rank, call, cost, job);
            }
            Wait::Sleep(time) => {
                let alarm = Envelope::Worker(rank, ToWorker::Alarm { call });
                slot.timer = Some(transport.set_timer(transport.now().saturating_add(time), alarm));
            }
        }
        call
    }

    /// Gives the trainer its reply, if it may have it now.
    pub fn take(&mut self, id: CallId, waker: &Waker) -> Poll<(Reply, Signature)> {
        let is_live = self.is_live();
        let Some(slot) = self.slots.get(id).filter(|_| is_live) else { return Poll::Pending };
        if !slot.is_released {
            slot.waker = Some(waker.clone());
            return Poll::Pending;
        }
        let slot = self.slots.close(id).expect("the slot was just found");
        Poll::Ready((slot.reply.expect("only a reply is released"), slot.signature))
    }

    /// Words the error that a call returns. One that is no mere refusal also ends the run.
    pub fn report(&self, call: &Signature, error: Error) -> Error {
        let error = call.blame(error).on_rank(self.rank());
        if !error.is_refusal() {
            self.fail(error.clone());
        }
        error
    }

    /// The trainer has dropped a call or a delay without taking its reply.
    pub fn abandon(&mut self, id: CallId, borrows: bool) {
        let Some(slot) = self.slots.close(id) else { return };
        if let Some(timer) = slot.timer {
            self.transport().cancel(timer);
        }
        let loss = match slot.reply {
            Some(Reply::Refused(error)) => {
                let kind = if error.is_refusal() { ErrorKind::InvalidInput } else { error.kind() };
                let why = "The call was dropped, so the trainer never saw this. Await every call.";
                Error::new(kind, format!("{error}\n{why}"))
            }
            _ if borrows => Error::invalid(
                "the call was dropped before its end, which loses its buffer; await it, or use a \
                 call that owns its data",
            ),
            _ => return,
        };
        self.loss.get_or_insert(slot.signature.blame(loss));
    }

    /// Handles a message to the worker actor.
    pub fn receive(&mut self, message: ToWorker) {
        match message {
            ToWorker::Reply { call, reply, bytes } => self.link.on_reply(call, reply, bytes),
            ToWorker::Answer { call, part, data } => self.link.on_answer(call, part, data),
            ToWorker::Receipt { call, arrived, applied } => {
                self.link.on_receipt(call, arrived, applied)
            }
            ToWorker::Worked { call, panic } => self.on_worked(call, panic),
            ToWorker::Alarm { call } => self.slots.fill(call, Reply::Done, false),
            ToWorker::Resume => self.is_yielding = false,
        }
        self.collect_replies(None);
        self.retire_if_settled();
    }

    fn on_worked(&mut self, call: CallId, panic: Option<String>) {
        self.account(false);
        let Some(site) = self.costs.remove(&call) else { return };
        match panic {
            None => self.slots.fill(call, Reply::Done, false),
            Some(message) => {
                self.fail(Error::new(
                    ErrorKind::Panic,
                    format!("compute at {site} panicked: {message}"),
                ));
            }
        }
    }

    /// Moves the link's replies to their slots. That of the call being `made` needs no waking.
    fn collect_replies(&mut self, made: Option<CallId>) {
        while let Some((id, reply)) = self.link.wire.ended.pop_front() {
            self.slots.fill(id, reply, made == Some(id) && !self.is_yielding);
        }
    }

    /// Lets the trainer have the next reply. Says whether there was one.
    pub fn release_next(&mut self) -> bool {
        self.slots.release_next().is_some()
    }

    /// Holds the trainer back until the messages now on their way have been handled.
    pub fn yield_turn(&mut self) {
        if !std::mem::replace(&mut self.is_yielding, true) {
            self.transport().post(Envelope::Worker(self.rank(), ToWorker::Resume), Route::Direct);
        }
    }

    pub fn fail(&self, error: Error) {
        self.transport().fail(error.on_rank(self.rank()));
    }

    fn new_id(&mut self) -> CallId {
        self.next_id += 1;
        self.next_id
    }
}
