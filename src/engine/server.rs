//! The actor round a shard's or the coordinator's rules.
//!
//! A server has no thread of its own. Whoever gives an idle one a message runs it, or passes that
//! duty to the kernel pool. So a small request costs no wake-up, and no worker's long computation
//! can stand between another worker and a table.

use std::cell::RefCell;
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
/// How often a sender looks whether a busy server has become idle. That takes a few microseconds,
/// as would having its message handled on another core.
const LOOKS: u32 = 100;

thread_local! {
    /// For the effects of a message that is handled in place. The server's own list would have to move
    /// between the cores.
    static EFFECTS: RefCell<Outbox> = const { RefCell::new(Vec::new()) };
}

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

#[inline]
fn handle<R: Rules>(rules: &mut R, now: Nanos, message: R::Message, out: &mut Outbox) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| rules.handle(now, message, out))) {
        let message = format!("a table or collective panicked: {}", panic_message(&*panic));
        out.push(Effect::Fail(Error::new(ErrorKind::Panic, message)));
    }
}

impl<R: Rules> Behaviour for SharedState<R> {
    type Message = R::Message;

    fn handle(&self, message: R::Message) -> Next {
        let is_large = R::work(&message) >= LARGE_MESSAGE;
        if let ServerState { rules: Some(rules), is_stopped: is_stopped @ false, now, effects } =
            &mut *self.lock()
        {
            handle(rules, *now, message, effects);
            *is_stopped = matches!(effects.last(), Some(Effect::Fail(_)));
        }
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
        let has_duty = if is_small && (readiness.notify(0) || self.await_duty()) {
            self.handle_in_place(message, host);
            !readiness.try_rest(MAIL)
        } else {
            self.mailbox.send(message)
        };
        has_duty.then(|| self.clone() as _)
    }

    /// Says whether the caller has got the duty. A server with mail will not be idle soon.
    fn await_duty(&self) -> bool {
        let readiness = &self.mailbox.door.readiness;
        (0..LOOKS).take_while(|_| !readiness.has(MAIL)).any(|_| {
            std::hint::spin_loop();
            readiness.is_idle() && readiness.notify(0)
        })
    }

    /// Here and in `poll`, the lock is held until the effects are applied, so that they keep their order.
    #[inline]
    fn handle_in_place(&self, message: R::Message, host: &impl Host) {
        // Another core may have run the server last, and one miss at a time would take longer.
        prefetch_whole(&*self.state);
        let mut state = self.state.lock();
        let Some(rules) = state.rules.as_mut().filter(|_| !host.has_stopped()) else { return };
        EFFECTS.with(|shared| {
            // The effects of one server may lead to another.
            let (mut shared, mut own) = (shared.try_borrow_mut(), Outbox::new());
            let effects = shared.as_deref_mut().unwrap_or(&mut own);
            handle(rules, self.now(host), message, effects);
            if !effects.is_empty() {
                host.apply(self.address, effects);
            }
        });
    }

    #[inline]
    fn now(&self, host: &(impl Host + ?Sized)) -> Nanos {
        if self.needs_time { host.now() } else { 0 }
    }

    fn poll(&self, actor: &mut RunningActor<SharedState<R>>, host: &dyn Host) {
        let mut state = self.state.lock();
        (state.now, state.is_stopped) = (self.now(host), host.has_stopped());
        MutexGuard::unlocked(&mut state, || actor.poll(&self.mailbox));
        if !state.effects.is_empty() {
            host.apply(self.address, &mut state.effects);
        }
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
        prefetch_whole(&*self.state);
        let mut actor = self.actor.lock();
        self.poll(&mut actor, host);
        self.mailbox.door.readiness.try_rest(MAIL)
    }
}
