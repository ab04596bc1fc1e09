//! `check_determinism`: the same seed twice.

use super::driver::run_once;
use crate::api::Worker;
use crate::cluster::{Cluster, Sim};
use crate::diagnosis;
use crate::error::Result;
use crate::settings::Settings;

impl Cluster<Sim> {
    /// Runs one seed twice, and compares the calls, costs and sleeps of the two runs. That finds an
    /// unseeded generator, a dependence on `HashMap` order, and use of the wall clock. What the
    /// trainers return is not compared.
    ///
    /// # Errors
    /// `Diverged`, naming the first call at which the runs differ, in order or in data. The error
    /// of a run that fails. `InvalidInput` with `checkpoint_dir`.
    pub fn check_determinism<T, F>(&self, trainer: F) -> Result<()>
    where
        F: AsyncFn(Worker) -> Result<T> + Sync,
        T: Send,
    {
        let settings = Settings { keeps_journal: true, ..self.searched("check_determinism")? };
        let first = run_once(
            Settings { trace: self.settings.trace.clone(), ..settings.clone() },
            &trainer,
        )?;
        let second = run_once(settings, &trainer)?;
        diagnosis::compare_journals(&first.journal, &second.journal)?;
        first.into_run().and(second.into_run()).map(drop)
    }
}
