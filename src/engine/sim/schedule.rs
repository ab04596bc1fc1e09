//! The event queue: when each message, collective, timer and cost comes to its end.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use rustc_hash::FxHashMap;

use super::hostility::Hostility;
use super::network::SharedLinks;
use super::ports::{Flight, Ports};
use super::random::{Purpose, Random};
use crate::engine::timer_queue::{TimerKey, TimerQueue};
use crate::network::LinkUsage;
use crate::protocol::{
    Address, Caller, Envelope, Route, Timer, ToCoordinator, ToWorker, Traffic, WorkerId,
};
use crate::settings::{Nanos, Settings, nanos};

/// The most messages that go to the coordinator in one batch.
const BATCH: usize = 128;

/// Gives the message of a `compute`'s panic, or `None`, once it has really ended.
type JobEnd = mpsc::Receiver<Option<String>>;

pub(super) enum Event {
    /// A message starts to leave its sender's port.
    Departure(Envelope, Flight),
    Arrival(Envelope),
    /// The members of a collective get their replies.
    Conclusion(Vec<(WorkerId, ToWorker)>),
    Timer(Timer),
    Worked(Caller, Option<JobEnd>),
}

pub(super) struct Schedule {
    settings: Arc<Settings>,
    now: Nanos,
    /// The events of this instant, in order.
    due: VecDeque<Event>,
    later: TimerQueue<Event>,
    timers: FxHashMap<Timer, TimerKey>,
    /// Crashes come only if time gets there for another reason, and then before all else.
    crashes: TimerQueue<Event>,
    links: Links,
    processors: Vec<Processor>,
    noise: Random,
    crash_draws: Random,
    hostility: Option<Hostility>,
    /// Under random crashes, the mean time until one worker's next.
    mean_uptime: Option<f64>,
}

#[expect(clippy::large_enum_variant, reason = "a run has one, and every message uses it")]
enum Links {
    /// On a flat network a transfer queues, so its arrival is known when it departs.
    Queued(Ports),
    /// With nodes or sites, its arrival moves whenever another transfer starts or ends. So the links
    /// keep the event until it is due.
    Shared(Box<SharedLinks<Event>>),
}

#[derive(Clone, Default)]
struct Processor {
    slowdown: f64,
    free_at: Nanos,
    /// The ends of the costs that it has yet to pay. They are kept only in a run with crashes.
    ends: VecDeque<TimerKey>,
    next_crash: Option<TimerKey>,
}

impl Schedule {
    pub fn new(settings: &Arc<Settings>) -> Schedule {
        let mut processors =
            vec![Processor { slowdown: 1.0, ..Processor::default() }; settings.workers];
        for &(rank, slowdown) in &settings.stragglers {
            processors[rank].slowdown = slowdown;
        }
        let hostility = settings.is_hostile.then(|| Hostility::draw(settings));
        // Each worker fails on its own, at its share of the whole job's rate.
        let mean_uptime = settings.time_between_crashes.map(|time| {
            nanos(time) as f64
                * settings.workers as f64
                * hostility.as_ref().map_or(1.0, Hostility::stretch)
        });
        Schedule {
            settings: settings.clone(),
            hostility,
            mean_uptime,
            now: 0,
            due: VecDeque::new(),
            later: TimerQueue::default(),
            timers: FxHashMap::default(),
            crashes: TimerQueue::default(),
            links: match settings.network.flat_wire() {
                Some(wire) => Links::Queued(Ports::new(settings, wire)),
                None => Links::Shared(Box::new(SharedLinks::new(settings))),
            },
            processors,
            noise: Random::new(settings.seed, Purpose::Noise),
            crash_draws: Random::new(settings.seed, Purpose::Crashes),
        }
    }

    #[inline]
    pub fn next_due(&mut self) -> Option<Event> {
        self.due.pop_front()
    }

    /// `first`, and the messages to the coordinator that are due right after it.
    pub fn batch_for_coordinator(&mut self, first: ToCoordinator) -> Vec<ToCoordinator> {
        let is_one = |event: &&Event| matches!(event, Event::Arrival(Envelope::Coordinator(_)));
        let more = self.due.iter().take(BATCH - 1).take_while(is_one).count();
        let mut batch = Vec::with_capacity(1 + more);
        batch.push(first);
        for _ in 0..more {
            if let Some(Event::Arrival(Envelope::Coordinator(message))) = self.due.pop_front() {
                batch.push(message);
            }
        }
        batch
    }

    /// Moves to the time of the next event, if there is one.
    pub fn advance(&mut self) -> Option<Nanos> {
        let mut next = self.later.next_time();
        if let Links::Shared(links) = &mut self.links {
            next = next.into_iter().chain(links.fabric.next_time(self.now)).min();
        }
        self.now = next?.min(self.crashes.next_time().unwrap_or(Nanos::MAX));
        while let Some(event) = self.crashes.pop_due(self.now) {
            self.due.push_back(event);
        }
        if let Links::Shared(links) = &mut self.links {
            let mut arrived = Vec::new();
            links.fabric.advance(self.now, |event| arrived.push(event));
            arrived.into_iter().for_each(|event| self.arrive(event));
        }
        while let Some(event) = self.later.pop_due(self.now) {
            self.due.push_back(event);
        }
        Some(self.now)
    }

    pub fn has_later_event(&self) -> bool {
        self.later.next_time().is_some()
            || matches!(&self.links, Links::Shared(links) if !links.fabric.is_idle())
    }

