//! How actors are woken, how threads sleep, and how a process knows that nothing can go on.
//!
//! `docs/architecture.md` says why no wake-up is lost, and `tests/wakeups.rs` checks this very file
//! under loom. So it uses nothing but `super::sync` for synchronising.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::time::Duration;

use smallvec::SmallVec;

use super::sync::{Arc, AtomicBool, AtomicU32, AtomicUsize, Condvar, Mutex, MutexGuard};

/// A reason to run an actor: there may be a message at its door or in its mailbox.
pub(super) const MAIL: u32 = 1;
/// A reason to run a worker: its trainer's waker has been used.
pub(super) const TRAINER: u32 = 2;
/// Somebody has the duty to run the actor: it is queued for a thread, or running.
const SCHEDULED: u32 = 4;

const POISONED: &str = "nothing panics under these locks";

/// Whether an actor has to run, and why.
///
/// Every change is a read-modify-write of the one atomic, with `AcqRel`. So whoever clears a reason
/// sees all that was done before it was given, such as the push of a message.
#[derive(Default)]
pub(super) struct Readiness(AtomicU32);

impl Readiness {
    /// Gives a reason to run. If this returns true the actor was idle, and the caller has the duty
    /// to run it or queue it.
    #[must_use]
    #[inline]
    pub fn notify(&self, reason: u32) -> bool {
        self.0.fetch_or(reason | SCHEDULED, AcqRel) & SCHEDULED == 0
    }

    /// The runner clears a reason *before* it acts on it. Says whether it was given. If the plain
    /// load misses one that has just been given, that stays set, and `try_rest` fails.
    #[inline]
    pub fn take(&self, reason: u32) -> bool {
        self.has(reason) && self.0.fetch_and(!reason, AcqRel) & reason != 0
    }

    #[inline]
    pub fn has(&self, reason: u32) -> bool {
        self.0.load(Relaxed) & reason != 0
    }

    /// Only a hint, for a sender that would rather wait a moment than leave its message.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.has(SCHEDULED)
    }

    /// The runner gives up the duty, unless one of `reasons` has been given. Says whether it did.
    #[must_use]
    #[inline]
    pub fn try_rest(&self, reasons: u32) -> bool {
        self.0
            .fetch_update(AcqRel, Acquire, |state| {
                (state & reasons == 0).then_some(state & !SCHEDULED)
            })
            .is_ok()
    }
}

/// The way to an actor, from any thread. A message that is the only one to wait stays at the door,
/// which spares it the trip through the mailbox. The atomic and the lock share a cache line.
#[repr(C, align(64))]
pub(super) struct Door<M> {
    pub readiness: Readiness,
    waiting: Mutex<Waiting<M>>,
}

/// The messages that have come since the runner last took any.
pub(super) enum Waiting<M> {
    Nothing,
    One(M),
    InMailbox,
}

impl<M> Waiting<M> {
    fn move_to_mailbox(&mut self, put_in_mailbox: &impl Fn(M)) {
        if let Waiting::One(message) = std::mem::replace(self, Waiting::InMailbox) {
            put_in_mailbox(message);
        }
    }
}

impl<M> Door<M> {
    pub fn new() -> Self {
        Door { readiness: Readiness::default(), waiting: Mutex::new(Waiting::Nothing) }
    }

    /// Says whether the caller has got the duty to run the actor or queue it.
    #[must_use]
    #[inline]
    pub fn deliver(&self, message: M, put_in_mailbox: impl Fn(M)) -> bool {
        let mut waiting = self.waiting.lock().expect(POISONED);
        if let Waiting::Nothing = *waiting {
            *waiting = Waiting::One(message);
        } else {
            waiting.move_to_mailbox(&put_in_mailbox);
            put_in_mailbox(message);
        }
        drop(waiting);
        self.readiness.notify(MAIL)
    }

    /// After `InMailbox`, the runner either empties the mailbox or calls `leave_in_mailbox`.
    #[inline]
    pub fn take(&self) -> Waiting<M> {
        if !self.readiness.take(MAIL) {
            return Waiting::Nothing;
        }
        std::mem::replace(&mut self.waiting.lock().expect(POISONED), Waiting::Nothing)
    }

    /// A message that has come since `take` must not overtake those that the runner has left.
    pub fn leave_in_mailbox(&self, put_in_mailbox: impl Fn(M)) {
        self.waiting.lock().expect(POISONED).move_to_mailbox(&put_in_mailbox);
        let _ = self.readiness.notify(MAIL);
    }
}

/// The workers of one thread that have to run, and the place where that thread sleeps.
///
/// A wake-up moves one cache line between two cores: the first two fields share it, and nothing else does.
#[repr(C, align(128))]
pub(super) struct ReadyQueue {
    state: Mutex<QueueState>,
    /// Written only under the lock. Outside it, it is only a hint that ends the spinning.
    has_news: AtomicBool,
    wake_up: Condvar,
    count: Arc<ActivityCount>,
}

