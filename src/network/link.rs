//! One level's wire.

use std::time::Duration;

/// The wire of one level of a [`Network`](crate::Network).
#[derive(Clone, Debug)]
pub struct Link {
    pub(super) latency: Duration,
    pub(super) bytes_per_second: f64,
    pub(super) ports: usize,
}

impl Link {
    /// The rate is that of one port, one way.
    pub fn new(latency: Duration, bytes_per_second: f64) -> Self {
        Self { latency, bytes_per_second, ports: 1 }
    }

    /// How many such ports a node or a site has; a worker drives at most one. Default: 1.
    ///
    /// Inside a node every worker has a link of its own, so there this has no effect.
    #[must_use]
    pub fn ports(self, ports: usize) -> Self {
        Self { ports, ..self }
    }

    /// The latency in nanoseconds. One of over 584 years counts as that long.
    pub(super) fn nanos(&self) -> f64 {
        self.latency.as_nanos().min(u64::MAX.into()) as f64
    }

    /// The nanoseconds that `bytes` take when they are spread over so many ports.
    pub(super) fn transfer(&self, bytes: f64, ports: usize) -> f64 {
        bytes * 1e9 / (self.bytes_per_second * ports as f64)
    }
}
