//! The event queue: when each message, collective and cost comes to its end.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use super::network::{Flight, Ports};
use super::random::{Purpose, Random};
use crate::engine::agenda::Agenda;
use crate::protocol::{CallId, Envelope, Movement, Port, Route, Timer, ToWorker};
use crate::settings::{Nanos, Settings};

/// Gives the message of a `compute`'s panic, or `None`, once it has really ended.
type JobEnd = mpsc::Receiver<Option<String>>;

pub(super) enum Event {
    /// A message starts to leave its sender's port.
    Departure(Envelope, Flight),
    Arrival(Envelope),
    Conclusion(Vec<(usize, ToWorker)>),
    Worked {
        rank: usize,
        call: CallId,
        job: Option<JobEnd>,
    },
}

pub(super) struct Schedule {
    settings: Arc<Settings>,
    now: Nanos,
    /// The events of this instant, in order.
    due: VecDeque<Event>,
    later: Agenda<Event>,
    ports: Ports,
    processors: Vec<Processor>,
    noise: Random,
}

#[derive(Clone)]
struct Processor {
    slowdown: f64,
    free_at: Nanos,
}

impl Schedule {
    pub fn new(settings: &Arc<Settings>) -> Schedule {
        let mut processors = vec![Processor { slowdown: 1.0, free_at: 0 }; settings.workers];
        for &(rank, slowdown) in &settings.stragglers {
            processors[rank].slowdown = slowdown;
        }
        Schedule {
            settings: settings.clone(),
            now: 0,
            due: VecDeque::new(),
            later: Agenda::default(),
            ports: Ports::new(settings),
            processors,
            noise: Random::new(settings.seed, Purpose::Noise),
        }
    }

    pub fn next_due(&mut self) -> Option<Event> {
        self.due.pop_front()
    }

    /// Moves to the time of the next event, if there is one.
    pub fn advance(&mut self) -> Option<Nanos> {
        self.now = self.later.next_time()?;
        self.due.extend(std::iter::from_fn(|| self.later.pop_due(self.now)));
        Some(self.now)
    }

    fn plan(&mut self, at: Nanos, event: Event) {
        if at <= self.now {
            self.due.push_back(event);
        } else {
            self.later.add(at, event);
        }
    }

    pub fn post(&mut self, envelope: Envelope, route: Route) {
        let (from, to, bytes) = match (route, &envelope) {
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

    pub fn depart(&mut self, envelope: Envelope, flight: Flight) {
        let arrival = self.ports.depart(flight, self.now);
        self.plan(arrival, Event::Arrival(envelope));
    }

    pub fn conclude(&mut self, movement: Movement, replies: Vec<(usize, ToWorker)>) {
        let end = self.ports.hold(replies.iter().map(|reply| reply.0), movement, self.now);
        self.plan(end, Event::Conclusion(replies));
    }

    /// A timer for this very instant fires only after all else that the instant holds.
    pub fn set_timer(&mut self, at: Nanos, envelope: Envelope) -> Timer {
        self.later.add(at.max(self.now), Event::Arrival(envelope))
    }

    pub fn cancel(&mut self, timer: Timer) {
        self.later.cancel(timer);
    }

    pub fn work(&mut self, rank: usize, call: CallId, cost: Nanos, job: Option<JobEnd>) {
        let processor = &mut self.processors[rank];
        let factor = processor.slowdown * self.noise.factor(self.settings.noise.as_ref());
        let cost = if factor == 1.0 { cost } else { (cost as f64 * factor).round() as Nanos };
        processor.free_at = processor.free_at.max(self.now).saturating_add(cost);
        let end = processor.free_at;
        self.plan(end, Event::Worked { rank, call, job });
    }
}
