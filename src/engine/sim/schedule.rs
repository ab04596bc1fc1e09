//! The event queue: when each message, collective and cost comes to its end.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use super::network::{Flight, Ports};
use super::profile::Profile;
use super::random::{Purpose, Random};
use crate::engine::agenda::Agenda;
use crate::protocol::{Envelope, Movement, Port, Route, Timer, ToWorker, Token};
use crate::settings::{Nanos, Settings, nanos};

/// Gives the message of a `compute`'s panic, or `None`, once it has really ended.
type JobEnd = mpsc::Receiver<Option<String>>;

/// Envelopes are boxed once, since an event is moved many times.
pub(super) enum Event {
    /// A message starts to leave its sender's port.
    Departure(Box<Envelope>, Flight),
    Arrival(Box<Envelope>),
    Conclusion(Vec<(usize, ToWorker)>),
    Worked {
        rank: usize,
        token: Token,
        job: Option<JobEnd>,
    },
}

pub(super) struct Schedule {
    settings: Arc<Settings>,
    now: Nanos,
    /// The events of this instant, in order.
    due: VecDeque<Event>,
    later: Agenda<Event>,
    /// Crashes, which come only if time gets there for another reason.
    fuses: Agenda<Event>,
    ports: Ports,
    processors: Vec<Processor>,
    noise: Random,
    crashes: Random,
    profile: Option<Profile>,
    /// The mean life of one worker under random crashes.
    mean_life: Option<f64>,
}

#[derive(Clone)]
struct Processor {
    slowdown: f64,
    free_at: Nanos,
    /// The ends of the costs that it has yet to pay.
    ends: VecDeque<Timer>,
}

impl Schedule {
    pub fn new(settings: &Arc<Settings>) -> Schedule {
        let mut processors =
            vec![Processor { slowdown: 1.0, free_at: 0, ends: VecDeque::new() }; settings.workers];
        for &(rank, slowdown) in &settings.stragglers {
            processors[rank].slowdown = slowdown;
        }
        let profile = settings.is_hostile.then(|| Profile::draw(settings));
        // Each worker fails on its own, at its share of the whole job's rate.
        let mean_life = settings.time_between_crashes.map(|time| {
            nanos(time) as f64
                * settings.workers as f64
                * profile.as_ref().map_or(1.0, Profile::stretch)
        });
        Schedule {
            settings: settings.clone(),
            profile,
            mean_life,
            now: 0,
            due: VecDeque::new(),
            later: Agenda::default(),
            fuses: Agenda::second(),
            ports: Ports::new(settings),
            processors,
            noise: Random::new(settings.seed, Purpose::Noise),
            crashes: Random::new(settings.seed, Purpose::Crashes),
        }
    }

    pub fn next_due(&mut self) -> Option<Event> {
        self.due.pop_front()
    }

    /// Moves to the time of the next event, if there is one.
    pub fn advance(&mut self) -> Option<Nanos> {
        self.now = self.later.next_time()?.min(self.fuses.next_time().unwrap_or(Nanos::MAX));
        self.due.extend(std::iter::from_fn(|| self.fuses.pop_due(self.now)));
        self.due.extend(std::iter::from_fn(|| self.later.pop_due(self.now)));
        Some(self.now)
    }

    fn plan(&mut self, at: Nanos, event: Event) -> Option<Timer> {
        if at > self.now {
            return Some(self.later.add(at, event));
        }
        self.due.push_back(event);
        None
    }

    pub fn post(&mut self, envelope: Envelope, route: Route) {
        let envelope = Box::new(envelope);
        let (from, to, bytes) = match (route, &*envelope) {
            (Route::Network { from, bytes }, Envelope::Worker(rank, _)) => {
                (from, Port::Worker(*rank), bytes)
            }
            (Route::Network { from, bytes }, Envelope::Shard(id, _)) => {
                (from, Port::Server(id.index), bytes)
            }
            _ => return self.due.push_back(Event::Arrival(envelope)),
        };
        let (start, flight) = self.ports.queue(from, to, bytes, self.now);
        self.plan(start, Event::Departure(envelope, flight));
    }

    pub fn depart(&mut self, envelope: Box<Envelope>, flight: Flight) {
        let arrival = self.ports.depart(flight, self.now, self.profile.as_mut());
        self.plan(arrival, Event::Arrival(envelope));
    }

    pub fn conclude(&mut self, movement: Movement, replies: Vec<(usize, ToWorker)>) {
        let end = self.ports.hold(replies.iter().map(|reply| reply.0), movement, self.now);
        if self.profile.is_none() {
            self.plan(end, Event::Conclusion(replies));
            return;
        }
        for (rank, reply) in replies {
            let late =
                self.profile.as_mut().map_or(0, |profile| self.ports.lateness(rank, profile));
            self.plan(
                end.saturating_add(late),
                Event::Arrival(Envelope::Worker(rank, reply).into()),
            );
        }
    }

    /// A timer for this very instant fires only after all else that the instant holds.
    pub fn set_timer(&mut self, at: Nanos, envelope: Envelope) -> Timer {
        self.later.add(at.max(self.now), Event::Arrival(envelope.into()))
    }

    pub fn set_fuse(&mut self, at: Nanos, envelope: Envelope) -> Timer {
        self.fuses.add(at, Event::Arrival(envelope.into()))
    }

    pub fn cancel(&mut self, timer: Timer) {
        self.later.cancel(timer).or_else(|| self.fuses.cancel(timer));
    }

    pub fn time_to_crash(&mut self) -> Option<Nanos> {
        Some((self.mean_life? * self.crashes.exponential()).ceil() as Nanos)
    }

    pub fn has_later_event(&self) -> bool {
        self.later.next_time().is_some()
    }

    pub fn halt(&mut self, rank: usize) {
        let processor = &mut self.processors[rank];
        processor.free_at = self.now;
        processor.ends.drain(..).for_each(|end| drop(self.later.cancel(end)));
    }

    pub fn work(&mut self, rank: usize, token: Token, cost: Nanos, job: Option<JobEnd>) {
        let processor = &mut self.processors[rank];
        let hostility = self.profile.as_mut().map_or(1.0, |profile| profile.slowdown(rank));
        let factor =
            processor.slowdown * hostility * self.noise.factor(self.settings.noise.as_ref());
        let cost = if factor == 1.0 { cost } else { (cost as f64 * factor).round() as Nanos };
        processor.free_at = processor.free_at.max(self.now).saturating_add(cost);
        let end = processor.free_at;
        while processor.ends.pop_front_if(|end| end.0 <= self.now).is_some() {}
        let timer = self.plan(end, Event::Worked { rank, token, job });
        self.processors[rank].ends.extend(timer);
    }
}
