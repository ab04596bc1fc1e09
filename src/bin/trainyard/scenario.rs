//! The simulated cluster that strategies are compared on, and its description.

use std::fmt;
use std::time::Duration;

use trainyard::{Cluster, Network, Noise, Sim};

/// What a comparison assumes of the machines and their network.
#[derive(Clone)]
pub struct Scenario {
    workers: usize,
    latency: Duration,
    bytes_per_second: f64,
    slow_rank: usize,
    slowdown: f64,
    /// The sigma of the log-normal noise on every step's time.
    noise: f64,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            workers: 8,
            latency: Duration::from_micros(25),
            bytes_per_second: 1.25e9,
            slow_rank: 3,
            slowdown: 2.0,
            noise: 0.3,
        }
    }
}

impl Scenario {
    pub fn with_workers(workers: usize) -> Self {
        let default = Self::default();
        Self { workers, slow_rank: default.slow_rank.min(workers.saturating_sub(1)), ..default }
    }

    pub fn cluster(&self) -> Cluster<Sim> {
        Cluster::simulated(self.workers)
            .network(Network::new(self.latency, self.bytes_per_second))
            .straggler(self.slow_rank, self.slowdown)
            .noise(Noise::log_normal(self.noise))
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { workers, latency, bytes_per_second, slow_rank, slowdown, noise } = self;
        writeln!(
            f,
            "Cluster   {workers} simulated workers; worker {slow_rank} is {slowdown} times slower"
        )?;
        writeln!(f, "          step times vary at random (log-normal, sigma {noise})")?;
        write!(f, "Network   {} Gbit/s, {latency:?} latency", bytes_per_second * 8.0 / 1e9)
    }
}
