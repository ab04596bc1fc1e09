//! The settings of a run, and the check that they make sense.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::crash::Crash;
use super::faults::Faults;
use super::numbers::{Nanos, check_count, check_factor, check_rank};
use super::outage::Outage;
use super::recovery::Recovery;
use super::scale::Scale;
use super::warnings::Warnings;
use crate::error::{Error, Result, require};
use crate::network::{AllreduceAlgorithm, Network};
use crate::noise::Noise;

/// Which NaNs and infinities end a run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum FiniteCheck {
    #[default]
    Off,
    /// Those that a reduction or an update makes out of finite numbers, and a NaN that is added to a
    /// table. Others may be meant, as an infinity that goes into a minimum is.
    Overflows,
    /// All that go into a reduction or a table, or come out of one.
    All,
}

/// All that a `Cluster` was told.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) workers: usize,
    pub(crate) threads: Option<usize>,
    pub(crate) parallel_runs: Option<usize>,
    /// The most runs that shrinking may make, if the user has set a number.
    pub(crate) shrink_budget: Option<u64>,
    /// Under MPI, the rank of the one worker in this process.
    pub(crate) process: Option<usize>,
    pub(crate) seed: u64,
    pub(crate) network: Network,
    pub(crate) algorithm: AllreduceAlgorithm,
    pub(crate) noise: Option<Noise>,
    pub(crate) stragglers: Vec<(usize, f64)>,
    /// If only some workers make calls, and each stands for others: their ranks.
    pub(crate) running: Option<Vec<usize>>,
    /// The planned crashes are listed by rank.
    pub(crate) crashes: BTreeMap<usize, Vec<Crash>>,
    pub(crate) time_between_crashes: Option<Duration>,
    pub(crate) restart_delay: Nanos,
    pub(crate) recovery: Recovery,
    /// How often a trainer's own error may still restart the job.
    pub(crate) max_restarts: u32,
    /// Whether it ever might. Unlike the count, this is the same in all attempts.
    pub(crate) restarts_on_errors: bool,
    pub(crate) allows_resize: bool,
    pub(crate) allows_new_tables: bool,
    pub(crate) allows_unstored_checkpoints: bool,
    pub(crate) outages: Vec<Outage>,
    /// Whether one of the outages is a cut.
    pub(crate) has_cuts: bool,
    pub(crate) failure_timeout: Option<Nanos>,
    pub(crate) checkpoint_dir: Option<PathBuf>,
    pub(crate) scale: Scale,
    pub(crate) time_limit: Option<Nanos>,
    pub(crate) finite_check: FiniteCheck,
    pub(crate) checks_call_lines: bool,
    pub(crate) synchronous_sends: bool,
    pub(crate) timeline: bool,
    pub(crate) trace: Option<PathBuf>,
    pub(crate) faults: Faults,
    /// Whether all calls are noted for `check_determinism`.
    pub(crate) keeps_journal: bool,
    pub(crate) warnings: Warnings,
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        check_count("workers", self.workers)?;
        if self.threads == Some(0) {
            return Err(Error::invalid("thread_count is 0; a run needs at least one thread"));
        }
        if self.parallel_runs == Some(0) {
            return Err(Error::invalid("parallel_runs is 0; a search needs at least one"));
        }
        self.network.check()?;
        check_factor("payload_scale", self.scale.factor())?;
        self.noise.as_ref().map_or(Ok(()), Noise::check)?;
        for &(rank, slowdown) in &self.stragglers {
            self.check_rank("straggler", rank)?;
            check_factor("a straggler's slowdown", slowdown)?;
        }
        for crash in self.crashes.values().flatten() {
            self.check_rank(&format!("{crash:?}"), crash.rank)?;
            let lack = match self.recovery {
                Recovery::Replay => "Recovery::Restart or Recovery::Regroup; a replay waits for it",
                Recovery::Restart if !self.allows_resize => {
                    "allow_resize, to go on with one worker fewer"
                }
                _ => continue,
            };
            require(!crash.is_for_good, || format!("{crash:?} needs {lack}"))?;
        }
        if self.restarts_on_errors && self.recovery != Recovery::Restart {
            return Err(Error::invalid("max_restarts needs Recovery::Restart"));
        }
        for outage in &self.outages {
            outage.check(self.workers)?;
        }
        require(self.time_between_crashes != Some(Duration::ZERO), || {
            "random_crashes has no time between crashes; it must be above 0".into()
        })
    }

    pub(crate) fn plan(&mut self, crash: Crash) {
        self.crashes.entry(crash.rank).or_default().push(crash);
    }

    pub(crate) fn keeps_timeline(&self) -> bool {
        self.timeline || self.trace.is_some()
    }

    pub(crate) fn has_crashes(&self) -> bool {
        !self.crashes.is_empty()
            || self.restarts_on_errors
            || self.time_between_crashes.is_some()
            || (self.failure_timeout.is_some() && self.has_cuts)
    }

    pub(crate) fn replays(&self) -> bool {
        self.recovery == Recovery::Replay && self.has_crashes()
    }

    pub(crate) fn restarts(&self) -> bool {
        self.recovery == Recovery::Restart && self.has_crashes()
    }

    #[inline]
    pub(crate) fn regroups(&self) -> bool {
        self.recovery == Recovery::Regroup
    }

    /// Whether a checkpoint also holds the tables and the messages, on disk or in memory.
    pub(crate) fn stores_checkpoints(&self) -> bool {
        self.checkpoint_dir.is_some() || self.restarts()
    }

    /// Whether a trainer may come to start from a checkpoint.
    pub(crate) fn recovers(&self) -> bool {
        self.has_crashes() || self.checkpoint_dir.is_some()
    }

    fn check_rank(&self, setting: &str, rank: usize) -> Result<()> {
        check_rank(rank, self.workers).map_err(|why| Error::invalid(format!("{setting}: {why}")))
    }
}
