//! The simulator as the actors' host, and its loop, which alternates between events and workers.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::queue::SimEvent;
use super::schedule::Schedule;
use crate::diagnosis;
use crate::engine::attempts::{self, Attempt};
use crate::engine::compute;
use crate::engine::directory::Directory;
use crate::engine::spawn::{join, spawn};
use crate::engine::storage::Storage;
use crate::engine::task::{Assignment, Executor, Trainer};
use crate::engine::verdict::{Cause, RunOutput, Verdict};
use crate::error::Result;
use crate::observe::Journal;
use crate::protocol::{Address, Caller, Effect, Envelope, Host, Outbox, ToWorker, WorkerId};
use crate::settings::{Nanos, Settings, Warnings};

/// How long a trainer that awaits something outside the library gets, when nothing else can happen.
const OUTSIDE_TIME: Duration = Duration::from_secs(1);

/// Runs on a new thread, so that the caller's runtime, pool or stack size makes no difference.
pub(crate) fn run(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<RunOutput> {
    thread::scope(|scope| {
        spawn(scope, "trainyard-sim".into(), || run_here(settings, trainer)).and_then(join)
    })
}

pub(crate) fn run_here(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<RunOutput> {
    let schedule = Rc::new(RefCell::new(Schedule::new(settings)));
    let journal = settings.keeps_journal.then(Journal::default);
    let output =
        attempts::run(settings, |next| attempt(next, &schedule, journal.as_ref(), trainer))?;
    let journal = journal.map_or_else(Vec::new, |journal| std::mem::take(&mut *journal.lock()));
    let schedule = &mut *schedule.borrow_mut();
    let (links, unmet_outages) =
        (schedule.transport.link_usage(), schedule.transport.outages.unmet());
    Ok(RunOutput { journal, links, unmet_outages, faults: schedule.take_faults(), ..output })
}

fn attempt(
    Attempt { settings, storage, places, survivors }: Attempt,
    schedule: &Rc<RefCell<Schedule>>,
    journal: Option<&Journal>,
    trainer: Trainer<'_>,
) -> RunOutput {
    let now = schedule.borrow_mut().begin_attempt(places);
    let assignment =
        Assignment { survivors, ..Assignment::new(0..settings.workers, &Arc::default()) };
    let sim = Rc::new(Simulator {
        directory: Directory::new(&settings, std::slice::from_ref(&assignment)),
        verdict: Verdict::new(settings.workers),
        storage,
        warnings: settings.warnings.clone(),
        time_limit: settings.time_limit.unwrap_or(Nanos::MAX),
        now: Cell::new(now),
        is_ahead: Cell::new(false),
        schedule: schedule.clone(),
    });
    let mut executor = Executor::new(assignment, &settings, sim.clone(), journal, trainer);
    sim.drive(&mut executor);
    let workers = executor.finish(sim.verdict.restarts());
    sim.verdict.conclude(workers, &sim.directory, &*sim)
}

struct Simulator {
    directory: Directory,
    verdict: Verdict,
    storage: Arc<Storage>,
    warnings: Warnings,
    time_limit: Nanos,
    /// The schedule's time, but no later than the limit.
    now: Cell<Nanos>,
    /// Whether the coordinator is handling a message ahead of its turn, so that its effects must wait.
    is_ahead: Cell<bool>,
    schedule: Rc<RefCell<Schedule>>,
}

impl Simulator {
    /// Time moves only when no event is due and no worker is awake.
    fn drive(&self, executor: &mut Executor<'_>) {
        while !self.verdict.has_failed() {
            let event = self.schedule.borrow_mut().queue.next_due();
            if let Some(event) = event {
                self.happen(event);
            } else if executor.queue.has_news() {
                executor.poll();
            } else if !self.advance() {
                if self.verdict.have_all_retired() {
                    break;
                } else if !is_woken_from_outside(executor) {
                    self.verdict.fail(Cause::Deadlock(self.now()), self.now());
                }
            }
        }
    }

    /// Says whether there was anything to advance to.
    fn advance(&self) -> bool {
        let Some(now) = self.schedule.borrow_mut().advance() else { return false };
        self.now.set(now.min(self.time_limit));
        if (now > self.time_limit || now == Nanos::MAX) && !self.verdict.have_all_retired() {
            self.verdict.fail(Cause::TimeLimit(self.time_limit), self.now());
        }
        true
    }

    #[inline]
    fn happen(&self, event: SimEvent) {
        match event {
            SimEvent::Arrival(packed) => {
                let envelope = self.schedule.borrow_mut().queue.unpack(packed);
                self.deliver(envelope);
            }
            SimEvent::Effects(mut effects) => self.apply(Address::Coordinator, &mut effects),
            SimEvent::Departure(packed, flight) => {
                let Schedule { transport, queue, .. } = &mut *self.schedule.borrow_mut();
                transport.depart(packed, flight, queue);
            }
            SimEvent::Crash { worker, incarnation, is_planned } => {
                self.directory
                    .deliver_to_worker(worker, ToWorker::Crash { incarnation, is_planned });
            }
            SimEvent::Timer(timer) => {
                self.schedule.borrow_mut().cancel_timer(timer);
                self.deliver(timer.envelope());
            }
            SimEvent::Moved(collective) => self.schedule.borrow_mut().on_moved(collective),
            SimEvent::Conclusion(replies) => {
                for (worker, reply) in replies {
                    self.directory.deliver_to_worker(worker, reply);
                }
            }
            // Once all have returned, only their last messages to the tables matter.
            SimEvent::Worked(..) if self.verdict.have_all_retired() => {}
            SimEvent::Worked(Caller { worker, call }, job) => {
                let panic = job.and_then(|job| job.recv().ok()?);
                self.directory.deliver_to_worker(worker, ToWorker::Worked { call, panic });
            }
        }
    }

    fn deliver(&self, envelope: Envelope) {
        let duty = self.directory.deliver(envelope, true, self);
        assert!(duty.is_none(), "between two events, every server is idle");
    }
}

/// Gives a thread of a trainer's own some real time. Says whether a worker has been woken.
fn is_woken_from_outside(executor: &Executor<'_>) -> bool {
    let start = Instant::now();
    while executor.may_be_woken_from_outside()
        && !executor.queue.has_news()
        && start.elapsed() < OUTSIDE_TIME
    {
        executor.queue.sleep_for(OUTSIDE_TIME / 10);
    }
    // This also takes the queue's lock, and so sees a wake-up whose waker has just been dropped.
    executor.queue.sleep_for(Duration::ZERO);
    executor.queue.has_news()
}

impl Host for Simulator {
    fn now(&self) -> Nanos {
        self.now.get()
    }

    fn stop_flag(&self) -> &Arc<AtomicBool> {
        &self.verdict.has_failed
    }

    fn processor_name(&self, worker: WorkerId) -> String {
        format!("sim-{}", self.schedule.borrow().transport.place(worker))
    }

    fn apply(&self, from: Address, effects: &mut Outbox) {
        let mut schedule = self.schedule.borrow_mut();
        if self.is_ahead.get() {
            return schedule.queue.due.push_back(SimEvent::Effects(std::mem::take(effects)));
        }
        // A worker's message that would be the next event anyway is spared the queue.
        if let (Address::Worker(_), [Effect::Send(Envelope::Coordinator(_), _)]) =
            (from, &effects[..])
            && schedule.queue.due.is_empty()
            && schedule.transport.outages.is_empty()
            && let Some(Effect::Send(envelope, _)) = effects.pop()
        {
            drop(schedule);
            self.is_ahead.set(true);
            self.deliver(envelope);
            return self.is_ahead.set(false);
        }
        let now = self.now();
        for effect in effects.drain(..) {
            match effect {
                Effect::Send(envelope, route) => schedule.send(from, envelope, route),
                Effect::Conclude(traffic, replies, between) => {
                    schedule.conclude(traffic, replies, between.as_deref())
                }
                Effect::SetTimer(timer, when) => schedule.set_timer(timer, when.time(now)),
                Effect::CancelTimer(timer) => schedule.cancel_timer(timer),
                Effect::Work { caller, cost, job } => {
                    // The job runs meanwhile, and the simulation waits for it only when its end is due.
                    let job = job.map(|job| {
                        let (done, end) = mpsc::sync_channel(1);
                        compute::spawn(move || drop(done.send(job())));
                        end
                    });
                    schedule.work(caller, cost, job);
                }
                Effect::Started { worker, incarnation, at, planned } => {
                    schedule.plan_crash(worker, incarnation, at, planned)
                }
                Effect::Crashed(worker) => schedule.halt(worker),
                Effect::RestartJob => self.verdict.restart(),
                Effect::Abort(worker) => schedule.abort(worker),
                Effect::Retired => self.verdict.retire(),
                Effect::Spinning(what) if schedule.has_later_event() => {
                    self.verdict.fail(Cause::Error(diagnosis::busy_wait(*what, now)), now);
                }
                Effect::Spinning(_) => {}
                Effect::WriteCheckpoint(id, checkpoint) => {
                    schedule.queue.deliver_first(self.storage.write(id, checkpoint))
                }
                Effect::LoadCheckpoint(id) => schedule.queue.deliver_first(self.storage.load(id)),
                Effect::Warn(warning) => self.warnings.give(warning),
                Effect::Suspect(error) => self.verdict.suspect(error),
                Effect::Fail(error) => self.verdict.fail(Cause::Error(error), now),
                Effect::Diagnose(cause) => self.verdict.fail(Cause::Error(cause()), now),
            }
        }
    }
}
