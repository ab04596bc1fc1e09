//! The wake-up and quiescence protocol under loom, which tries every order of the threads' steps.
//!
//! `wake` is the library's own file. The loops round it are those of `engine/task.rs`, `server.rs`
//! and `threads/host.rs`, with a counter for a mailbox. A lost wake-up leaves a thread asleep, which
//! loom reports as a deadlock.

#[allow(dead_code, reason = "loom has no time, so the timed sleep is left out")]
#[path = "../src/engine/wake.rs"]
mod wake;

mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
    pub use loom::sync::{Arc, Condvar, Mutex, MutexGuard};
}

use loom::thread;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use sync::{Arc, AtomicBool, AtomicUsize, Mutex};
use wake::{Active, ActivityCount, Door, MAIL, ReadyQueue, Waiting};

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
        let messages = match self.door.take() {
            Waiting::Nothing => 0,
            Waiting::One(()) => 1,
            Waiting::InMailbox => self.mailbox.swap(0, Relaxed),
        };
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

/// A server that notes the order of its messages, and takes one from its mailbox in each poll.
struct Recorder {
    door: Door<u8>,
    mailbox: Mutex<VecDeque<u8>>,
    handled: Mutex<Vec<u8>>,
}

impl Recorder {
    fn send(&self, message: u8, is_small: bool) {
        let readiness = &self.door.readiness;
        let put = |message| self.mailbox.lock().unwrap().push_back(message);
        let handle = |message| self.handled.lock().unwrap().push(message);
        let mut has_duty = if is_small && readiness.notify(0) {
            handle(message);
            !readiness.try_rest(MAIL)
        } else {
            self.door.deliver(message, put)
        };
        while has_duty {
            match self.door.take() {
                Waiting::Nothing => {}
                Waiting::One(message) => handle(message),
                Waiting::InMailbox => {
                    let oldest = self.mailbox.lock().unwrap().pop_front();
                    if let Some(message) = oldest {
                        handle(message);
                        self.door.leave_in_mailbox(put);
                    }
                }
            }
            has_duty = !readiness.try_rest(MAIL);
        }
    }
}

#[test]
fn a_message_that_is_spared_the_mailbox_overtakes_none_of_its_senders() {
    model(|| {
        let (mailbox, handled) = Default::default();
        let server = Arc::new(Recorder { door: Door::new(), mailbox, handled });
        let own = server.clone();
        let other = thread::spawn(move || own.send(0, false));
        for message in 1..=3 {
            server.send(message, true);
        }
        other.join().unwrap();
        let handled = server.handled.lock().unwrap();
        let own = handled.iter().filter(|&&message| message > 0);
        assert!(handled.len() == 4 && own.eq(&[1, 2, 3]), "{handled:?}");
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
