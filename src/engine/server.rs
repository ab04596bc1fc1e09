//! The actor round a shard's or the coordinator's rules.
//!
//! A server has no thread of its own. Whoever gives an idle one a message runs it, or passes that
//! duty to the kernel pool. So a small request costs no wake-up, and no worker's long computation
//! can stand between another worker and a table.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::actor::{ActorAddress, Behaviour, Next, RunningActor, mailbox};
use super::wake::{MAIL, Readiness};
use crate::error::{Error, ErrorKind, panic_message};
use crate::kernels::vector::prefetch_whole;
use crate::protocol::{Address, Effect, Host, Outbox, Rules};
use crate::settings::Nanos;

/// After a message that touches this many bytes, its effects do not wait for further messages.
const LARGE_MESSAGE: usize = 64 << 10;

thread_local! {
    /// Each thread has its own, so that it does not move between cores with the server. Polls do not
    /// nest, so one is enough.
    static TURN: RefCell<Turn> = const { RefCell::new(Turn { is_stopped: false, now: 0, effects: Vec::new() }) };
}

pub(super) struct Server<R: Rules> {
    address: Address,
    needs_time: bool,
    mailbox: ActorAddress<ServerBehaviour<R>>,
    readiness: Readiness,
    /// Locked until a poll's effects have been carried out, so that they keep their order.
    actor: Mutex<RunningActor<ServerBehaviour<R>>>,
}

/// What the actor shares with whoever is polling it.
struct Turn {
    /// Whether the run has failed, so that messages are thrown away.
    is_stopped: bool,
    now: Nanos,
    effects: Outbox,
}

/// `None` once the server is closed.
struct ServerBehaviour<R>(Option<R>);

pub(super) enum Delivery<R: Rules> {
    One(R::Message),
    /// Messages that come together share one trip through the mailbox.
    Batch(Vec<R::Message>),
    /// Asks for the rules.
    Close(mpsc::Sender<R>),
}

impl<R: Rules> Behaviour for ServerBehaviour<R> {
    type Message = Delivery<R>;

    fn handle(&mut self, delivery: Delivery<R>) -> Next {
        let is_large =
            matches!(&delivery, Delivery::One(message) if R::work(message) >= LARGE_MESSAGE);
        TURN.with_borrow_mut(|turn| {
            let handle = || match delivery {
                Delivery::One(message) => self.handle_one(message, turn),
                Delivery::Batch(messages) => {
                    messages.into_iter().for_each(|message| self.handle_one(message, turn))
                }
                Delivery::Close(to) => drop(self.0.take().map(|rules| to.send(rules))),
            };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(handle)) {
                let message = format!("a table or collective panicked: {}", panic_message(&*panic));
                turn.effects.push(Effect::Fail(Error::new(ErrorKind::Panic, message)));
                turn.is_stopped = true;
            }
        });
        if is_large { Next::Pause } else { Next::GoOn }
    }
}

impl<R: Rules> ServerBehaviour<R> {
    #[inline]
    fn handle_one(&mut self, message: R::Message, turn: &mut Turn) {
        if let Some(rules) = self.0.as_mut().filter(|_| !turn.is_stopped) {
            rules.handle(turn.now, message, &mut turn.effects);
            turn.is_stopped = matches!(turn.effects.last(), Some(Effect::Fail(_)));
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
        let (address, needs_time, (sender, mailbox)) =
            (rules.address(), rules.needs_time(), mailbox());
        let actor = Mutex::new(RunningActor::start(ServerBehaviour(Some(rules)), mailbox));
        Arc::new(Server {
            address,
            needs_time,
            mailbox: sender,
            readiness: Readiness::default(),
            actor,
        })
    }

    /// If this returns the server, it was idle, and the caller has the duty to `serve` it.
    #[must_use]
    #[inline]
    pub fn deliver(self: &Arc<Self>, delivery: Delivery<R>) -> Option<Arc<dyn Serve>> {
        self.mailbox.send(delivery);
        self.readiness.notify(MAIL).then(|| self.clone() as _)
    }

    /// Says whether messages may be left.
    fn poll(&self, actor: &mut RunningActor<ServerBehaviour<R>>, host: &dyn Host) -> bool {
        let (now, is_stopped) = (if self.needs_time { host.now() } else { 0 }, host.has_stopped());
        TURN.with_borrow_mut(|turn| (turn.now, turn.is_stopped) = (now, is_stopped));
        let has_more = actor.poll();
        // Carrying out an effect may poll another server.
        let mut effects = TURN.with_borrow_mut(|turn| std::mem::take(&mut turn.effects));
        host.apply(self.address, &mut effects);
        TURN.with_borrow_mut(|turn| turn.effects = effects);
        has_more
    }

    /// Handles the messages that have come, and takes the rules out. Later messages are ignored.
    pub fn close(&self, host: &dyn Host) -> Option<R> {
        let mut actor = self.actor.lock();
        // The server never rests again, so an effect that leads back here does not try to run it.
        let _ = self.readiness.notify(MAIL);
        while self.poll(&mut actor, host) {}
        let (sender, rules) = mpsc::channel();
        self.mailbox.send(Delivery::Close(sender));
        while self.poll(&mut actor, host) {}
        rules.recv().ok()
    }
}

impl<R: Rules> Serve for Server<R> {
    fn serve(&self, host: &dyn Host) -> bool {
        // Another core may have run the server last, and one miss at a time would take longer.
        prefetch_whole(self);
        let mut actor = self.actor.lock();
        self.readiness.take(MAIL);
        !self.poll(&mut actor, host) && self.readiness.try_rest(MAIL)
    }
}
