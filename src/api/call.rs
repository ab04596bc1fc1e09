//! The futures that a trainer awaits.

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use smallbox::{SmallBox, smallbox};

use super::shared::SharedWorker;
use crate::diagnosis;
use crate::error::{Error, Result};
use crate::protocol::{CallId, FromReply, Reply};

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
    finish: Finish<'a, T>,
}

/// Makes a call's result from its reply, once. Most fit in place, and so cost no allocation.
type Finish<'a, T> = SmallBox<dyn FnMut(Reply) -> Result<T> + 'a, [usize; 5]>;

impl<T> Unpin for Call<'_, T> {}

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
    worker: Rc<SharedWorker>,
    id: CallId,
    incarnation: u32,
    is_taken: bool,
    borrows_buffer: bool,
}

impl Ticket {
    #[inline]
    pub fn new(worker: &Rc<SharedWorker>, incarnation: u32, id: CallId) -> Ticket {
        let worker = Rc::clone(worker);
        Ticket { worker, id, incarnation, is_taken: false, borrows_buffer: false }
    }

    /// The call whose result is `finish` of the reply's contents.
    #[inline]
    pub fn then<'a, R: FromReply, T>(
        self,
        finish: impl FnOnce(R) -> Result<T> + 'a,
    ) -> Call<'a, T> {
        self.then_with_reply(|reply| match R::from_reply(reply) {
            Ok(contents) => finish(contents),
            Err(other) => unreachable!("this kind of call is not answered with {other:?}"),
        })
    }

    #[inline]
    fn then_with_reply<'a, T>(self, finish: impl FnOnce(Reply) -> Result<T> + 'a) -> Call<'a, T> {
        let mut finish = Some(finish);
        let once = move |reply| finish.take().expect("a reply is taken once")(reply);
        Call { ticket: self, finish: smallbox!(once) }
    }

    /// Like `then`, where `finish` fills the trainer's buffer.
    #[inline]
    pub fn then_fill<'a, R: FromReply, T>(
        mut self,
        finish: impl FnOnce(R) -> Result<T> + 'a,
    ) -> Call<'a, T> {
        self.borrows_buffer = true;
        self.then(finish)
    }

    pub fn done(self) -> Call<'static, ()> {
        self.then(Ok)
    }

    #[inline]
    fn poll(&mut self, context: &Context<'_>) -> Poll<Reply> {
        let taken = self.worker.take(self.incarnation, self.id, context.waker());
        self.is_taken = taken.is_some();
        taken.map_or(Poll::Pending, Poll::Ready)
    }

    pub fn delay<T>(self, finish: impl FnOnce() -> T + 'static) -> Delay<T> {
        Delay { ticket: self, finish: Some(Box::new(finish)) }
    }
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        if !self.is_taken {
            self.worker.drop_call(self.incarnation, self.id, self.borrows_buffer);
        }
    }
}

impl<'a, T: 'a> Call<'a, T> {
    /// The same call, with `convert` applied to its result. Unlike an `async` block round the call,
    /// this has a type that can be named, so calls of different kinds can be kept side by side.
    pub fn map_value<U>(self, convert: impl FnOnce(T) -> U + 'a) -> Call<'a, U> {
        let Call { ticket, mut finish } = self;
        ticket.then_with_reply(move |reply| finish(reply).map(convert))
    }
}

impl<T> Future for Call<'_, T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Call { ticket, finish } = self.get_mut();
        if ticket.is_taken {
            return Poll::Ready(Err(Error::invalid("a call was awaited again after its end")));
        }
        let reply = ready!(ticket.poll(context));
        let result = match reply {
            Reply::Refused(error) => Err(error),
            Reply::Lost(worker, lent) => {
                let given_back =
                    lent.filter(|_| ticket.borrows_buffer).map(|data| finish(Reply::Data(data)));
                given_back.transpose().and(Err(diagnosis::lost(worker, ticket.worker.id)))
            }
            reply => finish(reply),
        };
        Poll::Ready(result.map_err(|error| ticket.worker.report(error)))
    }
}

impl<T> Future for Delay<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let Delay { ticket, finish } = self.get_mut();
        assert!(!ticket.is_taken, "a spend, compute or sleep was awaited again after its end");
        ready!(ticket.poll(context));
        Poll::Ready(finish.take().expect("an end is taken once")())
    }
}

impl<T> fmt::Debug for Call<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("finished", &self.ticket.is_taken).finish()
    }
}

impl<T> fmt::Debug for Delay<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delay").field("finished", &self.ticket.is_taken).finish()
    }
}
