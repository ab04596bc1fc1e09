//! A network of nodes or sites in a run: it turns messages and collectives into transfers.

use super::ports::endpoint;
use super::random::{Random, Stream};
use crate::network::{Cost, Fabric, LinkUsage, Topology};
use crate::protocol::{Address, Traffic};
use crate::settings::{Noise, Settings};

/// The links that transfers compete for. `T` is what a transfer delivers.
pub(super) struct SharedLinks<T> {
    pub fabric: Fabric<T>,
    topology: Topology,
    jitter: Option<Noise>,
    random: Random,
    workers: usize,
}

impl<T> SharedLinks<T> {
    pub fn new(settings: &Settings) -> Self {
        SharedLinks {
            fabric: Fabric::new(settings.keeps_timeline()),
            topology: Topology::new(&settings.network, settings.workers, settings.algorithm)
                .with_twins_of(settings.running.clone()),
            jitter: settings.network.jitter.clone(),
            random: Random::new(settings.seed, Stream::Jitter),
            workers: settings.workers,
        }
    }

    pub fn message(
        &mut self,
        (from, to): (Address, Address),
        bytes: u64,
        delay: Option<impl FnOnce(f64) -> f64>,
    ) -> Cost {
        let [sender, receiver] = [from, to].map(|address| endpoint(address, self.workers));
        let cost = self.topology.message(sender, receiver, bytes);
        let usual = cost.latency * self.random.factor(self.jitter.as_ref());
        cost.with_latency(delay.map_or(usual, |delay| delay(usual)))
    }

    /// The cost of a collective. A world of one worker pays nothing.
    pub fn collective(
        &mut self,
        members: impl ExactSizeIterator<Item = usize>,
        traffic: Traffic,
    ) -> Cost {
        if members.len() == 1 {
            return Cost::default();
        }
        let cost = self.topology.collective(members, traffic);
        let latency = cost.latency * self.random.factor(self.jitter.as_ref());
        cost.with_latency(latency)
    }

    /// The latency of the outermost level that the run crosses, in nanoseconds.
    pub fn latency(&self) -> f64 {
        self.topology.outermost_latency()
    }

    pub fn usage(&self) -> Vec<LinkUsage> {
        self.fabric.usage(&self.topology)
    }
}
