//! How simulated costs and latencies vary.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A distribution of factors with mean 1, for [`Cluster::noise`](crate::Cluster::noise) and
/// [`Network::jitter`](crate::Network::jitter).
#[derive(Clone, Debug)]
pub struct Noise(pub(crate) Distribution);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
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

    pub(crate) fn check(&self) -> Result<()> {
        match self.0 {
            Distribution::LogNormal { sigma } if !(sigma.is_finite() && sigma >= 0.0) => {
                Err(Error::invalid(format!(
                    "the noise's sigma is {sigma}; it must be finite and not negative"
                )))
            }
            _ => Ok(()),
        }
    }
}
