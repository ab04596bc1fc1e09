//! `crash_everywhere`: the same trainer with a crash at each of its calls.

use std::collections::BTreeMap;
use std::fmt::Debug;

use super::driver::{Explored, Searched, run_once};
use crate::api::Worker;
use crate::cluster::{Cluster, Run, Sim};
use crate::diagnosis::{self, Comparison};
use crate::error::{Error, Result};
use crate::settings::{Crash, Settings};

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
        let base = self.searched("crash_everywhere")?;
        let harmless = Settings {
            crashes: BTreeMap::new(),
            time_between_crashes: None,
            failure_timeout: None,
            ..base.clone()
        };
        let unharmed = run_once(
            Settings { trace: self.settings.trace.clone(), ..harmless.clone() },
            &trainer,
        )?;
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
        let judge = |how, run: &Run<T>| compare(how, &expected, run, base.regroups());
        let variants = (crashes.len() as u64, &variant);
        match self.search(variants, &trainer, |run| judge(Comparison::WithCrash, run))? {
            Searched::Passed(explored) => Ok(explored),
            Searched::Missed(error) => Err(error),
            Searched::Failed(index, error) => {
                for _ in 0..REPEATS {
                    judge(Comparison::Repeated, &run_once(harmless.clone(), &trainer)?.run?)?;
                }
                // That run fails again, and its error is known.
                let _ = self.trace(variant(index), &trainer);
                Err(diagnosis::after_crash(&crashes[index as usize], base.recovery, error))
            }
        }
    }
}

/// Runs without a crash that must agree before a crash is blamed. One might agree by chance.
const REPEATS: usize = 4;

pub(super) fn compare<T: PartialEq + Debug>(
    how: Comparison,
    expected: &Run<T>,
    found: &Run<T>,
    regroups: bool,
) -> Result<()> {
    for (rank, expected) in expected.outputs().iter().enumerate() {
        if let Some(found) = found.output(rank).filter(|&found| expected != found) {
            compare_texts(how, &format!("the output of rank {rank}"), expected, found)?;
        }
    }
    if regroups { Ok(()) } else { diagnosis::compare_tables(how, &expected.tables, &found.tables) }
}

/// An output that holds a NaN does not even equal itself, so only its text can show a difference.
fn compare_texts<T: PartialEq + Debug>(
    how: Comparison,
    what: &str,
    expected: &T,
    found: &T,
) -> Result<()> {
    // With `#`, ndarray prints the middle of a long array too.
    let words = |output: &T| Vec::from_iter(format!("{output:#?}").split_whitespace()).join(" ");
    let texts = [expected, found].map(words);
    if texts[0] != texts[1] || !texts[0].contains("NaN") || T::eq(expected, expected) {
        return Err(diagnosis::runs_differ(how, what, texts));
    }
    if texts[0].split([' ', ',']).any(|word| matches!(word, ".." | "...")) {
        return Err(Error::invalid(format!(
            "{what} cannot be compared: it holds a NaN, so it equals nothing, and its Debug text \
             leaves a part out. Return the bits, or a type that prints in full."
        )));
    }
    Ok(())
}
