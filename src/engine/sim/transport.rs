//! Takes messages and collectives over the run's network, and through its outages.
//!
//! What would start while a cut is in its way is *held* until that ends, and uses no link meanwhile.
//! What is under way when an outage begins is stretched by the network itself.

use super::hostility::Hostility;
use super::network::SharedLinks;
use super::outages::{Ends, Outages, Selection};
use super::ports::{Flight, Ports};
use super::queue::{EnvelopeId, EventQueue, SimEvent};
use crate::network::LinkUsage;
use crate::protocol::{
    Address, Duty, Envelope, Join, Route, ToCoordinator, ToWorker, Traffic, Verb, WorkerId,
};
use crate::settings::{Nanos, Settings};

pub(super) struct Transport {
    links: Links,
    pub outages: Outages,
    pub hostility: Option<Hostility>,
    /// Each worker's rank in the job's first attempt, which is where it sits in the network.
    places: Vec<usize>,
    /// Oldest first.
    held: Vec<Held>,
}

#[expect(clippy::large_enum_variant, reason = "a run has one, and every message uses it")]
enum Links {
    /// On a flat network a transfer queues, so its arrival is known when it departs.
    Queued(Ports),
    /// With nodes or sites, its arrival moves whenever another transfer starts or ends. So the links
    /// keep the event until it is due.
    Shared(Box<SharedLinks<(Ends, SimEvent)>>),
}

enum Held {
    Message(Address, EnvelopeId, Route),
    Collective(Traffic, Vec<WorkerId>, SimEvent),
}

impl Transport {
    pub fn new(settings: &Settings) -> Transport {
        Transport {
            links: match settings.network.flat_wire() {
                Some(wire) => Links::Queued(Ports::new(settings, wire)),
                None => Links::Shared(Box::new(SharedLinks::new(settings))),
            },
            outages: Outages::new(&settings.outages),
            hostility: Hostility::new(settings),
            places: Vec::new(),
            held: Vec::new(),
        }
    }

    /// Nothing is under way any more.
    pub fn begin_attempt(&mut self, places: Vec<usize>, now: Nanos) {
        (self.places, self.held) = (places, Vec::new());
        match &mut self.links {
            Links::Queued(ports) => ports.clear(),
            Links::Shared(links) => links.fabric.clear(now),
        }
    }

    #[inline]
    pub fn place(&self, worker: WorkerId) -> usize {
        self.places[worker.index()]
    }

    /// The address with the worker's place for its rank.
    #[inline]
    fn placed(&self, address: Address) -> Address {
        let Address::Worker(worker) = address else { return address };
        Address::Worker(WorkerId::new(self.place(worker)))
    }

    #[inline]
    pub fn send(
        &mut self,
        from: Address,
        packed: EnvelopeId,
        route: Route,
        queue: &mut EventQueue,
    ) {
        let envelope = queue.envelope(packed);
        if !self.outages.is_empty() {
            let crossed = self.crossed_by(from, envelope, queue.now);
            if self.outages.has_cut(&crossed) {
                // That a trainer has returned is no traffic of its own, and meets no outage.
                if !matches!(envelope, Envelope::Coordinator(ToCoordinator::Finished(_))) {
                    self.outages.meet(&crossed);
                }
                return self.held.push(Held::Message(from, packed, route));
            }
        }
        let Route::Data(bytes) = route else {
            return queue.due.push_back(SimEvent::Arrival(packed));
        };
        let ends = (self.placed(from), self.placed(envelope.address()));
        match &mut self.links {
            Links::Queued(ports) => {
                let (start, flight) = ports.queue(ends.0, ends.1, bytes, queue.now);
                queue.plan(start, SimEvent::Departure(packed, flight));
            }
            Links::Shared(links) => {
                let hostility = self.hostility.as_mut();
                let delay = hostility.map(|own| |usual| own.message(ends, envelope, usual));
                let cost = links.message(ends, bytes, delay);
                let ends = ends_of_message(&self.outages, ends);
                let pace = self.outages.pace(&ends, queue.now);
                let at_once =
                    links.fabric.begin(queue.now, cost, pace, (ends, SimEvent::Arrival(packed)));
                queue.due.extend(at_once.map(|(_, event)| event));
            }
        }
    }

    fn crossed_by(&self, from: Address, envelope: &Envelope, now: Nanos) -> Selection {
        match envelope {
            // The watchdog's word needs no network.
            Envelope::Coordinator(ToCoordinator::Lost(_))
            | Envelope::Worker(_, ToWorker::Dismissed) => Selection::new(),
            // The coordinator stands for the members themselves, so a world that is cut off whole still meets.
            Envelope::Coordinator(ToCoordinator::Join(join)) if !needs_servers(join) => {
                let mut cuts = self.outages.cuts_of(self.place(join.caller().worker), now);
                if !cuts.is_empty() {
                    let members: Ends = match join.signature.verb {
                        Verb::Regroup => self.places.iter().copied().map(Some).collect(),
                        _ => self.ends_of_collective(join.world.members()),
                    };
                    let parting = self.outages.crossed(&members, now);
                    cuts.retain(|cut| parting.contains(cut));
                }
                cuts
            }
            _ => {
                let ends = (self.placed(from), self.placed(envelope.address()));
                self.outages.crossed(&ends_of_message(&self.outages, ends), now)
            }
        }
    }

