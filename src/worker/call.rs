//! The futures that a trainer awaits.

use std::cell::RefCell;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use super::state::State;
use crate::error::{Error, Result};
use crate::protocol::{CallId, Reply};

/// A call that has already started; await it for its result.
///
/// It starts when it is made, not when it is first polled, so it overlaps whatever the trainer does
/// next. An `async fn` of your own round a call is lazy as ever. A `Call` borrows nothing but a
/// `&mut` buffer, so it can be kept in a `Vec` or a struct.
///
/// A dropped call still takes effect, except that a dropped receive takes no message. Dropping one
/// that borrows a buffer, or one that was refused, would lose something in silence, and so fails
/// the run.
///
/// ```
/// use std::time::Duration;
/// use trainyard::{Cluster, Op};
///
/// let run = Cluster::simulated(4).run(async |w| {
///     let pending = w.allreduce_owned(vec![1.0f32; 1000], Op::Sum);
///     w.spend(Duration::from_millis(5)).await;
///     pending.await
/// })?;
/// // The reduction was hidden behind the work.
/// assert_eq!(run.elapsed(), Duration::from_millis(5));
/// # trainyard::Result::<()>::Ok(())
/// ```
#[must_use = "await the call to learn whether it was refused"]
pub struct Call<'a, T> {
    ticket: Ticket,
    finish: Option<Box<dyn FnOnce(Reply) -> Result<T> + 'a>>,
}

/// A `spend`, `compute` or `sleep` that has already started; await it for its end.
///
/// A dropped `sleep` is cancelled. A dropped `spend` or `compute` still holds the processor.
/// Like most futures, it panics if it is polled again after its end.
#[must_use = "the trainer only waits for it if it is awaited"]
pub struct Delay<T = ()> {
    ticket: Ticket,
    finish: Option<Box<dyn FnOnce() -> T>>,
}

/// The claim on one reply, which is given up when this is dropped.
pub(super) struct Ticket {
    state: Rc<RefCell<State>>,
    /// `None` once the reply is taken.
    id: Option<CallId>,
    life: u32,
    borrows: bool,
}

impl Ticket {
    pub fn new(state: &Rc<RefCell<State>>, life: u32, id: CallId) -> Ticket {
        Ticket { state: Rc::clone(state), id: Some(id), life, borrows: false }
    }

    /// The call whose result is `finish` of the reply.
    pub fn then<'a, T>(self, finish: impl FnOnce(Reply) -> Result<T> + 'a) -> Call<'a, T> {
        Call { ticket: self, finish: Some(Box::new(finish)) }
    }

    /// Like `then`, where `finish` fills the trainer's buffer.
    pub fn then_fill<'a>(mut self, finish: impl FnOnce(Reply) -> Result<()> + 'a) -> Call<'a, ()> {
        self.borrows = true;
        self.then(finish)
    }

    pub fn done(self) -> Call<'static, ()> {
        self.then(|_| Ok(()))
    }

    pub fn delay<T>(self, finish: impl FnOnce() -> T + 'static) -> Delay<T> {
        Delay { ticket: self, finish: Some(Box::new(finish)) }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.state.borrow_mut().abandon(self.life, id, self.borrows);
        }
    }
}

impl<'a, T: 'a> Call<'a, T> {
    /// The same call, with `convert` applied to its result. Unlike an `async` block round the call,
    /// this has a type that can be named, so calls of different kinds can be kept side by side.
    pub fn map_value<U>(self, convert: impl FnOnce(T) -> U + 'a) -> Call<'a, U> {
        let Call { ticket, finish } = self;
        match finish {
            Some(finish) => ticket.then(|reply| finish(reply).map(convert)),
            None => Call { ticket, finish: None },
        }
    }
}

impl<T> Future for Call<'_, T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Call { ticket, finish } = self.get_mut();
        let Some(id) = ticket.id else {
            return Poll::Ready(Err(Error::invalid("a call was awaited again after its end")));
        };
        let (reply, signature) =
            ready!(ticket.state.borrow_mut().take(ticket.life, id, context.waker()));
        ticket.id = None;
        let result = match reply {
            Reply::Refused(error) => Err(error),
            reply => finish.take().expect("a reply is taken once")(reply),
        };
        Poll::Ready(result.map_err(|error| ticket.state.borrow().report(&signature, error)))
    }
}

impl<T> Future for Delay<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let Delay { ticket, finish } = self.get_mut();
        let id = ticket.id.expect("a spend, compute or sleep was awaited again after its end");
        ready!(ticket.state.borrow_mut().take(ticket.life, id, context.waker()));
        ticket.id = None;
        Poll::Ready(finish.take().expect("an end is taken once")())
    }
}

impl<T> fmt::Debug for Call<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("finished", &self.ticket.id.is_none()).finish()
    }
}

impl<T> fmt::Debug for Delay<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delay").field("finished", &self.ticket.id.is_none()).finish()
    }
}
