//! The settings that only the simulator has.

use std::time::Duration;

use super::builder::{Cluster, Sim};
use crate::settings::{
    AllreduceAlgorithm, FiniteCheck, Network, Noise, Outage, Scale, Warnings, nanos,
};

impl Cluster<Sim> {
    /// `workers` workers in the deterministic simulator.
    ///
    /// A run is a function of its settings, its seed and the trainer. Simulated time passes only
    /// in calls and in [`spend`](crate::Worker::spend), `compute` and `sleep`.
    pub fn simulated(workers: usize) -> Self {
        Self::new(crate::engine::sim::run, workers)
            .restart_delay(Duration::from_secs(1))
            .with(|settings| settings.finite_check = FiniteCheck::Overflows)
    }

    /// Decides timing and faults only; a trainer seeds its own randomness. Default: 0.
    pub fn seed(self, seed: u64) -> Self {
        self.with(|settings| settings.seed = seed)
    }

    /// What joins the workers and the servers. Default:
    /// [`Network::ethernet_10g`].
    pub fn network(self, network: Network) -> Self {
        self.with(|settings| settings.network = network)
    }

    /// Decides how long an allreduce takes, never its result. Default:
    /// [`AllreduceAlgorithm::Best`].
    pub fn allreduce_algorithm(self, algorithm: AllreduceAlgorithm) -> Self {
        self.with(|settings| settings.algorithm = algorithm)
    }

    /// Multiplies every declared cost by a draw from `noise`.
    pub fn noise(self, noise: Noise) -> Self {
        self.with(|settings| settings.noise = Some(noise))
    }

    /// Multiplies every cost that `rank` declares by `slowdown`. The last one given for a rank
    /// counts.
    pub fn straggler(self, rank: usize, slowdown: f64) -> Self {
        self.with(|settings| settings.stragglers.push((rank, slowdown)))
    }

    /// Arrays and tables' rows count as this many times their size, so that a small model stands for a
    /// large one. Scalars and [`Value`](crate::Value)s, such as a loss, keep their size.
    /// [`Worker::scaled`](crate::Worker::scaled) sets the factor of single calls.
    pub fn payload_scale(self, factor: f64) -> Self {
        self.with(|settings| settings.scale = Scale::Arrays(factor))
    }

    /// Ends the run as `TimeLimit` if it is not over at this simulated time.
    pub fn time_limit(self, simulated: Duration) -> Self {
        self.with(|settings| settings.time_limit = Some(nanos(simulated)))
    }

    /// Crashes workers at random, with this mean time between crashes in the whole job. A short run
    /// may have none.
    pub fn random_crashes(self, mean_time_between: Duration) -> Self {
        self.with(|settings| settings.time_between_crashes = Some(mean_time_between))
    }

    /// Plans a fault of the network. Call this once for each.
    pub fn outage(self, outage: Outage) -> Self {
        self.with(|settings| {
            settings.has_cuts |= outage.is_cut();
            settings.outages.push(outage);
        })
    }

    /// A watchdog. A crash is noticed only after this long, and the restart delay counts from then.
    /// Workers that have been cut off for this long crash, and are noticed at once; they restart
    /// after the delay or at the outage's end, whichever is later.
    ///
    /// Without it, crashes are noticed at once, and outages only delay.
    pub fn failure_timeout(self, timeout: Duration) -> Self {
        self.with(|settings| settings.failure_timeout = Some(nanos(timeout)))
    }

    /// As torchrun's flag: so many times, an error of a trainer's own counts as a crash and restarts the
    /// job, with a warning. Those are the errors of the kinds `Other` and `Io`. Default: 0.
    pub fn max_restarts(self, restarts: u32) -> Self {
        self.with(|settings| {
            settings.max_restarts = restarts;
            settings.restarts_on_errors = restarts > 0;
        })
    }

    /// Whether the library gives its warnings. A binding turns them off to give its own. Default: on.
    pub fn warnings(self, on: bool) -> Self {
        self.with(|settings| settings.warnings = if on { Warnings::All } else { Warnings::None })
    }

    /// Says that only these `ranks` make calls, and that the others are their twins, which would make
    /// like calls at the same time. A transfer then also bears the load that the twins of its workers
    /// would put on the ports of their nodes and sites. See [`timed_as`](crate::Worker::timed_as).
    pub fn twins_of(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.with(|settings| settings.running = Some(ranks.into_iter().collect()))
    }

    /// How long a crashed worker is down. Default: 1 s.
    pub fn restart_delay(self, delay: Duration) -> Self {
        self.with(|settings| settings.restart_delay = nanos(delay))
    }
}
