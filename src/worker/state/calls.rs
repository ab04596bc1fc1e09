//! How a call or a delay starts, gets its reply, and is taken or dropped.

use std::task::{Poll, Waker};

use super::State;
use super::log::{Event, Fate};
use crate::error::{Error, ErrorKind};
use crate::observe::Timeline;
use crate::protocol::{CallId, Envelope, Job, NO_CALL, Reply, Signature, ToWorker, Token, Verb};
use crate::settings::Nanos;
use crate::worker::link::Request;

/// Calls after which a worker lets the others run, though none had to wait.
const CALLS_PER_TURN: u32 = 512;

/// What a `Delay` waits for.
pub(in crate::worker) enum Wait {
    Work(Nanos, Option<Job>),
    Sleep(Nanos),
}

impl State {
    /// Notes that a call starts. Says whether its request is to be submitted.
    /// What a dead life starts has no slot, and never ends.
    pub fn enter(&mut self, life: u32, signature: Signature) -> (CallId, bool) {
        let is_logged = !self.is_answered_here(&signature);
        if !self.admit(life, &signature, is_logged && signature.verb.is_collective()) {
            return (NO_CALL, false);
        }
        if let Err(error) = self.check_shape(&signature) {
            self.fail(error);
            return (NO_CALL, false);
        }
        if is_logged && let Some(replayed) = self.replay_call(&signature) {
            self.note_start(replayed.0);
            return replayed;
        }
        (self.open_slot(signature, is_logged), true)
    }

    /// A call with a bad argument: its reply is `error`. A replay refuses it again, so it is not
    /// logged.
    pub fn refuse(&mut self, life: u32, signature: Signature, error: Error) -> CallId {
        if !self.admit(life, &signature, false) {
            return NO_CALL;
        }
        let id = self.open_slot(signature, false);
        self.hand_over(id, Reply::Refused(error), true);
        id
    }

    /// What comes before any call. Says whether the trainer is still there afterwards.
    fn admit(&mut self, life: u32, signature: &Signature, is_collective: bool) -> bool {
        if !self.is_alive(life) {
            return false;
        }
        if let Some(loss) = self.loss.take() {
            self.fail(loss);
            return false;
        }
        if self.crashes.before_call(life, is_collective) {
            self.crash();
            return false;
        }
        self.calls_this_turn += 1;
        if self.calls_this_turn == CALLS_PER_TURN {
            self.yield_turn();
        }
        self.last_call = Some((signature.verb, signature.site.clone()));
        true
    }

    /// Opening a table again and loading a checkpoint again involve nobody, and are not compared.
    fn is_answered_here(&self, signature: &Signature) -> bool {
        match signature.verb {
            Verb::Open => signature
                .table()
                .is_some_and(|name| self.table_named(signature.world, name).is_some()),
            Verb::LoadCheckpoint => self.is_first_load() == Ok(false),
            _ => false,
        }
    }

    fn open_slot(&mut self, signature: Signature, is_logged: bool) -> CallId {
        self.next_id += 1;
        let (verb, is_call) = (signature.verb, signature.verb.is_call());
        if let Some(log) = self.log.as_mut().filter(|_| is_logged) {
            log.start(self.next_id, &signature);
        }
        self.slots.open(self.next_id, signature);
        if is_call {
            self.note_start(self.next_id);
            match verb {
                Verb::Recv | Verb::RecvAny | Verb::RecvAnyUntil => {}
                Verb::Send
                | Verb::Add
                | Verb::AddRows
                | Verb::AddAsync
                | Verb::AddRowsAsync
                | Verb::AddReplicated => self.count_spin(0, 1),
                _ => self.count_spin(1, 0),
            }
        }
        self.next_id
    }

    pub fn submit(&mut self, id: CallId, request: Request) {
        if matches!(request, Request::Receive(..)) && self.is_replaying() {
            // It might have been dropped later in the log, and must not hold a message meanwhile.
            self.held_receives.push((id, request));
        } else {
            self.send_request(id, request, true);
        }
    }

    pub(super) fn send_request(&mut self, id: CallId, request: Request, is_being_made: bool) {
        self.journal(id, || request.digest());
        let deadline = if let Request::Receive(_, deadline) = request { deadline } else { None };
        let Some(slot) = self.slots.get(id) else { return };
        slot.note = self.link.submit(id, &mut slot.signature, request);
        if let Some(entry) = self.log.as_mut().and_then(|log| log.entry(id)) {
            entry.note = slot.note;
        }
        self.collect_replies(is_being_made.then_some(id));
        if let Some(deadline) = deadline
            && self.slots.get(id).is_some_and(|slot| slot.reply.is_none())
        {
            self.set_alarm(id, deadline);
        }
    }

    /// The call that was last entered has left, or has been refused.
    pub fn leave(&mut self, life: u32) {
        if life == self.life && self.crashes.after_call(life) {
            self.crash();
        }
    }

    pub fn start_delay(&mut self, life: u32, signature: Signature, wait: Wait) -> CallId {
        if !self.is_alive(life) {
            return NO_CALL;
        }
        let site = signature.site.clone();
        let logged = self.log.as_mut().and_then(|log| log.match_delay(&site));
        let (call, has_ended) = match logged
            .map(|entry| (entry.id, entry.reply.is_some() && entry.fate != Fate::Unseen))
        {
            Some((id, has_ended)) => {
                self.slots.open(id, signature);
                (id, has_ended)
            }
            None => (self.open_slot(signature, true), false),
        };
        let (Wait::Work(length, _) | Wait::Sleep(length)) = wait;
        self.journal(call, || length);
        self.count_spin(0, 1);
        match wait {
            Wait::Work(cost, job) => {
                self.note_start(call);
                self.costs.insert(call, site);
                self.transport().work(self.rank(), Token { call, life }, cost, job);
            }
            Wait::Sleep(_) if has_ended => self.hand_over(call, Reply::Done, false),
            Wait::Sleep(time) => self.set_alarm(call, self.now().saturating_add(time)),
        }
        call
    }

