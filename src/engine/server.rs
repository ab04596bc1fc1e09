//! The actor round a shard's or the coordinator's rules.
//!
//! A server has no thread of its own. Whoever gives an idle one a message runs it, or passes that
//! duty to the kernel pool. So a small request costs no wake-up, and no worker's long computation
//! can stand between another worker and a table.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::actor::{ActorAddress, Behaviour, Next, RunningActor, mailbox};
use super::wake::{MAIL, Readiness};
use crate::error::{Error, ErrorKind, panic_message};
use crate::protocol::{Address, Effect, Host, Outbox, Rules};
use crate::settings::Nanos;

/// After a message that touches this many bytes, its effects do not wait for further messages.
const LARGE_MESSAGE: usize = 64 << 10;

pub(super) struct Server<R: Rules> {
    address: Address,
    mailbox: ActorAddress<ServerBehaviour<R>>,
    readiness: Readiness,
    /// Locked until a poll's effects have been carried out, so that they keep their order.
    actor: Mutex<RunningActor<ServerBehaviour<R>>>,
    state: Arc<Mutex<State<R>>>,
}

/// What the actor shares with whoever polls it.
struct State<R> {
    /// `None` once the server is closed.
    rules: Option<R>,
    /// Whether the run has failed, so that messages are thrown away.
    is_stopped: bool,
    now: Nanos,
    effects: Outbox,
}

struct ServerBehaviour<R>(Arc<Mutex<State<R>>>);

/// Messages that come together may share one trip through the mailbox.
pub(super) enum Delivery<M> {
    One(M),
    Batch(Vec<M>),
}

impl<R: Rules> Behaviour for ServerBehaviour<R> {
    type Message = Delivery<R::Message>;

    fn handle(&mut self, delivery: Delivery<R::Message>) -> Next {
        let state = &mut *self.0.lock();
        let is_large =
            matches!(&delivery, Delivery::One(message) if R::work(message) >= LARGE_MESSAGE);
        let handle = || match delivery {
            Delivery::One(message) => state.handle(message),
            Delivery::Batch(messages) => {
                messages.into_iter().for_each(|message| state.handle(message))
            }
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(handle)) {
            let message = format!("a table or collective panicked: {}", panic_message(&*panic));
            state.effects.push(Effect::Fail(Error::new(ErrorKind::Panic, message)));
            state.is_stopped = true;
        }
        if is_large { Next::Pause } else { Next::GoOn }
    }
}

impl<R: Rules> State<R> {
    #[inline]
    fn handle(&mut self, message: R::Message) {
        if let Some(rules) = self.rules.as_mut().filter(|_| !self.is_stopped) {
            rules.handle(self.now, message, &mut self.effects);
            self.is_stopped = matches!(self.effects.last(), Some(Effect::Fail(_)));
        }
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
        let (address, (sender, mailbox)) = (rules.address(), mailbox());
        let state =
            State { rules: Some(rules), is_stopped: false, now: 0, effects: Vec::with_capacity(1) };
        let state = Arc::new(Mutex::new(state));
        let actor = Mutex::new(RunningActor::start(ServerBehaviour(state.clone()), mailbox));
        Arc::new(Server { address, mailbox: sender, readiness: Readiness::default(), actor, state })
    }

    /// If this returns the server, it was idle, and the caller has the duty to `serve` it.
    #[must_use]
    #[inline]
    pub fn deliver(self: &Arc<Self>, delivery: Delivery<R::Message>) -> Option<Arc<dyn Serve>> {
        self.mailbox.send(delivery);
        self.readiness.notify(MAIL).then(|| self.clone() as _)
    }

    /// Says whether messages may be left.
    fn poll(&self, actor: &mut RunningActor<ServerBehaviour<R>>, host: &dyn Host) -> bool {
        let mut state = self.state.lock();
        (state.now, state.is_stopped) = (host.now(), host.has_stopped());
        drop(state);
        let has_more = actor.poll();
        host.apply(self.address, &mut self.state.lock().effects);
        has_more
    }

    /// Handles the messages that have come, and takes the rules out. Later messages are ignored.
    pub fn close(&self, host: &dyn Host) -> Option<R> {
        let mut actor = self.actor.lock();
        // The server never rests again, so an effect that leads back here does not try to run it.
        let _ = self.readiness.notify(MAIL);
        while self.poll(&mut actor, host) {}
        self.state.lock().rules.take()
    }
}

impl<R: Rules> Serve for Server<R> {
    fn serve(&self, host: &dyn Host) -> bool {
        let mut actor = self.actor.lock();
        self.readiness.take(MAIL);
        !self.poll(&mut actor, host) && self.readiness.try_rest(MAIL)
    }
}
