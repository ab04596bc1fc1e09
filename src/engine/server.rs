//! The actor round a shard's or the coordinator's rules, and how it gets a thread.
//!
//! A server has no thread of its own. Whoever gives an idle one a message runs it, or passes that
//! duty to the kernel pool. So a small request costs no wake-up, and no worker's long computation
//! can stand between another worker and a table.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{self, Wake, Waker};

use actix::dev::ContextFut;
use actix::dev::channel::channel;
use actix::{Actor, Addr, Context, Handler, Message};
use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, panic_message};
use crate::protocol::{Rules, Transport};

/// The rules and their transport, until the server is closed.
struct ServerActor<R>(Option<(R, Arc<dyn Transport>)>);

impl<R: Rules> Actor for ServerActor<R> {
    type Context = Context<Self>;
}

enum Order<R: Rules> {
    Handle(R::Message),
    /// Hand over the rules, and ignore all that follows.
    Close(mpsc::Sender<R>),
}

impl<R: Rules> Message for Order<R> {
    type Result = ();
}

impl<R: Rules> Handler<Order<R>> for ServerActor<R> {
    type Result = ();

    fn handle(&mut self, order: Order<R>, _: &mut Context<Self>) {
        match (order, &mut self.0) {
            (Order::Handle(message), Some((rules, transport))) if !transport.has_stopped() => {
                let step = AssertUnwindSafe(|| rules.receive(message, &**transport));
                if let Err(panic) = catch_unwind(step) {
                    let message =
                        format!("a table or collective panicked: {}", panic_message(&*panic));
                    transport.fail(Error::new(ErrorKind::Panic, message));
                }
            }
            (Order::Handle(_), _) => {}
            (Order::Close(to), open) => drop(open.take().map(|(rules, _)| to.send(rules))),
        }
    }
}

struct Movable<R: Rules>(ContextFut<ServerActor<R>, Context<ServerActor<R>>>);

// SAFETY: the actor and its mailbox are `Send`. A `ContextFut` is not only because it could hold
// futures that the actor spawned, and the one handler above never touches its context.
unsafe impl<R: Rules> Send for Movable<R> {}

const RUNNING: u8 = 1;
const HAS_MAIL: u8 = 2;

struct Flags(AtomicU8);

impl Wake for Flags {
    fn wake(self: Arc<Self>) {
        self.0.fetch_or(HAS_MAIL, Ordering::AcqRel);
    }
}

pub(super) struct Server<R: Rules> {
    address: Addr<ServerActor<R>>,
    actor: Mutex<Movable<R>>,
    flags: Arc<Flags>,
    waker: Waker,
}

impl<R: Rules> Server<R> {
    pub fn new(rules: R, transport: Arc<dyn Transport>) -> Arc<Self> {
        let (sender, receiver) = channel(0);
        let actor =
            Context::with_receiver(receiver).into_future(ServerActor(Some((rules, transport))));
        let flags = Arc::new(Flags(AtomicU8::new(0)));
        let waker = Waker::from(flags.clone());
        Arc::new(Server {
            address: Addr::new(sender),
            actor: Mutex::new(Movable(actor)),
            flags,
            waker,
        })
    }

    /// Queues `message`. If this returns true the server was idle, and the caller must `serve`.
    #[must_use]
    pub fn push(&self, message: R::Message) -> bool {
        self.order(Order::Handle(message))
    }

    fn order(&self, order: Order<R>) -> bool {
        self.address.do_send(order);
        self.flags.0.fetch_or(RUNNING | HAS_MAIL, Ordering::AcqRel) & RUNNING == 0
    }

    /// Handles a batch of mail. If this returns false there is more, and the duty to `serve`
    /// remains.
    #[must_use]
    pub fn serve(&self) -> bool {
        let mut actor = self.actor.lock();
        self.flags.0.swap(RUNNING, Ordering::AcqRel);
        let _ = Pin::new(&mut actor.0).poll(&mut task::Context::from_waker(&self.waker));
        self.flags.0.compare_exchange(RUNNING, 0, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// Waits until the messages queued so far are handled, and takes the rules out.
    pub fn close(&self) -> Option<R> {
        let (sender, receiver) = mpsc::channel();
        if self.order(Order::Close(sender)) {
            while !self.serve() {}
        }
        receiver.recv().ok()
    }
}
