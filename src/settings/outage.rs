//! The faults of the network that a test plans.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use super::numbers::{MAX_ACTORS, Nanos, check_rank, nanos};
use crate::error::{Error, Result};

/// A fault of the network, for [`Cluster::outage`](crate::Cluster::outage). One that no traffic
/// meets fails the run, as a planned crash that never fires does.
///
/// ```
/// use std::time::Duration;
/// use trainyard::{Cluster, Network, Outage};
///
/// let minute = Duration::ZERO..Duration::from_secs(60);
/// let cluster = Cluster::simulated(4).network(Network::ideal()).outage(Outage::cut_off([3], minute));
/// assert_eq!(cluster.run(async |w| w.barrier().await)?.elapsed().as_secs(), 60);
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Outage {
    /// They are in rising order.
    workers: Vec<usize>,
    during: Range<Duration>,
    /// A cut has none.
    slowdown: Option<f64>,
}

impl Outage {
    /// These workers reach each other and nobody else. Whatever has to cross, control messages too,
    /// stands still and then goes on: nothing is lost, and it holds up no other pair's traffic.
    /// Servers stay with the others.
    pub fn cut_off(workers: impl IntoIterator<Item = usize>, during: Range<Duration>) -> Self {
        let mut workers = Vec::from_iter(workers.into_iter().take(MAX_ACTORS + 1));
        workers.sort_unstable();
        workers.dedup();
        Outage { workers, during, slowdown: None }
    }

    /// What crosses between these workers and the rest moves at 1/`slowdown` of its rate. The
    /// latency stays as it is.
    pub fn slow(
        workers: impl IntoIterator<Item = usize>,
        during: Range<Duration>,
        slowdown: f64,
    ) -> Self {
        Outage { slowdown: Some(slowdown), ..Outage::cut_off(workers, during) }
    }

    pub(crate) fn holds(&self, worker: usize) -> bool {
        self.workers.binary_search(&worker).is_ok()
    }

    pub(crate) fn times(&self) -> Range<Nanos> {
        nanos(self.during.start)..nanos(self.during.end)
    }

    /// The share of its rate at which traffic crosses.
    pub(crate) fn pace(&self) -> f64 {
        self.slowdown.map_or(0.0, f64::recip)
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.slowdown.is_none()
    }

    pub(super) fn check(&self, workers: usize) -> Result<()> {
        let checked = match self.workers.last() {
            None => Err("it names no worker".to_owned()),
            _ if self.during.is_empty() => Err("it must end after it begins".to_owned()),
            _ if self.slowdown.is_some_and(|factor| !(1.0..f64::INFINITY).contains(&factor)) => {
                Err("the slowdown must be finite and at least 1".to_owned())
            }
            Some(&last) => check_rank(last, workers),
        };
        checked.map_err(|why| Error::invalid(format!("{self:?}: {why}")))
    }
}

/// It prints as the call that makes it, with a long list cut short.
impl fmt::Debug for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (workers, during) = (&self.workers[..self.workers.len().min(16)], &self.during);
        let more = if workers.len() < self.workers.len() { " and more" } else { "" };
        match self.slowdown {
            None => write!(f, "Outage::cut_off({workers:?}{more}, {during:?})"),
            Some(factor) => write!(f, "Outage::slow({workers:?}{more}, {during:?}, {factor:?})"),
        }
    }
}
