//! The worker actor, and the task that runs it together with the trainer's future.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;

use actix::dev::ContextFut;
use actix::dev::channel::{AddressReceiver, channel};
use actix::{Actor, Addr, Context, Handler, Message};

use super::Worker;
use super::state::{State, Summary};
use crate::error::{Result, panic_message};
use crate::kernels::vector::prefetch_whole;
use crate::protocol::{ToWorker, Transport, World};
use crate::settings::Settings;

/// How often in a row a trainer may wake itself before the others get a turn.
const SELF_WAKES: u32 = 64;

/// Starts the user's trainer on a worker. It may borrow for `'a`.
pub(crate) type Trainer<'a> = &'a (dyn Fn(Worker) -> Training<'a> + Sync);

type Training<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

struct WorkerActor(Rc<RefCell<State>>);

impl Actor for WorkerActor {
    type Context = Context<Self>;
}

impl Message for ToWorker {
    type Result = ();
}

impl Handler<ToWorker> for WorkerActor {
    type Result = ();

    fn handle(&mut self, message: ToWorker, _: &mut Context<Self>) {
        self.0.borrow_mut().receive(message);
    }
}

/// Where a worker's messages are put, from any thread.
pub(crate) struct Inlet(Addr<WorkerActor>);

/// Where they wait, also before the worker has started.
pub(crate) struct Mailbox(AddressReceiver<WorkerActor>);

/// The mailbox is unbounded: the senders' windows bound it.
pub(crate) fn mailbox() -> (Inlet, Mailbox) {
    let (sender, receiver) = channel(0);
    (Inlet(Addr::new(sender)), Mailbox(receiver))
}

impl Inlet {
    pub fn deliver(&self, message: ToWorker) {
        self.0.do_send(message);
    }
}

/// A worker, as an engine runs it. The trainer's future lives here and not in the actor,
/// because it may borrow and an actor may not.
pub(crate) struct WorkerTask<'a> {
    actor: ContextFut<WorkerActor, Context<WorkerActor>>,
    state: Rc<RefCell<State>>,
    trainer: Trainer<'a>,
    future: Option<Training<'a>>,
    /// The life that `future` belongs to.
    life: u32,
    workers: usize,
    bell: Arc<Bell>,
    waker: Waker,
}

/// The trainer's waker. It tells the task that the trainer, and not just the actor, is to be
/// polled.
struct Bell {
    flags: AtomicU8,
    task: Waker,
}

const HAS_RUNG: u8 = 1;
/// The task is being polled, and will look at the bell before it returns.
const IS_WATCHED: u8 = 2;

impl Bell {
    /// Clears a flag, and says whether the bell had rung.
    fn clear(&self, flag: u8) -> bool {
        self.flags.fetch_and(!flag, Ordering::AcqRel) & HAS_RUNG != 0
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.flags.fetch_or(HAS_RUNG, Ordering::AcqRel) & IS_WATCHED == 0 {
            self.task.wake_by_ref();
        }
    }
}

impl<'a> WorkerTask<'a> {
    /// `waker` must have the engine call [`poll`](Self::poll).
    pub fn new(
        rank: usize,
        mailbox: Mailbox,
        settings: &Arc<Settings>,
        transport: Arc<dyn Transport>,
        trainer: Trainer<'a>,
        waker: Waker,
    ) -> Self {
        let state = Rc::new(RefCell::new(State::new(rank, settings, transport)));
        let actor = Context::with_receiver(mailbox.0).into_future(WorkerActor(state.clone()));
        let bell = Arc::new(Bell { flags: HAS_RUNG.into(), task: waker });
        let waker = Waker::from(bell.clone());
        WorkerTask {
            actor,
            state,
            trainer,
            future: None,
            life: 0,
            workers: settings.workers,
            bell,
            waker,
        }
    }

    /// Asks for the worker's memory all at once, in place of a cache miss at each step of a poll.
    pub fn warm(&self) {
        prefetch_whole(self);
        prefetch_whole(&*self.state);
        self.future.iter().for_each(|future| prefetch_whole(&**future));
    }

    /// Handles the messages that have come, and runs the trainer as far as it gets.
    pub fn poll(&mut self) {
        self.bell.flags.fetch_or(IS_WATCHED, Ordering::AcqRel);
        self.guarded(|task| {
            let _ = Pin::new(&mut task.actor).poll(&mut task::Context::from_waker(&task.bell.task));
            task.drive();
        });
        if self.bell.clear(IS_WATCHED) && self.state.borrow().may_run() {
            self.bell.task.wake_by_ref();
        }
    }

    /// Lets the trainer come to rest after each reply, before it releases the next.
    fn drive(&mut self) {
        self.state.borrow_mut().begin_turn();
        let mut polls = 0;
        while self.may_run() {
            if polls == SELF_WAKES {
                let mut state = self.state.borrow_mut();
                state.release_next();
                state.yield_turn();
                state.count_spin(0, SELF_WAKES);
            } else if self.bell.clear(HAS_RUNG) {
                polls += 1;
                self.poll_trainer();
            } else if self.state.borrow_mut().release_next() {
                polls = 0;
            } else {
                break;
            }
        }
    }

    /// Drops a trainer that has crashed, so that the next poll starts it from the top.
    fn may_run(&mut self) -> bool {
        let life = self.state.borrow().life();
        if std::mem::replace(&mut self.life, life) != life {
            self.future = None;
            self.waker.wake_by_ref();
        }
        self.state.borrow().may_run()
    }

    fn poll_trainer(&mut self) {
        let time = Duration::from_nanos(self.state.borrow_mut().begin_poll());
        let rank = self.state.borrow().rank();
        // At the highest level, so that every line that passes a filter has the rank and the time.
        let _span = tracing::error_span!(target: "trainyard", "worker", rank, ?time).entered();
        let start = || (self.trainer)(Worker::new(&self.state, World::Whole(self.workers)));
        let future = self.future.get_or_insert_with(start);
        let polled = future.as_mut().poll(&mut task::Context::from_waker(&self.waker));
        self.state.borrow_mut().end_poll();
        if let Poll::Ready(result) = polled {
            self.future = None;
            self.state.borrow_mut().on_return(self.life, result);
        }
    }

    fn guarded(&mut self, step: impl FnOnce(&mut Self)) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| step(self))) {
            self.state.borrow().on_panic(panic_message(&*panic));
        }
    }

    pub fn depends_on_others(&self) -> bool {
        self.state.borrow().depends_on_others()
    }

    /// Whether the trainer awaits no call, and something else holds its waker.
    pub fn may_be_woken_from_outside(&self) -> bool {
        !self.depends_on_others() && Arc::strong_count(&self.bell) > 2
    }

    /// Cancels the trainer if it is still there.
    pub fn finish(mut self) -> Summary {
        let summary = self.state.borrow_mut().summary();
        self.guarded(|task| drop(task.future.take()));
        summary
    }
}
