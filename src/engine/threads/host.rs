//! The host of actors that run in real time in one process.

use std::ops::{Deref, Range};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tracing::Dispatch as Subscriber;

use super::workers_host::WorkersHost;
use crate::coordinator::Coordinator;
use crate::engine::compute;
use crate::engine::directory::Directory;
use crate::engine::server::Serve;
use crate::engine::spawn::spawn_detached;
use crate::engine::storage::Storage;
use crate::engine::task::{Assignment, Executor, Trainer};
use crate::engine::timer_queue::{TimerKey, TimerQueue};
use crate::engine::verdict::{Cause, Verdict};
use crate::engine::wake::{Active, ActivityCount, ReadyQueue};
use crate::error::{Error, Result};
use crate::kernels::parallel;
use crate::protocol::{
    Address, Caller, ComputeJob, Effect, Envelope, Host, Outbox, Rules, Timer, ToWorker, WorkerId,
};
use crate::settings::{Nanos, Settings, nanos};
use crate::shard::Shard;
use crate::worker::WorkerReport;

/// A request that touches less is served by the thread that sends it, within a millisecond.
const INLINE_BYTES: usize = 4 << 20;
/// How long a thread goes on serving others' requests before the pool takes over.
const INLINE_TIME: Duration = Duration::from_millis(1);
/// Checks for a wake-up before an idle thread first offers its core to others.
const SPINS: u32 = 200;
/// Waking a sleeping thread takes some tens of microseconds, so spinning longer gains little.
const SPIN_TIME: Duration = Duration::from_micros(60);
/// A worker that awaits a call and also something outside has this long to hear from outside.
const OUTSIDE_TIME: Duration = Duration::from_millis(100);

/// The way to the actors in other processes.
pub(in crate::engine) trait Remote: Send + Sync {
    /// Carries out what concerns other processes, and returns what is left for this one.
    fn forward(&self, from: Address, effect: Effect, has_stopped: bool) -> Option<Effect>;

    /// Listens to other processes for a while, in place of spinning. Says whether `queue` has news.
    fn poll_for_news(&self, queue: &ReadyQueue) -> bool;

    /// Whether the workers' thread is asleep until a call ends.
    fn set_awaited(&self, is_awaited: bool);
}

/// A handle that is cheap to clone.
#[derive(Clone)]
pub(in crate::engine) struct ThreadHost(Arc<HostState>);

pub(in crate::engine) struct HostState {
    pub directory: Directory,
    pub verdict: Verdict,
    settings: Arc<Settings>,
    storage: Arc<Storage>,
    remote: Option<Arc<dyn Remote>>,
    start: Instant,
    activity: Arc<ActivityCount>,
    queues: Vec<Arc<ReadyQueue>>,
    timers: Mutex<Timers>,
}

#[derive(Default)]
struct Timers {
    queue: TimerQueue<Due>,
    keys: FxHashMap<Timer, TimerKey>,
}

enum Due {
    Timer(Timer, Active),
    /// It does not count as active, so that it does not put off a deadlock.
    Crash(WorkerId, u32),
}

impl Deref for ThreadHost {
    type Target = HostState;

    fn deref(&self) -> &HostState {
        &self.0
    }
}

impl ThreadHost {
    /// `ranks` has those of each thread's workers.
    pub fn new(
        settings: &Arc<Settings>,
        ranks: impl Iterator<Item = Range<usize>>,
        storage: Arc<Storage>,
        start: Instant,
        remote: Option<Arc<dyn Remote>>,
    ) -> (ThreadHost, Vec<Assignment>) {
        let activity = Arc::default();
        let assignments = Vec::from_iter(ranks.map(|ranks| Assignment::new(ranks, &activity)));
        let state = HostState {
            verdict: Verdict::new(assignments.iter().map(|thread| thread.workers.len()).sum()),
            directory: Directory::new(settings, &assignments),
            settings: settings.clone(),
            storage,
            remote,
            start,
            activity,
            queues: assignments.iter().map(|assignment| assignment.queue.clone()).collect(),
            timers: Mutex::default(),
        };
        (ThreadHost(Arc::new(state)), assignments)
    }

