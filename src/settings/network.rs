//! What the simulator assumes about the network and about variation.

use std::time::Duration;

use super::numbers::check_factor;
use crate::error::{Error, Result};

/// The simulated network: every port has the same latency and bandwidth.
///
/// ```
/// use std::time::Duration;
/// use trainyard::{Cluster, Network};
///
/// let slow = Network::new(Duration::from_millis(10), 1e6);
/// let run = Cluster::simulated(2).network(slow).run(async |w| match w.rank() {
///     0 => w.send(1, 0, vec![0u8; 5000]).await,
///     _ => w.recv::<Vec<u8>>(0, 0).await.map(drop),
/// })?;
/// assert_eq!(run.elapsed(), Duration::from_millis(10 + 5));
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Network {
    pub(crate) latency: Duration,
    pub(crate) bytes_per_second: f64,
    pub(crate) jitter: Option<Noise>,
}

impl Network {
    /// A network on which a lone message of n bytes takes `latency + n / bytes_per_second`.
    pub fn new(latency: Duration, bytes_per_second: f64) -> Self {
        Self { latency, bytes_per_second, jitter: None }
    }

    /// No latency and no bandwidth limit.
    pub fn ideal() -> Self {
        Self::new(Duration::ZERO, f64::INFINITY)
    }

    /// The default: 25 µs and 1.25 GB/s.
    pub fn ethernet_10g() -> Self {
        Self::new(Duration::from_micros(25), 1.25e9)
    }

    /// Multiplies the latency of each message and each collective by a draw from `noise`.
    /// Messages between two ports still keep their order.
    #[must_use]
    pub fn jitter(self, noise: Noise) -> Self {
        Self { jitter: Some(noise), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let bandwidth = self.bytes_per_second;
        if bandwidth.is_nan() || bandwidth <= 0.0 {
            return Err(Error::invalid(format!(
                "the network's bandwidth is {bandwidth} bytes a second; it must be above 0"
            )));
        }
        self.jitter.iter().try_for_each(Noise::check)
    }
}

impl Default for Network {
    fn default() -> Self {
        Self::ethernet_10g()
    }
}

/// The algorithm whose time a simulated allreduce takes. It never changes the values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllreduceAlgorithm {
    /// Whichever of the others is cheapest for the size and the worker count.
    #[default]
    Best,
    /// Everything goes to one server and comes back.
    Star,
    /// Up a binomial tree and down again.
    Tree,
    /// A reduce-scatter and an allgather round a ring: the least traffic, the most steps.
    Ring,
    /// Pairs exchange whole buffers: the fewest steps.
    RecursiveDoubling,
    /// Recursive halving, then recursive doubling.
    Rabenseifner,
}

/// A distribution of factors with mean 1, for [`Cluster::noise`](crate::Cluster::noise) and
/// [`Network::jitter`].
#[derive(Clone, Debug)]
pub struct Noise(pub(crate) Distribution);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Distribution {
    Exponential,
    LogNormal { sigma: f64 },
}

impl Noise {
    /// The exponential distribution, whose standard deviation equals its mean.
    pub fn exponential() -> Self {
        Self(Distribution::Exponential)
    }

    /// Factors whose logarithm is normal with standard deviation `sigma`; 0.1 is about ±10%.
    pub fn log_normal(sigma: f64) -> Self {
        Self(Distribution::LogNormal { sigma })
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.0 {
            Distribution::Exponential => Ok(()),
            Distribution::LogNormal { sigma } => check_factor("the noise's sigma", sigma),
        }
    }
}

/// How many times its size a payload counts as.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale(pub f64);

impl Scale {
    /// A payload up to this size is a loss or a counter, which does not grow with the model.
    const SMALL: usize = 64;

    pub fn of(self, size: usize) -> u64 {
        self.of_part(size, size)
    }

    /// The total of payloads that each count on their own.
    pub fn of_each(self, sizes: impl Iterator<Item = usize>) -> u64 {
        sizes.map(|size| self.of(size)).fold(0, u64::saturating_add)
    }

    /// What `part` of a payload that is split up counts as.
    pub fn of_part(self, part: usize, whole: usize) -> u64 {
        if whole <= Self::SMALL || self.0 == 1.0 {
            part as u64
        } else {
            (part as f64 * self.0).round() as u64
        }
    }
}

impl Default for Scale {
    fn default() -> Self {
        Scale(1.0)
    }
}
