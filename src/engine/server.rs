//! The actor round a shard's or the coordinator's rules.
//!
//! A server has no thread of its own. Whoever gives an idle one a message runs it, or passes that
//! duty to the kernel pool. So a small request costs no wake-up, and no worker's long computation
//! can stand between another worker and a table.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::actor::{ActorAddress, Behaviour, Next, RunningActor, mailbox};
use super::wake::MAIL;
use crate::error::{Error, ErrorKind, panic_message};
use crate::kernels::vector::prefetch_whole;
use crate::protocol::{Address, Effect, Host, Outbox, Rules};
use crate::settings::Nanos;

/// After a message that touches this many bytes, its effects do not wait for further messages.
const LARGE_MESSAGE: usize = 64 << 10;

pub(super) struct Server<R: Rules> {
    address: Address,
    needs_time: bool,
    mailbox: ActorAddress<SharedState<R>>,
    state: SharedState<R>,
    actor: Mutex<RunningActor<SharedState<R>>>,
}

/// What the actor shares with whoever is polling it.
struct ServerState<R> {
    /// `None` once the server is closed.
    rules: Option<R>,
    /// Whether the run has failed, so that messages are thrown away.
    is_stopped: bool,
    now: Nanos,
    effects: Outbox,
}

type SharedState<R> = Arc<Mutex<ServerState<R>>>;

impl<R: Rules> ServerState<R> {
    #[inline]
    fn handle(&mut self, message: R::Message) {
        let Some(rules) = self.rules.as_mut().filter(|_| !self.is_stopped) else { return };
        let handle = AssertUnwindSafe(|| rules.handle(self.now, message, &mut self.effects));
        if let Err(panic) = catch_unwind(handle) {
            let message = format!("a table or collective panicked: {}", panic_message(&*panic));
            self.effects.push(Effect::Fail(Error::new(ErrorKind::Panic, message)));
        }
        self.is_stopped = matches!(self.effects.last(), Some(Effect::Fail(_)));
    }
}

impl<R: Rules> Behaviour for SharedState<R> {
    type Message = R::Message;

    fn handle(&self, message: R::Message) -> Next {
        let is_large = R::work(&message) >= LARGE_MESSAGE;
        self.lock().handle(message);
        if is_large { Next::Pause } else { Next::GoOn }
    }
}

/// A server of either kind, to whoever has the duty to run it.
pub(super) trait Serve: Send + Sync {
    /// Handles some messages. If this returns false there are more, and the duty remains.
    #[must_use]
    fn serve(&self, host: &dyn Host) -> bool;
}

impl<R: Rules> Server<R> {
    pub fn new(rules: R) -> Arc<Self> {
        let (address, needs_time) = (rules.address(), rules.needs_time());
        let state =
            ServerState { rules: Some(rules), is_stopped: false, now: 0, effects: Vec::new() };
        let state = Arc::new(Mutex::new(state));
        let (mailbox, unstarted) = mailbox();
        let actor = Mutex::new(RunningActor::start(state.clone(), unstarted));
        Arc::new(Server { address, needs_time, mailbox, state, actor })
    }

    /// If the server is idle and the message `is_small`, it is handled here and now.
    /// If this returns the server, the caller has the duty to `serve` it.
    #[must_use]
    #[inline]
    pub fn deliver(
        self: &Arc<Self>,
        message: R::Message,
        is_small: bool,
        host: &impl Host,
    ) -> Option<Arc<dyn Serve>> {
        let readiness = &self.mailbox.door.readiness;
        let has_duty = if is_small && readiness.notify(0) {
            let mut state = self.lock_state(host);
            state.handle(message);
            self.apply_effects(state, host);
            !readiness.try_rest(MAIL)
        } else {
            self.mailbox.send(message)
        };
        has_duty.then(|| self.clone() as _)
    }

    #[inline]
    fn lock_state(&self, host: &(impl Host + ?Sized)) -> MutexGuard<'_, ServerState<R>> {
        let mut state = self.state.lock();
        state.now = if self.needs_time { host.now() } else { 0 };
        state.is_stopped = host.has_stopped();
        state
    }

    /// The lock is held meanwhile, so that effects keep their order.
    #[inline]
    fn apply_effects(
        &self,
        mut state: MutexGuard<'_, ServerState<R>>,
        host: &(impl Host + ?Sized),
    ) {
        if !state.effects.is_empty() {
            host.apply(self.address, &mut state.effects);
        }
    }

    fn poll(&self, actor: &mut RunningActor<SharedState<R>>, host: &dyn Host) {
        drop(self.lock_state(host));
        actor.poll(&self.mailbox);
        self.apply_effects(self.state.lock(), host);
    }

    /// Handles the messages that have come, and takes the rules out. Later messages are ignored.
    pub fn close(&self, host: &dyn Host) -> Option<R> {
        let mut actor = self.actor.lock();
        // The server never rests again, so an effect that leads back here does not try to run it.
        let _ = self.mailbox.door.readiness.notify(MAIL);
        while self.mailbox.door.readiness.has(MAIL) {
            self.poll(&mut actor, host);
        }
        self.state.lock().rules.take()
    }
}

impl<R: Rules> Serve for Server<R> {
    fn serve(&self, host: &dyn Host) -> bool {
        // Another core may have run the server last, and one miss at a time would take longer.
        prefetch_whole(&*self.state);
        let mut actor = self.actor.lock();
        self.poll(&mut actor, host);
        self.mailbox.door.readiness.try_rest(MAIL)
    }
}
