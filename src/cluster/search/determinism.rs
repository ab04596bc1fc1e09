//! `check_determinism`: the same seed twice.

use std::fmt::Debug;

use super::crashes::compare;
use super::driver::run_once;
use crate::api::Worker;
use crate::cluster::{Cluster, Sim};
use crate::diagnosis::{self, Comparison};
use crate::error::Result;
use crate::settings::Settings;

impl Cluster<Sim> {
    /// Runs one seed twice, and compares the two runs' calls, costs and sleeps, what they record, and
    /// what they return. That finds an unseeded generator, a dependence on `HashMap` order, and use of
    /// the wall clock.
    ///
    /// # Errors
    /// `Diverged`, naming the first call at which the runs differ, in order or in data, or else the
    /// point or the output. The error of a run that fails. `InvalidInput` with `checkpoint_dir`.
    pub fn check_determinism<T, F>(&self, trainer: F) -> Result<()>
    where
        F: AsyncFn(Worker) -> Result<T> + Sync,
        T: PartialEq + Debug + Send,
    {
        let settings = Settings { keeps_journal: true, ..self.searched("check_determinism")? };
        let first = run_once(
            Settings { trace: self.settings.trace.clone(), ..settings.clone() },
            &trainer,
        )?;
        let second = run_once(settings, &trainer)?;
        diagnosis::compare_journals(&first.journal, &second.journal)?;
        let (first, second) = (first.into_run()?, second.into_run()?);
        diagnosis::compare_series(&first.series, &second.series)?;
        compare(Comparison::SameSeed, &first, &second, false)
    }
}
