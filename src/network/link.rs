//! One level's wire, and the time of each collective on a flat network of it, by the formulas of
//! Thakur, Rabenseifner and Gropp (2005).

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::traffic::AllreduceAlgorithm::{self, *};
use super::traffic::{Pattern, Traffic, Transfer};

/// A latency of over 584 years counts as that long.
const MAX_LATENCY: f64 = u64::MAX as f64;

/// The wire of one level of a [`Network`](crate::Network).
#[derive(Clone, Debug)]
pub struct Link(pub(super) Wire);

impl Link {
    /// The rate is that of one port, one way.
    pub fn new(latency: Duration, bytes_per_second: f64) -> Self {
        let latency = MAX_LATENCY.min(latency.as_nanos() as f64);
        Self(Wire { latency, bytes_per_second, ports: 1 })
    }

    /// How many such ports a node or a site has; a worker drives at most one. Default: 1.
    ///
    /// Inside a node every worker has a link of its own, so there this has no effect.
    #[must_use]
    pub fn ports(self, ports: usize) -> Self {
        Self(Wire { ports, ..self.0 })
    }
}

/// The figures of a [`Link`]. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "StoredLink", into = "StoredLink")]
pub(crate) struct Wire {
    pub latency: f64,
    pub bytes_per_second: f64,
    pub ports: usize,
}

const ALGORITHMS: [AllreduceAlgorithm; 5] = [Star, Tree, Ring, RecursiveDoubling, Rabenseifner];

/// A time of `steps` latencies and `passes` transfers of the whole payload.
#[derive(Clone, Copy)]
pub(super) struct Formula {
    pub steps: f64,
    pub passes: f64,
}

impl Wire {
    /// The time that `bytes` take through one port.
    pub fn transfer(self, bytes: f64) -> f64 {
        self.spread(bytes, 1)
    }

    /// The time that `bytes` take when they are spread over so many ports.
    pub(super) fn spread(self, bytes: f64, ports: usize) -> f64 {
        bytes * 1e9 / (self.bytes_per_second * ports as f64)
    }

    pub fn collective(
        self,
        traffic: Traffic,
        workers: usize,
        algorithm: AllreduceAlgorithm,
    ) -> f64 {
        let transfer = Transfer::of(traffic, workers, algorithm);
        self.time(self.formula(transfer, workers), transfer.bytes)
    }

    fn time(self, formula: Formula, bytes: f64) -> f64 {
        formula.steps * self.latency + self.transfer(formula.passes * bytes)
    }

    /// The formula of the quickest way.
    pub(super) fn formula(self, transfer: Transfer, workers: usize) -> Formula {
        let time = |formula| self.time(formula, transfer.bytes);
        let quicker = |a, b| if time(b) < time(a) { b } else { a };
        let levels = f64::from(workers.next_power_of_two().ilog2());
        let others = (workers - 1) as f64;
        let doublings = workers.ilog2();
        // Workers past the largest power of two hand their data in first and get the result last.
        let surplus = if workers.is_power_of_two() { 0.0 } else { 2.0 };
        let pairwise = f64::from(doublings) + surplus;
        let (steps, passes) = match (transfer.pattern, transfer.algorithm) {
            (Pattern::Meeting, _) => (levels, 0.0),
            (Pattern::Message, _) => (1.0, 1.0),
            (Pattern::Allgather | Pattern::ReduceScatter, _) => (levels, all_but_one(workers)),
            // A worker's own part does not travel.
            (Pattern::Alltoall, _) => (others, all_but_one(workers)),
            // A broadcast goes down a binomial tree, or is scattered and then gathered round a ring.
            (Pattern::Broadcast, _) => {
                let ring = Formula { steps: levels + others, passes: 2.0 * all_but_one(workers) };
                return quicker(Formula { steps: levels, passes: levels }, ring);
            }
            (Pattern::Allreduce, Star) => (2.0, 2.0 * workers as f64),
            (Pattern::Allreduce, Tree) => (2.0 * levels, 2.0 * levels),
            (Pattern::Allreduce, Ring) => (2.0 * others, 2.0 * all_but_one(workers)),
            (Pattern::Allreduce, RecursiveDoubling) => (pairwise, pairwise),
            (Pattern::Allreduce, Rabenseifner) => {
                (f64::from(doublings) + pairwise, 2.0 * all_but_one(1 << doublings) + surplus)
            }
            (Pattern::Allreduce, Best) => {
                let each = ALGORITHMS
                    .map(|algorithm| self.formula(Transfer { algorithm, ..transfer }, workers));
                return each.into_iter().fold(each[0], quicker);
            }
        };
        Formula { steps, passes }
    }
}

/// The share of all but one of so many equal parts.
fn all_but_one(parts: usize) -> f64 {
    (parts - 1) as f64 / parts as f64
}

/// A link as a network's file has it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object that describes a link")]
struct StoredLink {
    latency_us: f64,
    /// `null` stands for no limit, since JSON has no infinity. Naming the function keeps serde from
    /// taking a missing field for `null`.
    #[serde(deserialize_with = "Option::deserialize")]
    bytes_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ports: Option<usize>,
}

impl From<Wire> for StoredLink {
    fn from(Wire { latency, bytes_per_second: rate, ports }: Wire) -> Self {
        let bytes_per_second = rate.is_finite().then_some(rate);
        Self { latency_us: latency / 1e3, bytes_per_second, ports: (ports != 1).then_some(ports) }
    }
}

impl From<StoredLink> for Wire {
    fn from(stored: StoredLink) -> Self {
        let latency = MAX_LATENCY.min((stored.latency_us * 1e3).round());
        let bytes_per_second = stored.bytes_per_second.unwrap_or(f64::INFINITY);
        Self { latency, bytes_per_second, ports: stored.ports.unwrap_or(1) }
    }
}
