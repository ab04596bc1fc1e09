//! `check_determinism`: the same seed twice.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;

use super::driver::Search;
use super::subject::{Purpose, Subject, TrainerFunction, by_equality};
use crate::api::Worker;
use crate::cluster::{Cluster, Sim};
use crate::diagnosis::{self, CallInfo, Comparison};
use crate::engine::sim;
use crate::error::Result;
use crate::observe::JournalEntry;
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
        Search::new(self, TrainerFunction { trainer, difference: by_equality }).check_determinism()
    }
}

impl<S: Subject> Search<'_, S> {
    /// Makes two runs, and compares them.
    ///
    /// # Errors
    /// As for [`Cluster::check_determinism`].
    pub fn check_determinism(&self) -> Result<()> {
        let settings = Settings { keeps_journal: true, ..self.base("check_determinism")? };
        let first = self.trial(self.traced(settings.clone()), Purpose::First, sim::run)?;
        let second = self.trial(settings, Purpose::Twin, sim::run)?;
        self.compare_journals(&first.journal, &second.journal)?;
        let first = first.into_run()?;
        let second = second.into_run()?;
        diagnosis::compare_series(&first.series, &second.series)?;
        self.compare_outputs(Comparison::SameSeed, [&first, &second])
    }

    /// Compares each call of the first run with the next of its stream in the second.
    fn compare_journals(&self, first: &[JournalEntry], second: &[JournalEntry]) -> Result<()> {
        let fingerprint = |entry: &JournalEntry| {
            self.subject.fingerprint(entry.rank, &CallInfo::new(&entry.call, None), entry.digest)
        };
        let mut streams = BTreeMap::<_, VecDeque<_>>::new();
        for entry in second {
            if let Some(own) = fingerprint(entry) {
                streams.entry(own.stream).or_default().push_back((entry, own.digest));
            }
        }
        for entry in first {
            let Some(own) = fingerprint(entry) else { continue };
            let twin = streams.get_mut(&own.stream).and_then(VecDeque::pop_front);
            if !twin.is_some_and(|(twin, digest)| twin.is_like(entry) && digest == own.digest) {
                return Err(diagnosis::calls_differ([Some(entry), twin.map(|twin| twin.0)]));
            }
        }
        match streams.values().find_map(VecDeque::front) {
            Some((extra, _)) => Err(diagnosis::calls_differ([None, Some(extra)])),
            None => Ok(()),
        }
    }
}