/// Places among a thread's workers, in the order in which they were woken.
pub(super) type Woken = SmallVec<[u32; 8]>;

struct QueueState {
    workers: Woken,
    thread: ThreadState,
}

#[derive(Clone, Copy, PartialEq)]
enum ThreadState {
    Awake,
    /// It still counts as active, since something outside the library may wake it.
    Asleep,
    /// Asleep, and only another actor can wake it. It does not count as active.
    Stalled,
}

impl ReadyQueue {
    /// Its thread counts as active from now on.
    pub fn new(count: &Arc<ActivityCount>) -> ReadyQueue {
        count.raise();
        let state = Mutex::new(QueueState { workers: Woken::new(), thread: ThreadState::Awake });
        ReadyQueue {
            state,
            has_news: AtomicBool::new(false),
            wake_up: Condvar::new(),
            count: count.clone(),
        }
    }

    #[inline]
    pub fn push(&self, worker: u32) {
        let mut state = self.state.lock().expect(POISONED);
        state.workers.push(worker);
        self.wake_thread(state);
    }

    /// Wakes the thread with no worker to run, so that it sees that the run is over.
    pub fn interrupt(&self) {
        self.wake_thread(self.state.lock().expect(POISONED));
    }

    #[inline]
    fn wake_thread(&self, mut state: MutexGuard<'_, QueueState>) {
        self.has_news.store(true, Relaxed);
        let before = std::mem::replace(&mut state.thread, ThreadState::Awake);
        if before == ThreadState::Stalled {
            // The thread counts as active from now, not from when it gets a core.
            self.count.raise();
        }
        drop(state);
        if before != ThreadState::Awake {
            self.wake_up.notify_one();
        }
    }

    pub fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    /// Replaces the contents of `workers` with those that were woken.
    #[inline]
    pub fn take(&self, workers: &mut Woken) {
        workers.clear();
        let mut state = self.state.lock().expect(POISONED);
        std::mem::swap(workers, &mut state.workers);
        self.has_news.store(false, Relaxed);
    }

    /// Sleeps until there is news since the last `take`, but no longer than `time`.
    pub fn sleep_for(&self, time: Duration) {
        let mut state = self.state.lock().expect(POISONED);
        if !self.has_news() {
            state.thread = ThreadState::Asleep;
            self.wake_up.wait_timeout(state, time).expect(POISONED).0.thread = ThreadState::Awake;
        }
    }

    /// Sleeps until there is news since the last `take`. Meanwhile the thread does not count as
    /// active if only other actors can wake it.
    pub fn sleep(&self, depends_on_others: bool) {
        let mut state = self.state.lock().expect(POISONED);
        if self.has_news() {
            return;
        }
        state.thread = if depends_on_others { ThreadState::Stalled } else { ThreadState::Asleep };
        if depends_on_others {
            self.count.lower();
        }
        while state.thread != ThreadState::Awake {
            state = self.wake_up.wait(state).expect(POISONED);
        }
    }
}

/// How many things in a process could still make a worker go on: threads that are not stalled,
/// timers, `compute`s, and servers on the kernel pool. Each wakes whatever follows from it *before*
/// it stops counting, so the count is zero only when nothing can go on.
///
/// The *timekeeper*, which fires the timers and finds deadlocks, sleeps here.
#[derive(Default)]
pub(super) struct ActivityCount {
    count: AtomicUsize,
    has_news: Mutex<bool>,
    news: Condvar,
}

/// Counts as active until it is dropped.
pub(super) struct Active(Arc<ActivityCount>);

impl Active {
    pub fn new(count: &Arc<ActivityCount>) -> Active {
        count.raise();
        Active(count.clone())
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        self.0.lower();
    }
}

impl ActivityCount {
    fn raise(&self) {
        self.count.fetch_add(1, SeqCst);
    }

    fn lower(&self) {
        if self.count.fetch_sub(1, SeqCst) == 1 {
            self.wake_timekeeper();
        }
    }

    pub fn is_zero(&self) -> bool {
        self.count.load(SeqCst) == 0
    }

    /// Has the timekeeper look again at the timers, the count and the run's end.
    pub fn wake_timekeeper(&self) {
        *self.has_news.lock().expect(POISONED) = true;
        self.news.notify_one();
    }

    /// Waits for `wake_timekeeper`, if there has been none since the last wait, or until `longest`
    /// has passed. It may return early.
    pub fn wait(&self, longest: Option<Duration>) {
        let has_news = self.has_news.lock().expect(POISONED);
        let mut has_news = match longest {
            _ if *has_news => has_news,
            Some(longest) => self.news.wait_timeout(has_news, longest).expect(POISONED).0,
            None => self.news.wait(has_news).expect(POISONED),
        };
        *has_news = false;
    }
}
