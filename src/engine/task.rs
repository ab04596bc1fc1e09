//! Workers as an engine runs them. Each is an actor with the trainer's future beside it, and those that
//! share a thread are polled when something has woken them.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::actor::{ActorAddress, Behaviour, Mailbox, Next, RunningActor, mailbox};
use super::wake::{ActivityCount, MAIL, ReadyQueue, TRAINER, Woken};
use crate::api::{SharedWorker, Worker, WorkerThread};
use crate::error::{Result, panic_message};
use crate::kernels::vector::{prefetch_to_write, prefetch_whole};
use crate::observe::Journal;
use crate::protocol::{Host, Membership, ToWorker, WorkerId, World};
use crate::settings::Settings;
use crate::worker::{Relaunch, Release, Survivor, WorkerReport, WorkerRules};

/// How often in a row a trainer may wake itself before the others get a turn.
const SELF_WAKES: u32 = 64;

/// Starts the user's trainer on a worker. It may borrow for `'a`.
pub(crate) type Trainer<'a> = &'a (dyn Fn(Worker) -> TrainerFuture<'a> + Sync);

type TrainerFuture<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

#[derive(Clone)]
struct WorkerBehaviour(Rc<SharedWorker>);

impl Behaviour for WorkerBehaviour {
    type Message = ToWorker;

    /// Carrying out an effect may poll another actor, so that waits until this poll is over.
    #[inline]
    fn handle(&self, message: ToWorker) -> Next {
        self.0.rules_mut().handle(message, &mut self.0.thread.outbox.borrow_mut());
        Next::GoOn
    }
}

/// Where a worker's messages are put, from any thread. As a `Waker`, it is the trainer's.
pub(super) struct WorkerAddress {
    actor: ActorAddress<WorkerBehaviour>,
    /// Its place among the workers of its thread.
    place: u32,
    queue: Arc<ReadyQueue>,
}

impl WorkerAddress {
    #[inline]
    pub fn deliver(&self, message: ToWorker) {
        if self.actor.send(message) {
            self.queue.push(self.place);
        }
    }
}

impl Wake for WorkerAddress {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.actor.door.readiness.notify(TRAINER) {
            self.queue.push(self.place);
        }
    }
}

/// A worker that can be sent messages, and has not started yet.
pub(super) struct Unstarted(Mailbox<WorkerBehaviour>, pub Arc<WorkerAddress>);

/// So many workers for the thread of `queue`, each queued for its first poll.
pub(super) fn new_workers(count: usize, queue: &Arc<ReadyQueue>) -> Vec<Unstarted> {
    let new = |place| {
        let (actor, mailbox) = mailbox();
        let address = Arc::new(WorkerAddress { actor, place, queue: queue.clone() });
        address.wake_by_ref();
        Unstarted(mailbox, address)
    };
    (0..count as u32).map(new).collect()
}

/// The trainer's future lives here and not in the actor, because it may borrow and an actor may not.
pub(super) struct WorkerTask<'a> {
    worker: Rc<SharedWorker>,
    future: Option<TrainerFuture<'a>>,
    /// The incarnation that `future` belongs to.
    incarnation: u32,
    address: Arc<WorkerAddress>,
    /// `address` again, as the trainer gets it.
    waker: Waker,
    trainer: Trainer<'a>,
    /// The worker's place among all workers.
    member: Arc<Membership>,
    actor: RunningActor<WorkerBehaviour>,
}

impl<'a> WorkerTask<'a> {
    pub fn new(
        Unstarted(mailbox, address): Unstarted,
        worker: Rc<SharedWorker>,
        member: Arc<Membership>,
        trainer: Trainer<'a>,
    ) -> Self {
        let actor = RunningActor::start(WorkerBehaviour(worker.clone()), mailbox);
        let waker = Waker::from(address.clone());
        WorkerTask { worker, future: None, incarnation: 0, address, waker, trainer, member, actor }
    }

    /// Asks for the worker's memory all at once, in place of a cache miss at each step of a poll.
    pub fn prefetch(&self) {
        prefetch_whole(&*self.worker);
        prefetch_whole(&*self.member);
        prefetch_whole(&*self.address);
        if let Some(future) = &self.future {
            prefetch_whole(&**future);
        }
    }

