//! `explore`: the same trainer under many hostile schedules.

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::driver::{Explored, Search, Searched};
use super::shrink::{Failure, Shrunk, shrink};
use super::subject::{Purpose, Subject, TrainerFunction};
use crate::api::Worker;
use crate::cluster::trial::Trial;
use crate::cluster::{Cluster, Run, Sim};
use crate::engine::sim::{self, Draws};
use crate::error::{Error, ErrorKind, Result, panic_message};
use crate::settings::{Faults, Settings};

const SEED_VARIABLE: &str = "TRAINYARD_SEED";

impl Cluster<Sim> {
    /// Whether [`explore`](Self::explore) shrinks a failing schedule. That takes up to 1,000 more
    /// runs, which may be too many for a slow trainer. Default: on.
    pub fn shrinking(self, on: bool) -> Self {
        self.with(|settings| settings.shrink_budget = (!on).then_some(0))
    }

    /// The most runs that shrinking may make, beside the three that record and repeat the failure. With 0
    /// it is off. Default: from 50 to 1,000, the more the fewer calls the trainer makes.
    pub fn shrink_budget(self, runs: u64) -> Self {
        self.with(|settings| settings.shrink_budget = Some(runs))
    }

    /// Runs `trainer` under so many hostile `schedules`, on all cores, and has `check` look at each
    /// run. `check` may assert, or return an error.
    ///
    /// The seeds go up from the cluster's own. Each draws its own late messages, slow workers and
    /// pauses, so that rare orders come up. With `TRAINYARD_SEED` set in the environment, that seed
    /// alone is run. With [`trace_to`](Self::trace_to), the failing run is traced, or else the
    /// first.
    ///
    /// ```
    /// use trainyard::{Cluster, ndarray::array};
    ///
    /// let racy = async |w: trainyard::Worker| {
    ///     let count = w.table::<u32>("count", (1, 1)).open().await?;
    ///     count.add(array![[1]]).await?;
    ///     // A barrier is missing here.
    ///     Ok(count.get().await?[[0, 0]])
    /// };
    /// let cluster = Cluster::simulated(4);
    /// assert_eq!(cluster.run(racy)?.outputs(), [4; 4]);
    /// let found = cluster.explore(100, racy, |run| Ok(assert_eq!(run.outputs(), [4; 4])));
    /// assert!(found.unwrap_err().to_string().contains("TRAINYARD_SEED="));
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// The failure of the lowest seed, with the few faults of that schedule that it needs, and the
    /// line that repeats it. Finding those runs `trainer` and `check` up to 1,000 more times.
    /// `InvalidInput` for no schedules, with `checkpoint_dir`, or if no run meets a planned crash or
    /// an outage.
    pub fn explore<T, F>(
        &self,
        schedules: u64,
        trainer: F,
        check: impl Fn(&Run<T>) -> Result<()> + Sync,
    ) -> Result<Explored>
    where
        F: AsyncFn(Worker) -> Result<T> + Sync,
        T: Send,
    {
        let subject = TrainerFunction { trainer, difference: |_| Ok(None) };
        Search::new(self, subject).explore(schedules, check)
    }
}

impl<S: Subject> Search<'_, S> {
    /// Makes a run under each of so many hostile `schedules`, and has `check` look at it.
    ///
    /// # Errors
    /// As for [`Cluster::explore`].
    pub fn explore(
        &self,
        schedules: u64,
        check: impl Fn(&Run<S::Output>) -> Result<()> + Sync,
    ) -> Result<Explored> {
        let base = self.base("explore")?;
        if schedules == 0 {
            return Err(Error::invalid(
                "explore was asked for no schedules, so it would test nothing",
            ));
        }
        let chosen = chosen_seed()?;
        let (first, count) = chosen.map_or((base.seed, schedules), |seed| (seed, 1));
        let variant = |index| {
            let seed = first.wrapping_add(index);
            let purpose = if index == 0 { Purpose::First } else { Purpose::Later };
            (Settings { seed, faults: Faults::Drawn, ..base.clone() }, purpose)
        };
        let judge = |run: Run<S::Output>| {
            catch_unwind(AssertUnwindSafe(|| check(&run))).unwrap_or_else(|panic| {
                let message = format!("the check failed: {}", panic_message(&*panic));
                Err(Error::new(ErrorKind::Panic, message))
            })
        };
        let (index, error) = match self.try_each(count, variant, |_, trial| judge(trial.run?))? {
            Searched::Passed(explored) => return Ok(explored),
            // A planned fault need not be met under the one seed that is being looked into.
            Searched::Missed(_) if chosen.is_some() => return Ok(Explored { runs: 1 }),
            Searched::Missed(error) => return Err(error),
            Searched::Failed(index, error) => (index, error),
        };
        let (mut settings, _) = variant(index);
        let attempt = |settings: Settings| {
            let Trial { run, calls, journal, faults, .. } =
                self.trial(settings, Purpose::Later, sim::run_here).ok()?;
            let error = run.and_then(judge).err()?;
            Some(Failure { error, calls: calls.iter().sum(), journal, faults })
        };
        // A limit on real time or memory says little about the schedule, and is slow to reach again.
        let shrinks = base.shrink_budget != Some(0) && error.kind() != ErrorKind::Limit;
        let shrunk = shrinks.then(|| shrink(&settings, error.kind(), &attempt));
        let (error, schedule) = match shrunk.flatten() {
            Some(Shrunk { error, faults, lines }) => {
                settings.faults = Faults::Listed(faults.into());
                (error, lines)
            }
            None => (error, Draws::new(&settings).describe()),
        };
        // That run fails again, and its error is known.
        let _ = self.trace(settings.clone());
        Err(explain(&settings, &schedule.join("\n  "), error))
    }
}

fn chosen_seed() -> Result<Option<u64>> {
    let text = env::var_os(SEED_VARIABLE).unwrap_or_default();
    match text.to_string_lossy().trim() {
        "" => Ok(None),
        text => text.parse().map(Some).map_err(|_| {
            Error::invalid(format!("{SEED_VARIABLE} is {text:?}; it must be a whole number"))
        }),
    }
}

fn explain(settings: &Settings, schedule: &str, error: Error) -> Error {
    let seed = settings.seed;
    let which = if let Faults::Listed(_) = settings.faults {
        "of which it needs only this:"
    } else {
        "in which"
    };
    let caveat = if error.kind() == ErrorKind::TimeLimit && settings.time_limit.is_some() {
        "The time limit is the same for every schedule, so it must allow for the slowest.\n"
    } else {
        ""
    };
    error.under_schedule(format!(
        "This happened under the schedule of seed {seed}, {which}\n  {schedule}\n\
         {caveat}To run that schedule alone, set\n{SEED_VARIABLE}={seed}"
    ))
}
