//! The wake-up and quiescence protocol under loom, which tries every order of the threads' steps.
//!
//! `wake` is the library's own file. The loops round it are those of `engine/task.rs`, `server.rs`
//! and `threads/host.rs`, with a counter for a mailbox. A lost wake-up leaves a thread asleep, which
//! loom reports as a deadlock.

#[allow(dead_code, reason = "loom has no time, so the timed sleep is left out")]
#[path = "../src/engine/wake.rs"]
mod wake;

mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
    pub use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
}

use loom::thread;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use sync::{Arc, AtomicBool, AtomicUsize, Mutex};
use wake::{Active, ActivityCount, Door, MAIL, ReadyQueue};

fn model(threads: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(threads);
}

/// Its counters are `Relaxed`, so only the protocol makes a message visible to the runner.
struct Actor {
    door: Door<()>,
    mailbox: AtomicUsize,
    handled: AtomicUsize,
}

impl Default for Actor {
    fn default() -> Actor {
        Actor { door: Door::new(), mailbox: AtomicUsize::new(0), handled: AtomicUsize::new(0) }
    }
}

impl Actor {
    /// Says whether the sender has the duty to have it run.
    fn deliver(&self) -> bool {
        self.door.deliver((), |()| _ = self.mailbox.fetch_add(1, Relaxed))
    }

    /// Says whether it has come to rest.
    fn poll(&self) -> bool {
        let mut messages = usize::from(self.door.take_first().is_some());
        if self.door.readiness.take(MAIL) {
            messages += self.mailbox.swap(0, Relaxed);
        }
        self.handled.fetch_add(messages, Relaxed);
        self.door.readiness.try_rest(MAIL)
    }
}

/// A worker with a thread of its own.
struct Worker {
    actor: Actor,
    queue: ReadyQueue,
}

impl Worker {
    fn new(count: &Arc<ActivityCount>) -> Arc<Worker> {
        Arc::new(Worker { actor: Actor::default(), queue: ReadyQueue::new(count) })
    }

    fn deliver(&self) {
        if self.actor.deliver() {
            self.queue.push(0);
        }
    }

    fn run_until(&self, is_over: impl Fn() -> bool) {
        let mut woken = Default::default();
        loop {
            self.queue.take(&mut woken);
            if !woken.is_empty() && !self.actor.poll() {
                self.queue.push(0);
            }
            if is_over() {
                return;
            }
            self.queue.sleep(true);
        }
    }
}

#[test]
fn a_server_that_its_senders_run_handles_every_message() {
    model(|| {
        let server = Arc::new(Actor::default());
        let send = |server: &Actor| {
            if server.deliver() {
                while !server.poll() {}
            }
        };
        let others = [server.clone(), server.clone()].map(|own| thread::spawn(move || send(&own)));
        send(&server);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(server.handled.load(Relaxed), 3);
    });
}

#[test]
fn a_message_that_is_spared_the_mailbox_overtakes_none_of_its_senders() {
    model(|| {
        let server = Arc::new((Door::new(), Mutex::new(Vec::new()), Mutex::new(Vec::new())));
        let send = |(door, mailbox, handled): &(Door<u8>, Mutex<Vec<u8>>, Mutex<Vec<u8>>),
                    message| {
            let mut has_duty =
                door.deliver(message, |message| mailbox.lock().unwrap().push(message));
            while has_duty {
                handled.lock().unwrap().extend(door.take_first());
                if door.readiness.take(MAIL) {
                    handled.lock().unwrap().append(&mut mailbox.lock().unwrap());
                }
                has_duty = !door.readiness.try_rest(MAIL);
            }
        };
        let own = server.clone();
        let other = thread::spawn(move || send(&own, 0));
        send(&server, 1);
        send(&server, 2);
        other.join().unwrap();
        let handled = server.2.lock().unwrap();
        assert!(matches!(handled[..], [0, 1, 2] | [1, 0, 2] | [1, 2, 0]), "{handled:?}");
    });
}

#[test]
fn a_sleeping_thread_is_woken_for_every_message() {
    model(|| {
        let worker = Worker::new(&Arc::default());
        let senders =
            [worker.clone(), worker.clone()].map(|to| thread::spawn(move || to.deliver()));
        worker.run_until(|| worker.actor.handled.load(Relaxed) == 2);
        senders.into_iter().for_each(|sender| sender.join().unwrap());
    });
}

#[test]
fn the_timekeeper_sees_quiescence_when_all_is_handled_and_no_sooner() {
    model(|| {
        let count = Arc::<ActivityCount>::default();
        let (worker, is_over) = (Worker::new(&count), Arc::new(AtomicBool::new(false)));
        let (to, active) = (worker.clone(), Active::new(&count));
        let compute = thread::spawn(move || {
            to.deliver();
            drop(active);
        });
        let (own, end) = (worker.clone(), is_over.clone());
        let workers = thread::spawn(move || own.run_until(|| end.load(SeqCst)));
        while !count.is_zero() {
            count.wait(None);
        }
        assert_eq!(worker.actor.handled.load(Relaxed), 1);
        is_over.store(true, SeqCst);
        worker.queue.interrupt();
        [compute, workers].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
