//! The settings of a run, as plain data, and the checks that they make sense.

mod crash;
mod network;
mod table;
mod updater;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

pub use crash::Crash;
pub(crate) use crash::When;
pub use network::{AllreduceAlgorithm, Network, Noise};
pub(crate) use network::{Distribution, Scale};
pub use table::Consistency;
pub(crate) use table::TableSpec;
pub(crate) use updater::Rule;
pub use updater::Updater;

use crate::error::{Error, ErrorKind, Result};

/// The most workers in a run, and the most shards in a table.
const MAX_ACTORS: usize = 1_000_000;

/// A time since the run began, or a length of time.
pub(crate) type Nanos = u64;

/// Lengths of over 584 years count as that long.
pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

/// Part `index` of `0..len` in `parts` balanced parts, the longer ones first.
pub(crate) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// All that a `Cluster` was told. It is `pub` only because the sealed `Engine` takes it.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub(crate) workers: usize,
    pub(crate) threads: Option<usize>,
    /// Under MPI, the rank of the one worker in this process.
    pub(crate) process: Option<usize>,
    pub(crate) seed: u64,
    pub(crate) network: Network,
    pub(crate) algorithm: AllreduceAlgorithm,
    pub(crate) noise: Option<Noise>,
    pub(crate) stragglers: Vec<(usize, f64)>,
    /// By rank.
    pub(crate) crashes: BTreeMap<usize, Vec<Crash>>,
    pub(crate) time_between_crashes: Option<Duration>,
    pub(crate) restart_delay: Nanos,
    pub(crate) checkpoint_dir: Option<PathBuf>,
    pub(crate) scale: Scale,
    pub(crate) time_limit: Option<Nanos>,
    pub(crate) checks_finite: bool,
    pub(crate) timeline: bool,
    pub(crate) trace: Option<PathBuf>,
    /// Whether the seed also draws a schedule for `explore`.
    pub(crate) is_hostile: bool,
    /// Whether all calls are noted for `check_determinism`.
    pub(crate) keeps_journal: bool,
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        check_count("workers", self.workers)?;
        if self.threads == Some(0) {
            return Err(Error::invalid("thread_count is 0; a run needs at least one thread"));
        }
        self.network.check()?;
        check_factor("payload_scale", self.scale.0)?;
        self.noise.iter().try_for_each(Noise::check)?;
        for &(rank, slowdown) in &self.stragglers {
            self.check_rank("straggler", rank)?;
            check_factor("a straggler's slowdown", slowdown)?;
        }
        for crash in self.crashes.values().flatten() {
            self.check_rank(&format!("{crash:?}"), crash.rank)?;
        }
        if self.time_between_crashes == Some(Duration::ZERO) {
            return Err(Error::invalid(
                "random_crashes has no time between crashes; it must be above 0",
            ));
        }
        Ok(())
    }

    pub(crate) fn plan(&mut self, crash: Crash) {
        self.crashes.entry(crash.rank).or_default().push(crash);
    }

    pub(crate) fn keeps_timeline(&self) -> bool {
        self.timeline || self.trace.is_some()
    }

    pub(crate) fn has_crashes(&self) -> bool {
        !self.crashes.is_empty() || self.time_between_crashes.is_some()
    }

    /// Whether a trainer may come to start from a checkpoint.
    pub(crate) fn recovers(&self) -> bool {
        self.has_crashes() || self.checkpoint_dir.is_some()
    }

    fn check_rank(&self, setting: &str, rank: usize) -> Result<()> {
        check_rank(rank, self.workers).map_err(|why| Error::invalid(format!("{setting}: {why}")))
    }
}

pub(crate) fn check_rank(rank: usize, workers: usize) -> Result<(), String> {
    if rank < workers {
        return Ok(());
    }
    Err(format!("there is no rank {rank}; the ranks are 0 to {}", workers - 1))
}

fn check_count(what: &str, count: usize) -> Result<()> {
    if count == 0 {
        Err(Error::invalid(format!("0 {what} were asked for; there must be at least one")))
    } else if count > MAX_ACTORS {
        let message = format!("{count} {what} were asked for; the limit is {MAX_ACTORS}");
        Err(Error::new(ErrorKind::Limit, message))
    } else {
        Ok(())
    }
}

fn check_factor(what: &str, factor: f64) -> Result<()> {
    if factor.is_finite() && factor >= 0.0 {
        return Ok(());
    }
    Err(Error::invalid(format!("{what} is {factor}; it must be finite and not negative")))
}
