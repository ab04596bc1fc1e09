//! One level's wire.

use std::time::Duration;

use serde::{Deserialize, Serialize};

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

impl Wire {
    /// The time that `bytes` take through one port.
    pub fn transfer(self, bytes: f64) -> f64 {
        self.spread(bytes, 1)
    }

    /// The time that `bytes` take when they are spread over so many ports.
    pub(super) fn spread(self, bytes: f64, ports: usize) -> f64 {
        bytes * 1e9 / (self.bytes_per_second * ports as f64)
    }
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