    pub fn link_usage(&self) -> Vec<LinkUsage> {
        match &self.links {
            Links::Queued(_) => Vec::new(),
            Links::Shared(links) => links.usage(),
        }
    }

    #[inline]
    fn plan(&mut self, at: Nanos, event: Event) -> Option<TimerKey> {
        if at > self.now {
            return Some(self.later.add(at, event));
        }
        self.due.push_back(event);
        None
    }

    pub fn deliver_first(&mut self, envelope: Envelope) {
        self.due.push_front(Event::Arrival(envelope));
    }

    #[inline]
    pub fn send(&mut self, from: Address, envelope: Envelope, route: Route) {
        let Route::Data(bytes) = route else { return self.due.push_back(Event::Arrival(envelope)) };
        let to = envelope.address();
        match &mut self.links {
            Links::Queued(ports) => {
                let (start, flight) = ports.queue(from, to, bytes, self.now);
                self.plan(start, Event::Departure(envelope, flight));
            }
            Links::Shared(links) => {
                let cost = links.message((from, to), bytes, self.hostility.as_mut());
                self.due.extend(links.begin(self.now, cost, Event::Arrival(envelope)));
            }
        }
    }

    /// Only a flat network has departures.
    #[inline]
    pub fn depart(&mut self, envelope: Envelope, flight: Flight) {
        if let Links::Queued(ports) = &mut self.links {
            let arrival = ports.depart(flight, self.now, self.hostility.as_mut());
            self.plan(arrival, Event::Arrival(envelope));
        }
    }

    pub fn conclude(&mut self, traffic: Traffic, replies: Vec<(WorkerId, ToWorker)>) {
        let members = replies.iter().map(|reply| reply.0.index());
        match &mut self.links {
            Links::Queued(ports) => {
                let end = ports.occupy(members, traffic, self.now);
                self.plan_replies(end, replies);
            }
            Links::Shared(links) => {
                let cost = links.collective(members, traffic);
                if let Some(event) = links.begin(self.now, cost, Event::Conclusion(replies)) {
                    self.arrive(event);
                }
            }
        }
    }

    /// A transfer over shared links has ended.
    fn arrive(&mut self, event: Event) {
        match event {
            Event::Conclusion(replies) => self.plan_replies(self.now, replies),
            event => self.due.push_back(event),
        }
    }

    /// In a hostile schedule, each member hears late by as much as one of its messages would be.
    fn plan_replies(&mut self, end: Nanos, replies: Vec<(WorkerId, ToWorker)>) {
        if self.hostility.is_none() {
            self.plan(end, Event::Conclusion(replies));
            return;
        }
        let usual = match &self.links {
            Links::Queued(ports) => ports.latency(),
            Links::Shared(links) => links.latency(),
        };
        for (worker, reply) in replies {
            let late = self.hostility.as_mut().map_or(0, |hostility| {
                (hostility.latency(worker.index(), usual) - usual).round() as Nanos
            });
            self.plan(end.saturating_add(late), Event::Arrival(Envelope::Worker(worker, reply)));
        }
    }

    /// A timer for this very instant fires only after all else that the instant holds.
    pub fn set_timer(&mut self, timer: Timer, at: Nanos) {
        self.timers.insert(timer, self.later.add(at.max(self.now), Event::Timer(timer)));
    }

    pub fn cancel_timer(&mut self, timer: Timer) {
        self.timers.remove(&timer).into_iter().for_each(|key| self.later.cancel(key));
    }

    /// Plans the end of an incarnation that began `at` that time: the `planned` one or a random one.
    pub fn plan_crash(
        &mut self,
        worker: WorkerId,
        incarnation: u32,
        at: Nanos,
        planned: Option<Nanos>,
    ) {
        let uptime =
            self.mean_uptime.map(|mean| (mean * self.crash_draws.exponential()).ceil() as Nanos);
        let times = [(planned, true), (uptime.map(|uptime| at.saturating_add(uptime)), false)];
        let first = times
            .into_iter()
            .filter_map(|(time, is_planned)| Some((time?, is_planned)))
            .min_by_key(|crash| crash.0);
        self.processors[worker.index()].next_crash = first.map(|(time, is_planned)| {
            self.crashes.add(
                time,
                Event::Arrival(Envelope::Worker(
                    worker,
                    ToWorker::Crash { incarnation, is_planned },
                )),
            )
        });
    }

    /// The worker has crashed.
    pub fn halt(&mut self, worker: WorkerId) {
        let processor = &mut self.processors[worker.index()];
        processor.free_at = self.now;
        processor.ends.drain(..).for_each(|end| self.later.cancel(end));
        processor.next_crash.take().into_iter().for_each(|crash| self.crashes.cancel(crash));
    }

    pub fn work(&mut self, caller: Caller, cost: Nanos, job: Option<JobEnd>) {
        let rank = caller.worker.index();
        let processor = &mut self.processors[rank];
        let hostility = self.hostility.as_mut().map_or(1.0, |hostility| hostility.slowdown(rank));
        let factor =
            processor.slowdown * hostility * self.noise.factor(self.settings.noise.as_ref());
        let cost = if factor == 1.0 { cost } else { (cost as f64 * factor).round() as Nanos };
        processor.free_at = processor.free_at.max(self.now).saturating_add(cost);
        let end = processor.free_at;
        while processor.ends.pop_front_if(|end| end.time <= self.now).is_some() {}
        let key = self.plan(end, Event::Worked(caller, job));
        self.processors[rank].ends.extend(key.filter(|_| self.settings.has_crashes()));
    }
}
