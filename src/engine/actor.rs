//! All that the library uses of actix. Every worker, shard and coordinator is an actix actor with
//! an actix mailbox.
//!
//! There is no actix `System`. An engine polls each actor's context itself, which actix allows but
//! does not document. That tells the simulator exactly when all actors are idle, and makes a run
//! cheap to start. The tests here fail if a new actix changes what this relies on.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{self, Poll, Waker};

use actix::dev::ContextFut;
use actix::dev::channel::{AddressReceiver, channel};
use actix::{Actor, Addr, AsyncContext, Context, Handler, Message};

use super::wake::{Door, Waiting};

/// An actor handles at most this many messages in one poll, so that others get their turn.
const MESSAGES_PER_POLL: u32 = 256;
/// With its feature `mailbox_assert`, which any crate in a build can turn on, actix panics if it
/// takes 256 messages from a mailbox at one go. It counts afresh after the actor has waited.
const MESSAGES_PER_GO: u32 = 128;

thread_local! {
    /// The messages handled in the present poll. Polls do not nest: a handler polls no actor, and
    /// neither does a kernel that it waits for.
    static HANDLED: Cell<u32> = const { Cell::new(0) };
}

/// What an actor does with its messages. A clone works on the same state.
pub(super) trait Behaviour: Clone + Unpin + 'static {
    type Message: Send + 'static;

    fn handle(&self, message: Self::Message) -> Next;
}

/// What the actor does after a message.
#[derive(PartialEq)]
pub(super) enum Next {
    GoOn,
    /// End the poll here, and leave the other messages in the mailbox.
    Pause,
}

struct Shell<B>(B);

impl<B: Behaviour> Actor for Shell<B> {
    type Context = Context<Self>;
}

struct Mail<M>(M);

impl<M> Message for Mail<M> {
    type Result = ();
}

impl<B: Behaviour> Handler<Mail<B::Message>> for Shell<B> {
    type Result = ();

    #[inline]
    fn handle(&mut self, Mail(message): Mail<B::Message>, context: &mut Context<Self>) {
        let handled = match self.0.handle(message) {
            Next::GoOn => HANDLED.get() + 1,
            Next::Pause => MESSAGES_PER_POLL,
        };
        HANDLED.set(handled);
        if handled.is_multiple_of(MESSAGES_PER_GO) {
            // This is pending until the next poll if the present one has had its share.
            let wait = std::future::poll_fn(|_| {
                if HANDLED.get() < MESSAGES_PER_POLL { Poll::Ready(()) } else { Poll::Pending }
            });
            context.wait(actix::fut::wrap_future(wait));
        }
    }
}

/// Where an actor's messages are put, from any thread.
pub(super) struct ActorAddress<B: Behaviour> {
    pub door: Door<B::Message>,
    mailbox: Addr<Shell<B>>,
}

/// Where they wait until the actor has started.
pub(super) struct Mailbox<B: Behaviour>(AddressReceiver<Shell<B>>);

/// The mailbox has no bound of its own. The senders' windows bound it.
pub(super) fn mailbox<B: Behaviour>() -> (ActorAddress<B>, Mailbox<B>) {
    let (sender, receiver) = channel(0);
    (ActorAddress { door: Door::new(), mailbox: Addr::new(sender) }, Mailbox(receiver))
}

impl<B: Behaviour> ActorAddress<B> {
    /// It wakes nobody. If this returns true, the sender must see to it that the actor is polled.
    #[must_use]
    #[inline]
    pub fn send(&self, message: B::Message) -> bool {
        self.door.deliver(message, |message| self.put_in_mailbox(message))
    }

    #[inline(never)]
    fn put_in_mailbox(&self, message: B::Message) {
        self.mailbox.do_send(Mail(message));
    }
}

pub(super) struct RunningActor<B: Behaviour> {
    behaviour: B,
    context: ContextFut<Shell<B>, Context<Shell<B>>>,
}

// SAFETY: the behaviour and the mailbox are `Send`. A `ContextFut` is not only because of the futures
// that an actor may give its context, and the one above holds nothing.
unsafe impl<B: Behaviour + Send> Send for RunningActor<B> {}

impl<B: Behaviour> RunningActor<B> {
    pub fn start(behaviour: B, mailbox: Mailbox<B>) -> Self {
        let context = Context::with_receiver(mailbox.0).into_future(Shell(behaviour.clone()));
        RunningActor { behaviour, context }
    }

    /// Handles messages. If some are left, the reason `MAIL` stays.
    #[inline]
    pub fn poll(&mut self, address: &ActorAddress<B>) {
        match address.door.take() {
            Waiting::Nothing => {}
            Waiting::One(message) => _ = self.behaviour.handle(message),
            Waiting::InMailbox => self.poll_mailbox(address),
        }
    }

    #[inline(never)]
    fn poll_mailbox(&mut self, address: &ActorAddress<B>) {
        HANDLED.set(0);
        let _ = Pin::new(&mut self.context).poll(&mut task::Context::from_waker(Waker::noop()));
        if HANDLED.get() == MESSAGES_PER_POLL {
            address.door.leave_in_mailbox(|message| address.put_in_mailbox(message));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::engine::wake::MAIL;

    /// Passes on what it gets, and pauses after the number 1000.
    #[derive(Clone)]
    struct Echo(mpsc::Sender<u32>);

    impl Behaviour for Echo {
        type Message = u32;

        fn handle(&self, number: u32) -> Next {
            self.0.send(number).unwrap();
            if number == 1000 { Next::Pause } else { Next::GoOn }
        }
    }

    /// CI also runs this with `actix/mailbox_assert`.
    #[test]
    fn without_a_system_a_poll_handles_its_share_of_the_mail_in_order_on_any_thread() {
        let ((address, mailbox), (echo, echoes)) = (mailbox(), mpsc::channel());
        for number in 0..1100 {
            assert_eq!(address.send(number), number == 0);
        }
        let mut actor = RunningActor::start(Echo(echo), mailbox);
        let mut poll = || {
            std::thread::scope(|scope| scope.spawn(|| actor.poll(&address)).join().unwrap());
            (address.door.readiness.has(MAIL), Vec::from_iter(echoes.try_iter()))
        };
        for share in [0..256, 256..512, 512..768, 768..1001] {
            assert_eq!(poll(), (true, Vec::from_iter(share)));
        }
        assert_eq!(poll(), (false, Vec::from_iter(1001..1100)));
        assert_eq!(poll(), (false, vec![]));
        assert!(!address.send(7));
        assert_eq!(poll(), (false, vec![7]));
    }
}