    /// Handles the messages that have come, and runs the trainer as far as it gets. A small request
    /// may have its reply by then, so it does both up to so many `times`.
    pub fn poll(&mut self, times: u32) {
        self.worker.read_clock();
        for _ in 0..times {
            self.catching_panics(|task| {
                task.actor.poll(&task.address.actor);
                task.worker.apply_effects();
                task.drive_trainer();
            });
            // A trainer that may not run now is set going by a message, and its wake-up keeps till then.
            let reasons = if self.may_run() { MAIL | TRAINER } else { MAIL };
            if self.address.actor.door.readiness.try_rest(reasons) {
                return;
            }
        }
        self.address.queue.push(self.address.place);
    }

    /// Lets the trainer come to rest after each reply, before the next is released.
    fn drive_trainer(&mut self) {
        self.worker.rules_mut().begin_turn();
        let mut polls = 0;
        loop {
            self.drop_crashed_trainer();
            if !self.may_run() {
                break;
            } else if polls == SELF_WAKES {
                self.release_next();
                self.worker.with(|rules, out| rules.on_self_wakes(SELF_WAKES, out));
            } else if self.address.actor.door.readiness.take(TRAINER) {
                polls += 1;
                self.poll_trainer();
            } else if self.release_next() {
                polls = 0;
            } else {
                break;
            }
        }
    }

    /// Says whether a reply was waiting.
    #[inline(always)]
    fn release_next(&self) -> bool {
        if !self.worker.rules().may_release() {
            return false;
        }
        let release = self.worker.with(|rules, out| rules.release_next(out));
        let Release::Released(waker) = release else { return false };
        if let Some(waker) = waker {
            waker.wake();
        }
        true
    }

    /// The next poll of the trainer then starts it from the top.
    #[inline]
    fn drop_crashed_trainer(&mut self) {
        let incarnation = self.worker.rules().incarnation;
        if std::mem::replace(&mut self.incarnation, incarnation) != incarnation {
            self.future = None;
            self.waker.wake_by_ref();
        }
    }

    #[inline]
    fn may_run(&self) -> bool {
        self.worker.rules().may_run() && !self.worker.thread.has_stopped()
    }

    fn poll_trainer(&mut self) {
        // The clock was read a moment ago, and on threads reading it again would slow a small call.
        let time = self.worker.rules_mut().note_polling(true);
        let rank = self.worker.id.index();
        // At the highest level, so that every line that passes a filter has the rank and the time.
        let _span = tracing::error_span!(target: "trainyard", "worker", rank, time = ?Duration::from_nanos(time)).entered();
        let start = || {
            let worker = Worker::new(&self.worker, self.member.clone(), self.incarnation);
            let future = (self.trainer)(worker);
            let memory = (std::ptr::from_ref(&*future).addr(), size_of_val(&*future));
            self.worker.trainer_memory.set(memory);
            future
        };
        let future = self.future.get_or_insert_with(start);
        let polled = future.as_mut().poll(&mut Context::from_waker(&self.waker));
        let mut rules = self.worker.rules_mut();
        rules.now = self.worker.now();
        rules.note_polling(false);
        drop(rules);
        if let Poll::Ready(result) = polled {
            self.future = None;
            self.worker.for_trainer(self.incarnation, |rules, out| rules.on_return(result, out));
        }
    }

    #[inline]
    fn catching_panics(&mut self, step: impl FnOnce(&mut Self)) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| step(self))) {
            self.worker.with(|rules, out| rules.on_panic(panic_message(&*panic), out));
        }
    }

    pub fn depends_on_others(&self) -> bool {
        self.worker.rules().depends_on_others()
    }

    /// Whether the trainer awaits no call, and something else holds its waker.
    pub fn may_be_woken_from_outside(&self) -> bool {
        // The directory holds one reference, and this task two.
        !self.depends_on_others() && Arc::strong_count(&self.address) > 3
    }

    /// Cancels the trainer if it is still there.
    pub fn finish(mut self, restarts: bool) -> WorkerReport {
        self.worker.read_clock();
        let report = self.worker.with(|rules, _| rules.report(restarts));
        self.catching_panics(|task| drop(task.future.take()));
        report
    }
}

