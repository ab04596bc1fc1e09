//! The flat network: a full-duplex port for every worker and server, and nothing between them.

use rustc_hash::FxHashMap;

use super::outages::Outages;
use super::random::{Random, Stream};
use crate::network::Wire;
use crate::protocol::{Address, Traffic};
use crate::settings::{AllreduceAlgorithm, Nanos, Noise, Settings};

pub(super) struct Ports {
    wire: Wire,
    jitter: Option<Noise>,
    random: Random,
    algorithm: AllreduceAlgorithm,
    workers: usize,
    /// The workers' ports, then those of the servers that have been used.
    ports: Vec<FreeAt>,
    /// Where latencies vary, the last arrival between each two ports, which no later one may
    /// precede.
    arrivals: FxHashMap<(Address, Address), Nanos>,
    /// When the last transfer that crosses an outage will have moved, by its ends or, for a collective,
    /// its first and last members. A port is busy only for the usual time, so that no other pair is held up.
    crossings: FxHashMap<(usize, usize), Nanos>,
}

#[derive(Clone, Copy, Default)]
struct FreeAt {
    sending: Nanos,
    receiving: Nanos,
    /// A collective takes both directions.
    meeting: Nanos,
}

/// A message that has queued for its sender's port.
pub(super) struct Flight {
    pub from: Address,
    pub to: Address,
    transfer: Nanos,
}

impl Ports {
    pub fn new(settings: &Settings, wire: Wire) -> Ports {
        Ports {
            wire,
            jitter: settings.network.jitter.clone(),
            random: Random::new(settings.seed, Stream::Jitter),
            algorithm: settings.algorithm,
            workers: settings.workers,
            ports: vec![FreeAt::default(); settings.workers],
            arrivals: FxHashMap::default(),
            crossings: FxHashMap::default(),
        }
    }

    #[inline]
    fn port(&mut self, port: Address) -> &mut FreeAt {
        let index = endpoint(port, self.workers);
        if index >= self.ports.len() {
            self.ports.resize(index + 1, FreeAt::default());
        }
        &mut self.ports[index]
    }

    #[inline]
    fn draw_latency(&mut self) -> f64 {
        match &self.jitter {
            None => self.wire.latency,
            jitter => self.wire.latency * self.random.factor(jitter.as_ref()),
        }
    }

    /// Queues a message for its sender's port, and says when it starts there.
    #[inline]
    pub fn queue(&mut self, from: Address, to: Address, bytes: u64, now: Nanos) -> (Nanos, Flight) {
        let transfer = whole(self.wire.transfer(bytes as f64));
        let port = self.port(from);
        let start = port.sending.max(port.meeting).max(now);
        port.sending = start.saturating_add(transfer);
        (start, Flight { from, to, transfer })
    }

    /// Queues a message that starts now for its receiver's port, and says when it arrives.
    /// `delay` gives its latency in place of the usual, in a hostile schedule.
    #[inline]
    pub fn depart(
        &mut self,
        Flight { from, to, transfer }: Flight,
        now: Nanos,
        delay: Option<impl FnOnce(f64) -> f64>,
        (outages, crossed): (&mut Outages, &[Option<usize>]),
    ) -> Nanos {
        let varies = self.jitter.is_some() || delay.is_some() || !outages.is_empty();
        let usual = self.draw_latency();
        let latency = whole(delay.map_or(usual, |delay| delay(usual)));
        let port = self.port(to);
        let start = port.receiving.max(port.meeting).max(now);
        port.receiving = start.saturating_add(transfer);
        let arrival = match crossed {
            [] => port.receiving.saturating_add(latency),
            _ => {
                let ends = (endpoint(from, self.workers), endpoint(to, self.workers));
                self.cross(ends, (start, transfer, latency), (outages, crossed))
            }
        };
        if !varies {
            return arrival;
        }
        let last = self.arrivals.entry((from, to)).or_default();
        *last = arrival.max(*last);
        *last
    }

    fn cross(
        &mut self,
        ends: (usize, usize),
        (start, transfer, latency): (Nanos, Nanos, Nanos),
        (outages, crossed): (&mut Outages, &[Option<usize>]),
    ) -> Nanos {
        let moved = self.crossings.entry(ends).or_default();
        *moved = outages.moved(crossed, start.max(*moved), transfer);
        outages.waited(crossed, *moved, latency)
    }

    /// Occupies the members' ports for a collective from when all are free, and says when it ends.
    pub fn occupy(
        &mut self,
        members: impl ExactSizeIterator<Item = usize> + Clone,
        traffic: Traffic,
        now: Nanos,
        (outages, crossed): (&mut Outages, &[Option<usize>]),
    ) -> Nanos {
        if members.len() == 1 {
            return now;
        }
        let wire = Wire { latency: self.draw_latency(), ..self.wire };
        let ports = members.clone().map(|rank| self.ports[rank]);
        let free = ports.map(|port| port.sending.max(port.receiving).max(port.meeting));
        let time = whole(wire.collective(traffic, members.len(), self.algorithm));
        let start = free.fold(now, Nanos::max);
        let end = start.saturating_add(time);
        for rank in members.clone() {
            self.ports[rank].meeting = end;
        }
        if crossed.is_empty() {
            return end;
        }
        let latency =
            whole(wire.collective(Traffic { bytes: 0, ..traffic }, members.len(), self.algorithm))
                .min(time);
        self.cross(first_and_last(members), (start, time - latency, latency), (outages, crossed))
    }

    /// Frees the members' ports of a collective that has come to nothing.
    pub fn vacate(&mut self, members: impl Iterator<Item = usize> + Clone) {
        for rank in members.clone() {
            self.ports[rank].meeting = 0;
        }
        self.crossings.remove(&first_and_last(members));
    }

    /// Ends all transfers.
    pub fn clear(&mut self) {
        self.ports.fill(FreeAt::default());
        self.arrivals.clear();
        self.crossings.clear();
    }

    /// In nanoseconds.
    pub fn latency(&self) -> f64 {
        self.wire.latency
    }
}

/// Numbers the workers, and then the servers.
#[inline]
pub(super) fn endpoint(address: Address, workers: usize) -> usize {
    match address {
        Address::Worker(worker) => worker.index(),
        Address::Coordinator => unreachable!("the coordinator has control messages only"),
        Address::Server(shard) => workers + shard,
    }
}

fn first_and_last(mut members: impl Iterator<Item = usize>) -> (usize, usize) {
    let first = members.next().unwrap_or(0);
    (first, members.last().unwrap_or(first))
}

/// On most CPUs `round` is a call into the C library, which a small message would feel.
fn whole(nanos: f64) -> Nanos {
    (nanos + 0.5) as Nanos
}
