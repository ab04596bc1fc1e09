//! The one way from a trainer's handles to its worker's rules, and from the rules to the engine.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use crate::error::Error;
use crate::payload::Form;
use crate::protocol::{Address, CallId, Host, Operation, Outbox, Reply, Signature, WorkerId};
use crate::settings::Nanos;
use crate::worker::{Start, WorkerRules};

/// What the workers on one thread have in common.
pub(crate) struct WorkerThread {
    pub host: Rc<dyn Host>,
    pub stop_flag: Arc<AtomicBool>,
    /// Empty between two uses, so one serves all.
    pub outbox: RefCell<Outbox>,
    /// Whether the rules need the time of each call. Otherwise that of the poll will do, which on
    /// threads spares a look at the clock.
    pub times_each_call: bool,
}

impl WorkerThread {
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.stop_flag.load(Ordering::SeqCst)
    }
}

/// A worker's rules, which its actor shares with the trainer's handles. They outlive the trainer.
pub(crate) struct SharedWorker {
    pub id: WorkerId,
    pub thread: Rc<WorkerThread>,
    /// The address and the size of the trainer's future.
    pub trainer_memory: Cell<(usize, usize)>,
    rules: RefCell<WorkerRules>,
}

impl SharedWorker {
    /// `start` makes the rules.
    pub fn new(
        id: WorkerId,
        thread: &Rc<WorkerThread>,
        start: impl FnOnce(&mut Outbox) -> WorkerRules,
    ) -> Rc<Self> {
        let rules = RefCell::new(start(&mut thread.outbox.borrow_mut()));
        let worker =
            SharedWorker { id, thread: thread.clone(), trainer_memory: Cell::default(), rules };
        worker.apply_effects();
        Rc::new(worker)
    }

    #[inline]
    pub fn rules(&self) -> Ref<'_, WorkerRules> {
        self.rules.borrow()
    }

    #[inline]
    pub fn rules_mut(&self) -> RefMut<'_, WorkerRules> {
        self.rules.borrow_mut()
    }

    /// Runs `step` on the rules, and has the engine carry out the effects. `step` must not run the
    /// trainer's code.
    #[inline(always)]
    pub fn with<T>(&self, step: impl FnOnce(&mut WorkerRules, &mut Outbox) -> T) -> T {
        let result = step(&mut self.rules_mut(), &mut self.thread.outbox.borrow_mut());
        self.apply_effects();
        result
    }

    #[inline]
    pub fn apply_effects(&self) {
        let effects = &mut self.thread.outbox.borrow_mut();
        if !effects.is_empty() {
            self.thread.host.apply(Address::Worker(self.id), effects);
        }
    }

    /// How far into the trainer's future this address lies, if it does.
    #[inline]
    pub fn place_in_trainer(&self, address: usize) -> Option<u32> {
        let (start, size) = self.trainer_memory.get();
        address.checked_sub(start).filter(|&offset| offset < size)?.try_into().ok()
    }

    pub fn now(&self) -> Nanos {
        self.thread.host.now()
    }

    /// Gives the rules the engine's time.
    #[inline]
    pub fn read_clock(&self) {
        self.rules.borrow_mut().now = self.now();
    }

    /// Runs `step` for the trainer of this incarnation, unless it has crashed or the run has failed.
    #[inline(always)]
    pub fn for_trainer<T>(
        &self,
        incarnation: u32,
        step: impl FnOnce(&mut WorkerRules, &mut Outbox) -> T,
    ) -> Option<T> {
        let mut rules = self.rules.borrow_mut();
        if !rules.is_alive(incarnation) || self.thread.has_stopped() {
            return None;
        }
        if self.thread.times_each_call {
            rules.now = self.now();
        }
        let effects = &mut self.thread.outbox.borrow_mut();
        let result = step(&mut rules, effects);
        drop(rules);
        if !effects.is_empty() {
            self.thread.host.apply(Address::Worker(self.id), effects);
        }
        Some(result)
    }

    /// It is not generic, so that a program has one copy of the rules that it inlines.
    #[inline(never)]
    pub fn start<'a>(
        &self,
        incarnation: u32,
        signature: Signature,
        operation: &mut dyn FnMut() -> Operation<'a>,
    ) -> CallId {
        self.for_trainer(incarnation, |rules, out| rules.start(signature, operation, out))
            .unwrap_or(CallId::NONE)
    }

    /// `start` for an operation that runs the trainer's code, and only then knows its form.
    pub fn start_preparing<'a>(
        &self,
        incarnation: u32,
        signature: Signature,
        prepare: impl FnOnce() -> (Operation<'a>, Form),
    ) -> CallId {
        let start = self.for_trainer(incarnation, |rules, out| rules.admit(signature, out));
        let start = start.unwrap_or(Start::DEAD);
        let (operation, form) = start.is_to_submit().then(prepare).unzip();
        self.for_trainer(incarnation, |rules, out| {
            if let Some(form) = form {
                rules.set_form(start.id(), form);
            }
            rules.submit(start, operation, out)
        });
        start.id()
    }

    pub fn refuse(&self, incarnation: u32, signature: Signature, error: Error) -> CallId {
        let call = self.for_trainer(incarnation, |rules, out| {
            let start = rules.refuse(signature, error, out);
            rules.submit(start, None, out)
        });
        call.unwrap_or(CallId::NONE)
    }

    #[inline(never)]
    pub fn take(&self, incarnation: u32, id: CallId, waker: &Waker) -> Option<Reply> {
        self.for_trainer(incarnation, |rules, out| rules.take(id, waker, out))?
    }

    pub fn drop_call(&self, incarnation: u32, id: CallId, borrows_buffer: bool) {
        self.for_trainer(incarnation, |rules, out| rules.drop_call(id, borrows_buffer, out));
    }

    /// Words the error of the call that has just ended. One that is no mere refusal also ends the run.
    pub fn report(&self, error: Error) -> Error {
        let error = self.rules().blame_taken(error).on_rank(self.id.index());
        if !error.is_refusal() {
            self.with(|rules, out| rules.fail(error.clone(), out));
        }
        error
    }

    pub fn record(&self, incarnation: u32, series: &str, step: u64, value: f64) {
        if incarnation == self.rules().incarnation {
            self.read_clock();
            self.rules.borrow_mut().record(series, step, value);
        }
    }
}