    /// The body of a thread of workers.
    pub fn run_workers(&self, assignment: Assignment, trainer: Trainer<'_>) -> Vec<WorkerReport> {
        let host = Rc::new(WorkersHost::new(self.clone()));
        let mut executor = Executor::new(assignment, &self.settings, host, None, trainer);
        loop {
            executor.poll();
            // The poll has cleared the news, so an end that this misses wakes the thread.
            if self.verdict.is_over() {
                return executor.finish(self.verdict.restarts());
            }
            let has_news = match &self.remote {
                Some(remote) => remote.poll_for_news(&executor.queue),
                None => spin_for_news(&executor.queue),
            };
            if !has_news {
                self.sleep(&executor);
            }
        }
    }

    fn sleep(&self, executor: &Executor<'_>) {
        if let Some(remote) = &self.remote {
            remote.set_awaited(executor.depends_on_others());
        }
        executor.queue.sleep_for(OUTSIDE_TIME);
        if !executor.queue.has_news() {
            executor.queue.sleep(executor.depends_on_others());
        }
        if let Some(remote) = &self.remote {
            remote.set_awaited(false);
        }
    }

    /// The body of the timekeeper: fires timers until the run is over, and calls `on_quiescence`
    /// when nothing in this process can go on.
    pub fn keep_time(&self, on_quiescence: impl Fn()) {
        while !self.verdict.is_over() {
            let due = self.timers.lock().queue.pop_due(self.now());
            match due {
                Some(Due::Timer(timer, _active)) => {
                    self.timers.lock().keys.remove(&timer);
                    self.deliver(timer.envelope());
                }
                Some(Due::Crash(worker, incarnation)) => {
                    let crash = ToWorker::Crash { incarnation, is_planned: true };
                    self.directory.deliver_to_worker(worker, crash);
                }
                None => {
                    if self.is_quiescent() {
                        on_quiescence();
                    }
                    let next = self.timers.lock().queue.next_time();
                    self.activity
                        .wait(next.map(|at| Duration::from_nanos(at.saturating_sub(self.now()))));
                }
            }
        }
    }

    pub fn is_quiescent(&self) -> bool {
        self.activity.is_zero()
    }

    pub fn end(&self, cause: Cause) {
        self.verdict.fail(cause, self.now());
        self.wake_all();
    }

    pub fn retire(&self) {
        self.verdict.retire();
        if self.verdict.have_all_retired() {
            self.wake_all();
        }
    }

    pub fn wake_all(&self) {
        for queue in &self.queues {
            queue.interrupt();
        }
        self.activity.wake_timekeeper();
    }

    /// Delivers to an actor of this process.
    pub fn deliver(&self, envelope: Envelope) {
        let work = match &envelope {
            Envelope::Shard(_, message) => Shard::work(message),
            Envelope::Coordinator(message) => Coordinator::work(message),
            Envelope::Worker(..) | Envelope::NewShard(..) => 0,
        };
        self.serve(work, |is_small| self.directory.deliver(envelope, is_small, self));
    }

    /// Sees to the server whose duty `deliver` gives, for a message that touches `work` bytes.
    #[inline]
    pub(super) fn serve(&self, work: usize, deliver: impl FnOnce(bool) -> Option<Arc<dyn Serve>>) {
        let is_small = work < INLINE_BYTES;
        if let Some(server) = deliver(is_small)
            && !(is_small && self.serve_briefly(&*server))
        {
            let subscriber = tracing::dispatcher::get_default(Clone::clone);
            self.clone().serve_on_pool(server, Active::new(&self.activity), subscriber);
        }
    }

    pub(super) fn is_alone(&self) -> bool {
        self.remote.is_none()
    }

    /// Delivers what `make` returns, or fails the run with it. It runs on a thread of its own, since
    /// it may wait for other processes, and the caller may be the thread that hears from them.
    pub fn deliver_later(
        &self,
        make: impl FnOnce(&ThreadHost) -> Result<Envelope> + Send + 'static,
    ) {
        let (host, active) = (self.clone(), Active::new(&self.activity));
        let started = spawn_detached(move || {
            match make(&host) {
                _ if host.verdict.is_over() => {}
                Ok(envelope) => host.deliver(envelope),
                Err(error) => host.fail(error),
            }
            drop(active);
        });
        started.unwrap_or_else(|error| self.fail(error));
    }

    /// Ends the run in every process.
    pub fn fail(&self, error: Error) {
        self.apply(Address::Coordinator, &mut vec![Effect::Fail(error)]);
    }