    fn ends_of_collective(&self, members: impl Iterator<Item = WorkerId>) -> Ends {
        let members = members.take_while(|_| !self.outages.is_empty());
        members.map(|member| Some(self.place(member))).collect()
    }

    /// Only a flat network has departures.
    #[inline]
    pub fn depart(&mut self, packed: EnvelopeId, flight: Flight, queue: &mut EventQueue) {
        let envelope = queue.envelope(packed);
        let ends = (flight.from, flight.to);
        let crossed = ends_of_message(&self.outages, ends);
        if let Links::Queued(ports) = &mut self.links {
            let hostility = self.hostility.as_mut();
            let delay = hostility.map(|own| |usual| own.message(ends, envelope, usual));
            let arrival = ports.depart(flight, queue.now, delay, (&mut self.outages, &crossed));
            queue.plan(arrival, SimEvent::Arrival(packed));
        }
    }

    /// Moves a collective's data, and then lets `end` happen.
    pub fn conclude(
        &mut self,
        traffic: Traffic,
        members: Vec<WorkerId>,
        end: SimEvent,
        queue: &mut EventQueue,
    ) {
        let places = members.iter().map(|member| self.places[member.index()]);
        let crossed = self.ends_of_collective(members.iter().copied());
        let pace = self.outages.pace(&crossed, queue.now);
        let (time, end) = match &mut self.links {
            _ if pace == 0.0 => return self.held.push(Held::Collective(traffic, members, end)),
            Links::Queued(ports) => {
                (ports.occupy(places, traffic, queue.now, (&mut self.outages, &crossed)), end)
            }
            Links::Shared(links) => {
                let cost = links.collective(places, traffic);
                let Some((_, end)) = links.fabric.begin(queue.now, cost, pace, (crossed, end))
                else {
                    return;
                };
                (queue.now, end)
            }
        };
        self.plan(time, end, queue);
    }

    /// In a hostile schedule, each member of a collective hears late by as much as one of its
    /// messages would be.
    pub fn plan(&mut self, time: Nanos, event: SimEvent, queue: &mut EventQueue) {
        match (event, &mut self.hostility) {
            (SimEvent::Conclusion(replies), Some(hostility)) => {
                let usual = match &self.links {
                    Links::Queued(ports) => ports.latency(),
                    Links::Shared(links) => links.latency(),
                };
                for (worker, reply) in replies {
                    let late =
                        hostility.lateness((worker, self.places[worker.index()]), &reply, usual);
                    let packed = queue.pack(Envelope::Worker(worker, reply));
                    queue.plan(time.saturating_add(late), SimEvent::Arrival(packed));
                }
            }
            (event, _) => _ = queue.plan(time, event),
        }
    }

    /// The collective of these members that ends in `Moved(number)` has come to nothing.
    pub fn abort(
        &mut self,
        number: u64,
        members: impl Iterator<Item = WorkerId> + Clone,
        now: Nanos,
    ) {
        let is_it = |event: &SimEvent| matches!(event, SimEvent::Moved(own) if *own == number);
        self.held.retain(|held| !matches!(held, Held::Collective(_, _, end) if is_it(end)));
        match &mut self.links {
            Links::Queued(ports) => ports.vacate(members.map(|member| self.places[member.index()])),
            Links::Shared(links) => links.fabric.cancel(now, |(_, end)| is_it(end)),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.held.is_empty()
            && !matches!(&self.links, Links::Shared(links) if !links.fabric.is_idle())
    }

    /// When something next happens to what it keeps.
    pub fn next_time(&mut self, now: Nanos) -> Option<Nanos> {
        let change = self.outages.next_change(now).filter(|_| !self.is_idle());
        let Links::Shared(links) = &mut self.links else { return change };
        change.into_iter().chain(links.fabric.next_time(now)).min()
    }

    /// Time has moved on from `before`.
    pub fn advance(&mut self, before: Nanos, queue: &mut EventQueue) {
        let now = queue.now;
        let has_changed = self.outages.next_change(before).is_some_and(|change| change <= now);
        if let Links::Shared(links) = &mut self.links {
            let mut arrived = Vec::new();
            links.fabric.advance(now, |(_, event)| arrived.push(event));
            if has_changed {
                links.fabric.set_paces(now, |(ends, _)| self.outages.pace(ends, now));
            }
            for event in arrived {
                self.plan(now, event, queue);
            }
        }
        if has_changed {
            for held in std::mem::take(&mut self.held) {
                match held {
                    Held::Message(from, packed, route) => self.send(from, packed, route, queue),
                    Held::Collective(traffic, members, end) => {
                        self.conclude(traffic, members, end, queue)
                    }
                }
            }
        }
    }

    pub fn link_usage(&self) -> Vec<LinkUsage> {
        match &self.links {
            Links::Queued(_) => Vec::new(),
            Links::Shared(links) => links.usage(),
        }
    }
}

/// The addresses have places for ranks.
#[inline]
fn ends_of_message(outages: &Outages, (from, to): (Address, Address)) -> Ends {
    let end = |address| if let Address::Worker(at) = address { Some(at.index()) } else { None };
    if outages.is_empty() { Ends::new() } else { Ends::from_buf([end(from), end(to)]) }
}

fn needs_servers(join: &Join) -> bool {
    matches!(join.signature.verb.duty(), Some(Duty::Open | Duty::Save | Duty::Load))
}
