//! `crash_everywhere`: the same trainer with a crash at each of its calls.

use std::collections::BTreeMap;
use std::fmt::Debug;

use super::driver::{Explored, run_once};
use crate::api::Worker;
use crate::cluster::{Cluster, Run, Sim};
use crate::diagnosis;
use crate::error::{Error, Result};
use crate::settings::{Crash, Settings};

impl Cluster<Sim> {
    /// Crashes each worker before each of its calls, just after it, and before its return, one
    /// crash a run, on all cores. Every run must end with the outputs and tables of the run without
    /// a crash, so this is for trainers whose result does not depend on timing.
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
    /// it. `InvalidInput` with `checkpoint_dir`.
    pub fn crash_everywhere<T, F>(&self, trainer: F) -> Result<Explored>
    where
        F: AsyncFn(Worker) -> Result<T> + Sync,
        T: PartialEq + Debug + Send + Sync,
    {
        let base = self.searched("crash_everywhere")?;
        let unharmed = Settings {
            crashes: BTreeMap::new(),
            time_between_crashes: None,
            trace: self.settings.trace.clone(),
            ..base.clone()
        };
        let unharmed = run_once(unharmed, &trainer)?;
        let expected = unharmed.run?;
        let of_worker = |(rank, &calls): (usize, &u64)| {
            let at_calls = (0..calls)
                .flat_map(move |call| [Crash::at_call(rank, call), Crash::after_call(rank, call)]);
            at_calls.chain([Crash::at_return(rank)])
        };
        let crashes: Vec<_> = unharmed.calls.iter().enumerate().flat_map(of_worker).collect();
        let variant = |index: u64| {
            let mut settings = base.clone();
            settings.plan(crashes[index as usize].clone());
            settings
        };
        let explain = |index: u64, error| diagnosis::after_crash(&crashes[index as usize], error);
        self.search(
            (crashes.len() as u64, variant),
            &trainer,
            |run| compare(&expected, run),
            explain,
        )?
        .finish()
    }
}

fn compare<T: PartialEq + Debug>(expected: &Run<T>, found: &Run<T>) -> Result<()> {
    for (rank, (expected, found)) in expected.outputs().iter().zip(found.outputs()).enumerate() {
        if expected != found {
            compare_texts(&format!("the output of rank {rank}"), expected, found)?;
        }
    }
    diagnosis::compare_tables(&expected.tables, &found.tables)
}

/// An output that holds a NaN does not even equal itself, so only its text can show a difference.
fn compare_texts<T: PartialEq + Debug>(what: &str, expected: &T, found: &T) -> Result<()> {
    // With `#`, ndarray prints the middle of a long array too.
    let words = |output: &T| Vec::from_iter(format!("{output:#?}").split_whitespace()).join(" ");
    let texts = [expected, found].map(words);
    if texts[0] != texts[1] || !texts[0].contains("NaN") || T::eq(expected, expected) {
        return Err(diagnosis::runs_differ(what, texts));
    }
    if texts[0].split([' ', ',']).any(|word| matches!(word, ".." | "...")) {
        return Err(Error::invalid(format!(
            "{what} cannot be compared: it holds a NaN, so it equals nothing, and its Debug text \
             leaves a part out. Return the bits, or a type that prints in full."
        )));
    }
    Ok(())
}