/// With fewer workers, all their memory stays in the cache.
const PREFETCH_FROM: usize = 256;
/// With no more, their doors are fetched together with the queue, which would say whose are needed.
const FEW_WORKERS: usize = 4;
/// A worker that has its thread to itself need not queue between its polls. The thread still has to
/// look for the run's end now and then.
const LONE_POLLS: u32 = 64;

/// A task never ends: a worker whose trainer has returned still takes receipts and messages.
pub(super) struct Executor<'a> {
    tasks: Vec<WorkerTask<'a>>,
    pub queue: Arc<ReadyQueue>,
    /// The workers being polled, kept between polls for its memory.
    woken: Woken,
    /// How often in a row a worker is polled.
    times: u32,
}

/// The workers of one thread, before it has started them.
pub(super) struct Assignment {
    pub first_rank: usize,
    pub workers: Vec<Unstarted>,
    pub queue: Arc<ReadyQueue>,
    /// One for each worker, or none in the job's first attempt.
    pub survivors: Vec<(Survivor, Relaunch)>,
}

impl Assignment {
    pub fn new(ranks: Range<usize>, activity: &Arc<ActivityCount>) -> Assignment {
        let queue = Arc::new(ReadyQueue::new(activity));
        let workers = new_workers(ranks.len(), &queue);
        Assignment { first_rank: ranks.start, workers, queue, survivors: Vec::new() }
    }
}

impl<'a> Executor<'a> {
    pub fn new(
        Assignment { first_rank, workers, queue, survivors }: Assignment,
        settings: &Arc<Settings>,
        host: Rc<dyn Host>,
        journal: Option<&Journal>,
        trainer: Trainer<'a>,
    ) -> Self {
        let times_each_call = settings.keeps_timeline() || settings.has_crashes();
        let (stop_flag, outbox) = (host.stop_flag().clone(), Default::default());
        let thread = Rc::new(WorkerThread { host, stop_flag, outbox, times_each_call });
        let mut survivors = survivors.into_iter();
        let start = |(rank, unstarted)| {
            let id = WorkerId::new(rank);
            let worker = SharedWorker::new(id, &thread, |out| match survivors.next() {
                Some(survivor) => WorkerRules::relaunched(id, settings, survivor, out),
                None => WorkerRules::new(id, settings, journal.cloned(), out),
            });
            let member = Membership::new(World::whole(settings.workers), rank);
            WorkerTask::new(unstarted, worker, member, trainer)
        };
        let tasks = Vec::from_iter((first_rank..).zip(workers).map(start));
        let times = if tasks.len() == 1 && !times_each_call { LONE_POLLS } else { 1 };
        Executor { tasks, queue, woken: Woken::new(), times }
    }

    /// Polls the workers that were woken, in the order in which they were.
    pub fn poll(&mut self) {
        if self.tasks.len() <= FEW_WORKERS {
            for task in &self.tasks {
                prefetch_to_write(&task.address.actor.door);
            }
        }
        self.queue.take(&mut self.woken);
        for (position, &place) in self.woken.iter().enumerate() {
            if self.tasks.len() >= PREFETCH_FROM {
                let task = |ahead: usize| {
                    self.woken.get(position + ahead).map(|&place| &self.tasks[place as usize])
                };
                if let Some(next) = task(1) {
                    next.prefetch();
                }
                if let Some(after_next) = task(2) {
                    prefetch_whole(after_next);
                }
            }
            self.tasks[place as usize].poll(self.times);
        }
    }

    /// Whether no worker can be set going by anything outside the library.
    pub fn depends_on_others(&self) -> bool {
        self.tasks.iter().all(WorkerTask::depends_on_others)
    }

    pub fn may_be_woken_from_outside(&self) -> bool {
        self.tasks.iter().any(WorkerTask::may_be_woken_from_outside)
    }

    pub fn finish(self, restarts: bool) -> Vec<WorkerReport> {
        self.tasks.into_iter().map(|task| task.finish(restarts)).collect()
    }
}