    fn set_alarm(&mut self, call: CallId, at: Nanos) {
        let alarm = Envelope::Worker(self.rank(), ToWorker::Alarm(Token { call, life: self.life }));
        let timer = self.transport().set_timer(at, alarm);
        self.slots.get(call).expect("it has just been opened").timer = Some(timer);
    }

    /// A sleep has ended, or a receive's deadline has come.
    pub(super) fn on_alarm(&mut self, Token { call, life }: Token) {
        if life == self.life && self.slots.get(call).is_some_and(|slot| slot.reply.is_none()) {
            self.link.cancel_receive(call);
            self.link.wire.end(call, Reply::Done);
        }
    }

    pub(super) fn on_worked(&mut self, Token { call, life }: Token, panic: Option<String>) {
        self.account(false);
        let Some(site) = (life == self.life).then(|| self.costs.remove(call)).flatten() else {
            return;
        };
        self.note(call, Timeline::close);
        match panic {
            None => self.hand_over(call, Reply::Done, false),
            Some(message) => self.fail(Error::new(
                ErrorKind::Panic,
                format!("compute at {site} panicked: {message}"),
            )),
        }
    }

    /// Logs the link's replies and moves them to their slots. That of the call being `made` needs
    /// no waking.
    pub(super) fn collect_replies(&mut self, made: Option<CallId>) {
        for (id, reply) in std::mem::take(&mut self.link.wire.ended) {
            if let Some(entry) = self.log.as_mut().and_then(|log| log.entry(id)) {
                entry.reply = Some(reply.clone());
            }
            // A dropped checkpoint is under way until here.
            if matches!(reply, Reply::Saved(Some(_)))
                && self.slots.get(id).is_none()
                && !self.is_replaying()
            {
                self.checkpoint = None;
            }
            self.hand_over(id, reply, made == Some(id));
        }
    }

    /// Stores a reply in its slot, unless the trainer has dropped the call.
    pub(super) fn hand_over(&mut self, id: CallId, reply: Reply, is_being_made: bool) {
        let is_ordered = self.log.as_mut().is_some_and(|log| log.orders(id));
        let Some(slot) = self.slots.get(id) else { return };
        slot.reply = Some(reply);
        if let Some(timer) = slot.timer.take() {
            self.link.wire.transport.cancel(timer);
        }
        if is_being_made && !self.is_yielding {
            slot.is_released = true;
        } else if !is_ordered {
            self.slots.queue(id);
        }
    }

    /// Lets the trainer have the next reply. Says whether there was one.
    pub fn release_next(&mut self) -> bool {
        let Some(id) = self.slots.release_next() else { return self.replay_next() };
        self.log.iter_mut().for_each(|log| log.woken(id));
        true
    }

    /// Gives the trainer its reply, if it may have it now.
    pub fn take(&mut self, life: u32, id: CallId, waker: &Waker) -> Poll<(Reply, Signature)> {
        let is_alive = self.is_alive(life);
        let Some(slot) = self.slots.get(id).filter(|_| is_alive) else { return Poll::Pending };
        let is_due = match &mut self.log {
            Some(log) => {
                if log.orders(id) {
                    log.head() == Some(Event::Seen(id))
                } else {
                    slot.is_released
                }
            }
            None => slot.is_released,
        };
        let Some(reply) = slot.reply.take_if(|_| is_due) else {
            slot.waker = Some(waker.clone());
            return Poll::Pending;
        };
        let signature = self.slots.close(id).expect("the slot was just found").signature;
        if signature.verb.is_call() {
            self.note(id, Timeline::close);
        }
        if signature.verb.receives() && matches!(reply, Reply::Done | Reply::Refused(_)) {
            self.count_spin(1, 0);
        }
        let reply = if let Reply::Held = reply { self.link.take_letter(id) } else { reply };
        if let Some(log) = &mut self.log {
            log.seen(id);
            if signature.verb.receives()
                && let Some(entry) = log.entry(id)
            {
                entry.reply = Some(reply.clone());
            }
            self.resume_if_replayed();
        }
        let reply = if let Reply::Saved(saved) = reply {
            self.take_saved(signature.verb, saved)
        } else {
            reply
        };
        Poll::Ready((reply, signature))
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
    pub fn abandon(&mut self, life: u32, id: CallId, borrows: bool) {
        let Some(slot) = (life == self.life).then(|| self.slots.close(id)).flatten() else {
            return;
        };
        if let Some(timer) = slot.timer {
            self.transport().cancel(timer);
        }
        if slot.signature.verb.is_call() {
            self.note(id, Timeline::close);
        }
        if slot.signature.verb.receives() && !self.transport().has_stopped() {
            self.link.cancel_receive(id);
            self.count_spin(1, 0);
            self.collect_replies(None);
        }
        let loss = match slot.reply {
            Some(Reply::Refused(error)) => {
                let kind = if error.is_refusal() { ErrorKind::InvalidInput } else { error.kind() };
                let why = "The call was dropped, so the trainer never saw this. Await every call.";
                Error::new(kind, format!("{error}\n{why}"))
            }
            Some(Reply::Saved(_)) if slot.signature.verb == Verb::Checkpoint => {
                return self.checkpoint = None;
            }
            _ if borrows => Error::invalid(
                "the call was dropped before its end, which loses its buffer; await it, or use a \
                 call that owns its data",
            ),
            _ => return,
        };
        self.loss.get_or_insert(slot.signature.blame(loss));
    }
}
