//! The network model: a full-duplex port for every worker and server, and nothing between them.
//!
//! The schedule asks it three questions, which any other model would answer as well: when a message
//! starts to leave, when it arrives, and when a collective ends.

use super::costs::Line;
use crate::protocol::{Movement, Port};
use crate::settings::{AllreduceAlgorithm, Nanos, Settings, nanos};

pub(super) struct Ports {
    line: Line,
    algorithm: AllreduceAlgorithm,
    workers: usize,
    /// The workers' ports, then those of the servers that have been used.
    ports: Vec<FreeAt>,
}

#[derive(Clone, Copy, Default)]
struct FreeAt {
    sending: Nanos,
    receiving: Nanos,
}

/// A message that has queued for its sender's port.
pub(super) struct Flight {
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
            algorithm: settings.algorithm,
            workers: settings.workers,
            ports: vec![FreeAt::default(); settings.workers],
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

    /// Queues a message for its sender's port, and says when it starts there.
    pub fn queue(&mut self, from: Port, to: Port, bytes: u64, now: Nanos) -> (Nanos, Flight) {
        let hold = whole(self.line.transfer(bytes));
        let port = self.port(from);
        let start = port.sending.max(now);
        port.sending = start.saturating_add(hold);
        (start, Flight { to, hold })
    }

    /// Queues a message that starts now for its receiver's port, and says when it arrives.
    pub fn depart(&mut self, flight: Flight, now: Nanos) -> Nanos {
        let port = self.port(flight.to);
        port.receiving = port.receiving.max(now).saturating_add(flight.hold);
        port.receiving.saturating_add(whole(self.line.latency))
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
        let free =
            members.clone().map(|rank| self.ports[rank].sending.max(self.ports[rank].receiving));
        let time = self.line.collective(movement, members.len(), self.algorithm);
        let end = free.fold(now, Nanos::max).saturating_add(whole(time));
        members.for_each(|rank| self.ports[rank] = FreeAt { sending: end, receiving: end });
        end
    }
}

fn whole(nanos: f64) -> Nanos {
    nanos.round() as Nanos
}
