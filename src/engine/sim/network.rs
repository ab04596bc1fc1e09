//! The network model: a full-duplex port for every worker and server, and nothing between them.
//!
//! The schedule asks it three questions, which any other model would answer as well: when a message
//! starts to leave, when it arrives, and when each member hears that a collective has ended.

use rustc_hash::FxHashMap;

use super::costs::Line;
use super::profile::Profile;
use super::random::{Purpose, Random};
use crate::protocol::{Movement, Port};
use crate::settings::{AllreduceAlgorithm, Nanos, Noise, Settings, nanos};

pub(super) struct Ports {
    line: Line,
    jitter: Option<Noise>,
    random: Random,
    algorithm: AllreduceAlgorithm,
    workers: usize,
    /// The workers' ports, then those of the servers that have been used.
    ports: Vec<FreeAt>,
    /// Where latencies vary, the last arrival between each two ports, which no later one may
    /// precede.
    arrivals: FxHashMap<(Port, Port), Nanos>,
}

#[derive(Clone, Copy, Default)]
struct FreeAt {
    sending: Nanos,
    receiving: Nanos,
}

/// A message that has queued for its sender's port.
pub(super) struct Flight {
    from: Port,
    to: Port,
    hold: Nanos,
}

impl Ports {
    pub fn new(settings: &Settings) -> Ports {
        let network = &settings.network;
        Ports {
            line: Line {
                latency: nanos(network.latency) as f64,
                bytes_per_second: network.bytes_per_second,
            },
            jitter: network.jitter.clone(),
            random: Random::new(settings.seed, Purpose::Jitter),
            algorithm: settings.algorithm,
            workers: settings.workers,
            ports: vec![FreeAt::default(); settings.workers],
            arrivals: FxHashMap::default(),
        }
    }

    fn port(&mut self, port: Port) -> &mut FreeAt {
        let index = match port {
            Port::Worker(rank) => rank,
            Port::Server(shard) => self.workers + shard,
        };
        if index >= self.ports.len() {
            self.ports.resize(index + 1, FreeAt::default());
        }
        &mut self.ports[index]
    }

    fn draw_latency(&mut self) -> f64 {
        self.line.latency * self.random.factor(self.jitter.as_ref())
    }

    /// Queues a message for its sender's port, and says when it starts there.
    pub fn queue(&mut self, from: Port, to: Port, bytes: u64, now: Nanos) -> (Nanos, Flight) {
        let hold = whole(self.line.transfer(bytes));
        let port = self.port(from);
        let start = port.sending.max(now);
        port.sending = start.saturating_add(hold);
        (start, Flight { from, to, hold })
    }

    /// Queues a message that starts now for its receiver's port, and says when it arrives.
    pub fn depart(
        &mut self,
        Flight { from, to, hold }: Flight,
        now: Nanos,
        profile: Option<&mut Profile>,
    ) -> Nanos {
        let varies = self.jitter.is_some() || profile.is_some();
        let latency = match (self.draw_latency(), profile, (from, to)) {
            (usual, Some(profile), (Port::Worker(rank), _) | (_, Port::Worker(rank))) => {
                profile.latency(rank, usual)
            }
            (usual, ..) => usual,
        };
        let port = self.port(to);
        port.receiving = port.receiving.max(now).saturating_add(hold);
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

    /// Holds the members' ports for a collective from when all are free, and says when it ends.
    pub fn hold(
        &mut self,
        members: impl ExactSizeIterator<Item = usize> + Clone,
        movement: Movement,
        now: Nanos,
    ) -> Nanos {
        if members.len() == 1 {
            return now;
        }
        let line = Line { latency: self.draw_latency(), ..self.line };
        let free =
            members.clone().map(|rank| self.ports[rank].sending.max(self.ports[rank].receiving));
        let time = line.collective(movement, members.len(), self.algorithm);
        let end = free.fold(now, Nanos::max).saturating_add(whole(time));
        members.for_each(|rank| self.ports[rank] = FreeAt { sending: end, receiving: end });
        end
    }

    /// How much later than usual a worker of a hostile schedule hears that a collective has ended.
    pub fn lateness(&self, rank: usize, profile: &mut Profile) -> Nanos {
        whole(profile.latency(rank, self.line.latency) - self.line.latency)
    }
}

fn whole(nanos: f64) -> Nanos {
    nanos.round() as Nanos
}