    /// Says whether the mailbox ran empty in that time.
    fn serve_briefly(&self, server: &dyn Serve) -> bool {
        let mut start = None;
        while !server.serve(self) {
            if start.get_or_insert_with(Instant::now).elapsed() > INLINE_TIME {
                return false;
            }
        }
        true
    }

    fn serve_on_pool(self, server: Arc<dyn Serve>, active: Active, subscriber: Subscriber) {
        parallel::spawn(move || {
            if !tracing::dispatcher::with_default(&subscriber, || server.serve(&self)) {
                // A server that is never out of mail must leave the pool to others in between.
                return self.serve_on_pool(server, active, subscriber);
            }
            drop(active);
        });
    }

    fn compute(&self, Caller { worker, call }: Caller, job: ComputeJob) {
        // The job may outlast the run, and must not keep its tables alive.
        let (host, active) = (Arc::downgrade(&self.0), Active::new(&self.activity));
        compute::spawn(move || {
            let panic = job();
            if let Some(host) = host.upgrade() {
                host.directory.deliver_to_worker(worker, ToWorker::Worked { call, panic });
            }
            drop(active);
        });
    }

    #[inline]
    pub(super) fn apply_one(&self, from: Address, effect: Effect) {
        let rest = match &self.remote {
            None => Some(effect),
            Some(remote) => remote.forward(from, effect, self.has_stopped()),
        };
        if let Some(effect) = rest {
            self.apply_here(effect);
        }
    }

    fn apply_here(&self, effect: Effect) {
        match effect {
            Effect::Send(envelope, _) => self.deliver(envelope),
            Effect::Conclude(_, replies, _) => {
                for (worker, reply) in replies {
                    self.directory.deliver_to_worker(worker, reply);
                }
            }
            Effect::SetTimer(timer, when) => {
                let Timers { queue, keys } = &mut *self.timers.lock();
                let due = Due::Timer(timer, Active::new(&self.activity));
                keys.insert(timer, queue.add(when.time(self.now()), due));
                self.activity.wake_timekeeper();
            }
            Effect::CancelTimer(timer) => {
                let Timers { queue, keys } = &mut *self.timers.lock();
                if let Some(key) = keys.remove(&timer) {
                    queue.cancel(key);
                }
            }
            Effect::Work { caller, job: Some(job), .. } => self.compute(caller, job),
            Effect::Work { caller: Caller { worker, call }, job: None, .. } => {
                self.directory.deliver_to_worker(worker, ToWorker::Worked { call, panic: None });
            }
            Effect::Started { worker, incarnation, planned: Some(time), .. } => {
                self.timers.lock().queue.add(time, Due::Crash(worker, incarnation));
                self.activity.wake_timekeeper();
            }
            // A worker ignores a `Crash` that was meant for an earlier incarnation.
            Effect::Started { .. } | Effect::Crashed(_) | Effect::Spinning(_) => {}
            // A collective that has concluded has no data still moving.
            Effect::Abort(_) => {}
            Effect::RestartJob => {
                self.verdict.restart();
                self.wake_all();
            }
            Effect::Retired => self.retire(),
            Effect::WriteCheckpoint(id, checkpoint) if checkpoint.has_pieces_away() => {
                self.deliver_later(move |host| Ok(host.storage.write(id, checkpoint)))
            }
            Effect::WriteCheckpoint(id, checkpoint) => {
                self.deliver(self.storage.write(id, checkpoint))
            }
            Effect::LoadCheckpoint(id) => self.deliver(self.storage.load(id)),
            Effect::Warn(warning) => self.settings.warnings.give(warning),
            Effect::Suspect(error) => self.verdict.suspect(error),
            Effect::Fail(error) => self.end(Cause::Error(error)),
            Effect::Diagnose(cause) => self.deliver_later(|_| Err(cause())),
        }
    }
}

/// Says whether news came.
fn spin_for_news(queue: &ReadyQueue) -> bool {
    let mut start = None;
    loop {
        for _ in 0..SPINS {
            if queue.has_news() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
            return false;
        }
        std::thread::yield_now();
    }
}

impl Host for ThreadHost {
    fn now(&self) -> Nanos {
        nanos(self.start.elapsed())
    }

    fn stop_flag(&self) -> &Arc<AtomicBool> {
        &self.verdict.has_failed
    }

    fn processor_name(&self, _: WorkerId) -> String {
        hostname::get().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn apply(&self, from: Address, effects: &mut Outbox) {
        for effect in effects.drain(..) {
            self.apply_one(from, effect);
        }
    }
}
