//! The simulator's transport, and the loop that alternates between events and workers.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak, mpsc};

use parking_lot::Mutex;

use super::schedule::{Event, Schedule};
use crate::engine::compute;
use crate::engine::crew::Crew;
use crate::engine::directory::{Directory, Dispatch};
use crate::engine::ending::{Cause, Ending};
use crate::engine::server::Server;
use crate::error::Error;
use crate::protocol::{
    Envelope, Job, Movement, Route, Rules, Step, Timer, ToWorker, Token, Transport,
};
use crate::settings::{Nanos, Settings};
use crate::worker::Inlet;

pub(super) struct Simulator {
    pub directory: Directory,
    pub ending: Ending,
    pub journal: Mutex<Vec<Step>>,
    time_limit: Nanos,
    /// A copy of the schedule's time, which can be read without its lock.
    now: AtomicU64,
    schedule: Mutex<Schedule>,
}

impl Simulator {
    pub fn new(
        settings: &Arc<Settings>,
        workers: Vec<Inlet>,
        transport: Weak<dyn Transport>,
    ) -> Self {
        Simulator {
            directory: Directory::new(0, workers, transport),
            ending: Ending::new(settings.workers),
            journal: Mutex::default(),
            time_limit: settings.time_limit.unwrap_or(Nanos::MAX),
            now: AtomicU64::new(0),
            schedule: Mutex::new(Schedule::new(settings)),
        }
    }

    /// Time moves only when no event is due and no worker is awake.
    pub fn drive(&self, crew: &mut Crew<'_>) {
        let next_due = || self.schedule.lock().next_due();
        while !self.ending.has_failed() {
            if let Some(event) = next_due() {
                self.happen(event);
            } else if !crew.poll() && !self.advance() {
                if self.ending.all_retired() {
                    break;
                } else if !wait_for_outside(crew) {
                    self.ending.fail(Cause::Deadlock(self.now()), self.now());
                }
            }
        }
    }

    /// Says whether there was anything to advance to.
    fn advance(&self) -> bool {
        let Some(now) = self.schedule.lock().advance() else { return false };
        self.now.store(now.min(self.time_limit), Ordering::Relaxed);
        if (now > self.time_limit || now == Nanos::MAX) && !self.ending.all_retired() {
            self.ending.fail(Cause::TimeLimit(self.time_limit), self.now());
        }
        true
    }

    fn happen(&self, event: Event) {
        match event {
            Event::Arrival(envelope) => self.directory.deliver(*envelope, self),
            Event::Departure(envelope, flight) => self.schedule.lock().depart(envelope, flight),
            Event::Conclusion(replies) => {
                for (rank, reply) in replies {
                    self.directory.deliver(Envelope::Worker(rank, reply), self);
                }
            }
            // Once all have returned, only their last messages to the tables matter.
            Event::Worked { .. } if self.ending.all_retired() => {}
            Event::Worked { rank, token, job } => {
                let panic = job.and_then(|job| job.recv().ok()?);
                self.directory
                    .deliver(Envelope::Worker(rank, ToWorker::Worked { token, panic }), self);
            }
        }
    }
}

/// Gives a thread of the trainer's own a second of real time. Says whether a worker was woken.
fn wait_for_outside(crew: &mut Crew<'_>) -> bool {
    let start = std::time::Instant::now();
    while crew.may_be_woken_from_outside() && start.elapsed().as_secs() == 0 {
        if crew.poll() {
            return true;
        }
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    crew.poll()
}

impl Dispatch for Simulator {
    fn dispatch<R: Rules>(&self, server: &Arc<Server<R>>, message: R::Message) {
        if server.push(message) {
            while !server.serve() {}
        }
    }
}

impl Transport for Simulator {
    fn now(&self) -> Nanos {
        self.now.load(Ordering::Relaxed)
    }

    fn processor_name(&self, rank: usize) -> String {
        format!("sim-{rank}")
    }

    fn post(&self, envelope: Envelope, route: Route) {
        self.schedule.lock().post(envelope, route);
    }

    fn conclude(&self, movement: Movement, replies: Vec<(usize, ToWorker)>) {
        self.schedule.lock().conclude(movement, replies);
    }

    fn set_timer(&self, at: Nanos, envelope: Envelope) -> Timer {
        self.schedule.lock().set_timer(at, envelope)
    }

    fn set_fuse(&self, at: Nanos, envelope: Envelope) -> Timer {
        self.schedule.lock().set_fuse(at, envelope)
    }

    fn time_to_crash(&self) -> Option<Nanos> {
        self.schedule.lock().time_to_crash()
    }

    fn halt(&self, rank: usize) {
        self.schedule.lock().halt(rank);
    }

    fn cancel(&self, timer: Timer) {
        self.schedule.lock().cancel(timer);
    }

    /// The job runs meanwhile, and the simulation waits for it only when its end is due.
    fn work(&self, rank: usize, token: Token, cost: Nanos, job: Option<Job>) {
        let job = job.map(|job| {
            let (done, end) = mpsc::sync_channel(1);
            compute::spawn(move || drop(done.send(job())));
            end
        });
        self.schedule.lock().work(rank, token, cost, job);
    }

    fn has_later_event(&self) -> bool {
        self.schedule.lock().has_later_event()
    }

    fn journal(&self, step: Step) {
        self.journal.lock().push(step);
    }

    fn retire(&self, _: usize) {
        self.ending.retire();
    }

    fn fail(&self, error: Error) {
        self.ending.fail(Cause::Error(error), self.now());
    }

    fn suspect(&self, error: Error) {
        self.ending.suspect(error);
    }

    fn has_stopped(&self) -> bool {
        self.ending.has_failed()
    }
}
