//! The flat network: a full-duplex port for every worker and server, and nothing between them.

use rustc_hash::FxHashMap;

use super::hostility::Hostility;
use super::random::{Purpose, Random};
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
}

#[derive(Clone, Copy, Default)]
struct FreeAt {
    sending: Nanos,
    receiving: Nanos,
}

/// A message that has queued for its sender's port.
pub(super) struct Flight {
    from: Address,
    to: Address,
    transfer: Nanos,
}

impl Ports {
    pub fn new(settings: &Settings, wire: Wire) -> Ports {
        Ports {
            wire,
            jitter: settings.network.jitter.clone(),
            random: Random::new(settings.seed, Purpose::Jitter),
            algorithm: settings.algorithm,
            workers: settings.workers,
            ports: vec![FreeAt::default(); settings.workers],
            arrivals: FxHashMap::default(),
        }
    }

    fn port(&mut self, port: Address) -> &mut FreeAt {
        let index = endpoint(port, self.workers);
        if index >= self.ports.len() {
            self.ports.resize(index + 1, FreeAt::default());
        }
        &mut self.ports[index]
    }

    fn draw_latency(&mut self) -> f64 {
        self.wire.latency * self.random.factor(self.jitter.as_ref())
    }

    /// Queues a message for its sender's port, and says when it starts there.
    pub fn queue(&mut self, from: Address, to: Address, bytes: u64, now: Nanos) -> (Nanos, Flight) {
        let transfer = whole(self.wire.transfer(bytes as f64));
        let port = self.port(from);
        let start = port.sending.max(now);
        port.sending = start.saturating_add(transfer);
        (start, Flight { from, to, transfer })
    }

    /// Queues a message that starts now for its receiver's port, and says when it arrives.
    pub fn depart(
        &mut self,
        Flight { from, to, transfer }: Flight,
        now: Nanos,
        hostility: Option<&mut Hostility>,
    ) -> Nanos {
        let varies = self.jitter.is_some() || hostility.is_some();
        let latency = message_latency(self.draw_latency(), (from, to), hostility);
        let port = self.port(to);
        port.receiving = port.receiving.max(now).saturating_add(transfer);
        let arrival = port.receiving.saturating_add(whole(latency));
        if !varies {
            return arrival;
        }
        *self
            .arrivals
            .entry((from, to))
            .and_modify(|last| *last = arrival.max(*last))
            .or_insert(arrival)
    }

    /// Occupies the members' ports for a collective from when all are free, and says when it ends.
    pub fn occupy(
        &mut self,
        members: impl ExactSizeIterator<Item = usize> + Clone,
        traffic: Traffic,
        now: Nanos,
    ) -> Nanos {
        if members.len() == 1 {
            return now;
        }
        let wire = Wire { latency: self.draw_latency(), ..self.wire };
        let free =
            members.clone().map(|rank| self.ports[rank].sending.max(self.ports[rank].receiving));
        let time = wire.collective(traffic, members.len(), self.algorithm);
        let end = free.fold(now, Nanos::max).saturating_add(whole(time));
        members.for_each(|rank| self.ports[rank] = FreeAt { sending: end, receiving: end });
        end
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

/// A hostile schedule delays the messages that a worker sends, and those that servers send it.
#[inline]
pub(super) fn message_latency(
    usual: f64,
    ends: (Address, Address),
    hostility: Option<&mut Hostility>,
) -> f64 {
    match (hostility, ends) {
        (Some(hostility), (Address::Worker(worker), _) | (_, Address::Worker(worker))) => {
            hostility.latency(worker.index(), usual)
        }
        _ => usual,
    }
}

fn whole(nanos: f64) -> Nanos {
    nanos.round() as Nanos
}
