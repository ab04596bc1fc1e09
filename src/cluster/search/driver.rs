//! What the searches share: many runs of one trainer on all cores, and the first that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use parking_lot::Mutex;

use crate::api::Worker;
use crate::cluster::trial::Trial;
use crate::cluster::{Cluster, Run, Sim};
use crate::diagnosis;
use crate::engine::{self, sim};
use crate::error::{Error, Result};
use crate::observe::TraceFile;
use crate::settings::{Crash, Settings};

/// What a search that found no fault has covered.
#[derive(Debug)]
#[non_exhaustive]
pub struct Explored {
    /// The number of schedules or of crashes that were tried.
    pub runs: u64,
}

impl Cluster<Sim> {
    /// The most runs that a search makes at once. Default: the cores available.
    ///
    /// With 1 they come one after another, and each is checked before the next begins. That suits
    /// trainers that share a file or a process. What the search finds stays the same.
    pub fn parallel_runs(self, runs: usize) -> Self {
        self.with(|settings| settings.parallel_runs = Some(runs))
    }

    pub(super) fn search_threads(&self) -> usize {
        self.settings.parallel_runs.unwrap_or_else(engine::cores)
    }

    /// The settings that the runs of a search start from. Only one of those runs is traced.
    pub(super) fn searched(&self, search: &str) -> Result<Settings> {
        self.settings.check()?;
        if self.settings.checkpoint_dir.is_some() {
            let why = "its runs would resume from each other's checkpoints";
            return Err(Error::invalid(format!(
                "{search} cannot be used with checkpoint_dir: {why}"
            )));
        }
        // The traced run may be the last, which is too late to learn of a wrong path.
        self.settings.trace.as_deref().map(TraceFile::open).transpose()?;
        Ok(Settings { trace: None, ..Settings::clone(&self.settings) })
    }

    /// Runs `trainer` with each of so many `variants` of the settings, on all cores, and has
    /// `judge` look at each run. `explain` words the first failure.
    pub(super) fn search<T: Send>(
        &self,
        (count, variant): (u64, impl Fn(u64) -> Settings + Sync),
        trainer: &(impl AsyncFn(Worker) -> Result<T> + Sync),
        judge: impl Fn(&Run<T>) -> Result<()> + Sync,
        explain: impl FnOnce(u64, Error) -> Error,
    ) -> Result<Searched> {
        let unfired = Mutex::new(
            self.settings
                .crashes
                .values()
                .flatten()
                .map(|crash| (crash.clone(), 0))
                .collect::<Vec<_>>(),
        );
        let failure = first_failure(count, self.search_threads(), &|index| {
            let settings = Arc::new(variant(index));
            let trial = Trial::run(&settings, trainer, sim::run_here)?;
            unfired.lock().retain_mut(|(crash, most_calls)| {
                *most_calls = trial.calls[crash.rank].max(*most_calls);
                trial.unfired.contains(crash)
            });
            judge(&trial.run?)
        })?;
        if self.settings.trace.is_some() {
            let index = failure.as_ref().map_or(0, |failure| failure.0);
            let traced = run_once(
                Settings { trace: self.settings.trace.clone(), ..variant(index) },
                trainer,
            );
            if failure.is_none() {
                traced?.run?;
            }
        }
        match failure {
            Some((index, error)) => Err(explain(index, error)),
            None => Ok(Searched { runs: count, unfired: unfired.into_inner().into_iter().next() }),
        }
    }
}

pub(super) struct Searched {
    runs: u64,
    /// A planned crash that fired in no run, and the most calls that its worker made.
    unfired: Option<(Crash, u64)>,
}

impl Searched {
    pub(super) fn finish(self) -> Result<Explored> {
        match self.unfired {
            Some((crash, calls)) => Err(diagnosis::never_fired(&crash, calls)),
            None => Ok(Explored { runs: self.runs }),
        }
    }
}

pub(super) fn run_once<T: Send>(
    settings: Settings,
    trainer: &(impl AsyncFn(Worker) -> Result<T> + Sync),
) -> Result<Trial<T>> {
    let settings = Arc::new(settings);
    Trial::run(&settings, trainer, sim::run)
}

/// The lowest of `0..count` for which `attempt` fails. These are plain threads, not a rayon pool's:
/// one of those that waited for a kernel would start another run in the middle of its own.
fn first_failure(
    count: u64,
    threads: usize,
    attempt: &(dyn Fn(u64) -> Result<()> + Sync),
) -> Result<Option<(u64, Error)>> {
    let (next, end) = (AtomicU64::new(0), AtomicU64::new(count));
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let mut wanted = indices.take_while(|&index| index < end.load(Ordering::Relaxed));
        let failure = wanted.find_map(|index| Some((index, attempt(index).err()?)));
        failure.inspect(|failure| _ = end.fetch_min(failure.0, Ordering::Relaxed))
    };
    thread::scope(|scope| {
        let start = |index| engine::spawn(scope, format!("trainyard-search-{index}"), work);
        let threads: Vec<_> = (0..count.min(threads as u64)).map(start).collect::<Result<_>>()?;
        Ok(threads.into_iter().filter_map(engine::join).min_by_key(|failure| failure.0))
    })
}
