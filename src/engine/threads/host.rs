//! The transport between actors that run in real time in one process.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::Dispatch as Subscriber;

use super::pulse::{Busy, Pulse};
use super::signal::Signal;
use crate::engine::agenda::Agenda;
use crate::engine::compute;
use crate::engine::crew::Crew;
use crate::engine::directory::{Directory, Dispatch};
use crate::engine::ending::{Cause, Ending};
use crate::engine::server::Server;
use crate::error::Error;
use crate::kernels::parallel::POOL;
use crate::protocol::{Envelope, Job, Route, Rules, Timer, ToWorker, Token, Transport};
use crate::settings::{Nanos, Settings, nanos};
use crate::worker::{Inlet, Mailbox, Summary, Trainer};

/// A request that touches less is served by the thread that posts it, in a fraction of a
/// millisecond.
const INLINE_BYTES: usize = 4 << 20;
/// How long a thread goes on serving others' requests before the pool takes over.
const INLINE_TIME: Duration = Duration::from_millis(1);

pub(in crate::engine) struct Host {
    pub directory: Directory,
    pub ending: Ending,
    settings: Arc<Settings>,
    start: Instant,
    pulse: Arc<Pulse>,
    signals: Vec<Arc<Signal>>,
    timers: Mutex<Agenda<(Box<Envelope>, Option<Busy>)>>,
}

impl Host {
    pub fn new(
        settings: &Arc<Settings>,
        first_rank: usize,
        workers: Vec<Inlet>,
        threads: usize,
        transport: Weak<dyn Transport>,
    ) -> Host {
        let pulse = Arc::default();
        Host {
            ending: Ending::new(workers.len()),
            directory: Directory::new(first_rank, workers, transport),
            settings: settings.clone(),
            start: Instant::now(),
            signals: (0..threads).map(|_| Arc::new(Signal::new(&pulse))).collect(),
            pulse,
            timers: Mutex::default(),
        }
    }

    /// The body of worker thread number `index`, whose workers have the ranks from `first_rank` on.
    pub fn run_crew(
        &self,
        index: usize,
        first_rank: usize,
        mailboxes: Vec<Mailbox>,
        trainer: Trainer<'_>,
    ) -> Vec<Summary> {
        let (signal, transport) = (&self.signals[index], self.directory.transport());
        let waker = Waker::from(signal.clone());
        let mut crew = Crew::new(first_rank, mailboxes, &self.settings, &transport, trainer, waker);
        while !self.ending.is_over() {
            crew.poll();
            signal.wait(|| crew.depends_on_others());
        }
        crew.finish()
    }

    /// Fires timers until the run is over, and calls `on_still` when nothing can go on.
    pub fn keep_time(&self, on_still: impl Fn()) {
        let next_due = || self.timers.lock().pop_due(self.now());
        while !self.ending.is_over() {
            if let Some((envelope, _busy)) = next_due() {
                self.directory.deliver(*envelope, self);
                continue;
            }
            if self.is_still() {
                on_still();
            }
            let next = self.timers.lock().next_time();
            self.pulse.wait(next.map(|at| Duration::from_nanos(at.saturating_sub(self.now()))));
        }
    }

    pub fn end(&self, cause: Cause) {
        self.ending.fail(cause, self.now());
        self.wake_all();
    }

    /// Whether nothing in this process can make a worker go on.
    pub fn is_still(&self) -> bool {
        self.pulse.is_still()
    }

    #[cfg(feature = "mpi")]
    pub fn stop(&self) {
        self.ending.stop();
        self.wake_all();
    }

    fn add_timer(&self, at: Nanos, envelope: Envelope, busy: Option<Busy>) -> Timer {
        let timer = self.timers.lock().add(at, (Box::new(envelope), busy));
        self.pulse.notify();
        timer
    }

    fn wake_all(&self) {
        self.signals.iter().for_each(Wake::wake_by_ref);
        self.pulse.notify();
    }
}

impl Dispatch for Host {
    fn dispatch<R: Rules>(&self, server: &Arc<Server<R>>, message: R::Message) {
        let is_small = R::work(&message) < INLINE_BYTES;
        if server.push(message) && !(is_small && serve_briefly(server)) {
            serve_on_pool(
                server.clone(),
                self.pulse.hold(),
                tracing::dispatcher::get_default(Clone::clone),
            );
        }
    }
}

/// Says whether the mailbox ran empty in that time.
fn serve_briefly<R: Rules>(server: &Server<R>) -> bool {
    let mut start = None;
    while !server.serve() {
        if start.get_or_insert_with(Instant::now).elapsed() > INLINE_TIME {
            return false;
        }
    }
    true
}

fn serve_on_pool<R: Rules>(server: Arc<Server<R>>, busy: Busy, subscriber: Subscriber) {
    POOL.spawn_fifo(move || {
        if tracing::dispatcher::with_default(&subscriber, || server.serve()) {
            drop(busy);
        } else {
            // A server that is never out of mail must leave the pool to others in between.
            rayon_core::yield_now();
            serve_on_pool(server, busy, subscriber);
        }
    });
}

impl Transport for Host {
    fn now(&self) -> Nanos {
        nanos(self.start.elapsed())
    }

    fn processor_name(&self, _: usize) -> String {
        hostname::get().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn post(&self, envelope: Envelope, _: Route) {
        self.directory.deliver(envelope, self);
    }

    fn set_timer(&self, at: Nanos, envelope: Envelope) -> Timer {
        self.add_timer(at, envelope, Some(self.pulse.hold()))
    }

    fn set_fuse(&self, at: Nanos, envelope: Envelope) -> Timer {
        self.add_timer(at, envelope, None)
    }

    fn cancel(&self, timer: Timer) {
        self.timers.lock().cancel(timer);
    }

    fn work(&self, rank: usize, token: Token, _: Nanos, job: Option<Job>) {
        let worked = move |panic| ToWorker::Worked { token, panic };
        let Some(job) = job else { return self.tell(rank, worked(None)) };
        let (transport, busy) = (Arc::downgrade(&self.directory.transport()), self.pulse.hold());
        compute::spawn(move || {
            let panic = job();
            if let Some(transport) = transport.upgrade() {
                transport.tell(rank, worked(panic));
            }
            drop(busy);
        });
    }

    fn retire(&self, _: usize) {
        self.ending.retire();
        if self.ending.all_retired() {
            self.wake_all();
        }
    }

    fn fail(&self, error: Error) {
        self.end(Cause::Error(error));
    }

    fn suspect(&self, error: Error) {
        self.ending.suspect(error);
    }

    fn has_stopped(&self) -> bool {
        self.ending.has_failed()
    }
}
