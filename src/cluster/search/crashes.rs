//! `crash_everywhere`: the same trainer with a crash at each of its calls.

use std::collections::BTreeMap;
use std::fmt::Debug;

use super::driver::{Explored, Search, Searched};
use super::subject::{Purpose, Subject, TrainerFunction, by_equality};
use crate::api::Worker;
use crate::cluster::trial::{Missed, Trial};
use crate::cluster::{Cluster, Run, Sim};
use crate::diagnosis::{self, CallInfo, Comparison};
use crate::engine::sim;
use crate::error::{Error, Result};
use crate::settings::{Crash, Settings};

/// Runs without a crash that must agree before a crash is blamed. One might agree by chance.
const REPEATS: usize = 4;

impl Cluster<Sim> {
    /// Crashes each worker before each of its calls, just after it, and before its return, one
    /// crash a run, on all cores. Every run must end with the outputs and tables of the run without
    /// a crash, so this is for trainers whose result does not depend on timing.
    ///
    /// What follows each crash is the cluster's [`recovery`](Self::recovery). Under `Regroup` only
    /// the outputs of workers that finish are compared, and no tables. Seven shares round differently from
    /// eight, so such a test returns what membership cannot change.
    ///
    /// ```
    /// use trainyard::{Cluster, ErrorKind};
    ///
    /// let forgetful = async |w: trainyard::Worker| {
    ///     w.load_checkpoint::<(), ()>().await?;
    ///     let mut steps = 0; // This belongs in the checkpoint.
    ///     for _ in w.version()..3 {
    ///         steps += 1;
    ///         w.checkpoint(&(), &()).await?;
    ///     }
    ///     Ok(steps)
    /// };
    /// let found = Cluster::simulated(2).crash_everywhere(forgetful);
    /// assert_eq!(found.unwrap_err().kind(), ErrorKind::Diverged);
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// The first failure, or `Diverged` for the first difference, with the [`Crash`] that repeats
    /// it. `Diverged` if two runs without a crash differ too. `InvalidInput` with `checkpoint_dir`.
    pub fn crash_everywhere<T, F>(&self, trainer: F) -> Result<Explored>
    where
        F: AsyncFn(Worker) -> Result<T> + Sync,
        T: PartialEq + Debug + Send + Sync,
    {
        Search::new(self, TrainerFunction { trainer, difference: by_equality }).crash_everywhere()
    }
}

impl<S: Subject<Output: Sync>> Search<'_, S> {
    /// Makes a run for each place where a worker could crash.
    ///
    /// # Errors
    /// As for [`Cluster::crash_everywhere`].
    pub fn crash_everywhere(&self) -> Result<Explored> {
        let base = self.base("crash_everywhere")?;
        let harmless = Settings {
            crashes: BTreeMap::new(),
            time_between_crashes: None,
            failure_timeout: None,
            ..base.clone()
        };
        let Trial { run, calls, .. } =
            self.trial(self.traced(harmless.clone()), Purpose::First, sim::run)?;
        let expected = run?;
        let mut crashes = Vec::new();
        for (rank, &calls) in calls.iter().enumerate() {
            for call in 0..calls {
                crashes.extend([Crash::at_call(rank, call), Crash::after_call(rank, call)]);
            }
            crashes.push(Crash::at_return(rank));
        }
        let variant = |index: u64| {
            let mut settings = base.clone();
            settings.plan(crashes[index as usize].clone());
            (settings, Purpose::Later)
        };
        let compare = |how, run: Run<S::Output>| {
            self.compare_outputs(how, [&expected, &run])?;
            if base.regroups() {
                return Ok(());
            }
            diagnosis::compare_tables(how, &expected.tables, &run.tables)
        };
        let judge = |index: u64, trial: Trial<S::Output>| {
            let crash = &crashes[index as usize];
            let call = trial.crashed_at.get(&crash.rank).map(|call| CallInfo::new(call, None));
            let blame = |error: Error| diagnosis::after_crash(crash, call, base.recovery, error);
            trial.run.and_then(|run| compare(Comparison::WithCrash, run)).map_err(blame)?;
            // With no other crash, the run is the first one over again until this crash is due.
            if !base.has_crashes() && trial.missed.contains(&Missed::Crash(crash.clone())) {
                let counts = [&calls, &trial.calls].map(|calls| calls[crash.rank].to_string());
                let place = format!("the number of calls of rank {}", crash.rank);
                return Err(diagnosis::runs_differ(Comparison::Repeated, place, counts));
            }
            Ok(())
        };
        match self.try_each(crashes.len() as u64, variant, judge)? {
            Searched::Passed(explored) => Ok(explored),
            Searched::Missed(error) => Err(error),
            Searched::Failed(index, error) => {
                for _ in 0..REPEATS {
                    let again = self.trial(harmless.clone(), Purpose::Later, sim::run)?;
                    compare(Comparison::Repeated, again.run?)?;
                }
                // That run fails again, and its error is known.
                let _ = self.trace(variant(index).0);
                Err(error)
            }
        }
    }
}
