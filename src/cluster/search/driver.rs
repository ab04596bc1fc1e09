//! What the searches share: many runs of one trainer on all cores, and the first that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use parking_lot::Mutex;

use crate::api::Worker;
use crate::cluster::trial::{Missed, Trial};
use crate::cluster::{Cluster, Run, Sim};
use crate::engine::{self, sim};
use crate::error::{Error, Result};
use crate::observe::TraceFile;
use crate::settings::{Settings, Warnings};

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
        let warnings = Warnings::First(Arc::default());
        Ok(Settings { trace: None, warnings, ..Settings::clone(&self.settings) })
    }

    /// Runs `trainer` with each of so many `variants` of the settings, on all cores, and has
    /// `judge` look at each run.
    pub(super) fn search<T: Send>(
        &self,
        (count, variant): (u64, impl Fn(u64) -> Settings + Sync),
        trainer: &(impl AsyncFn(Worker) -> Result<T> + Sync),
        judge: impl Fn(&Run<T>) -> Result<()> + Sync,
    ) -> Result<Searched> {
        let crashes = self.settings.crashes.values().flatten().cloned().map(Missed::Crash);
        let planned = crashes.chain(self.settings.outages.iter().cloned().map(Missed::Outage));
        // What every run has missed, and the most calls that each worker has made.
        let missed = Mutex::new((Vec::from_iter(planned), vec![0; self.settings.workers]));
        let failure = first_failure(count, self.search_threads(), &|index| {
            let trial = Trial::run(&Arc::new(variant(index)), trainer, sim::run_here)?;
            let mut missed = missed.lock();
            missed.0.retain(|fault| trial.missed.contains(fault));
            missed.1.iter_mut().zip(trial.calls).for_each(|(most, calls)| *most = calls.max(*most));
            drop(missed);
            judge(&trial.run?)
        })?;
        if let Some((index, error)) = failure {
            return Ok(Searched::Failed(index, error));
        }
        self.trace(variant(0), trainer)?;
        let (missed, calls) = missed.into_inner();
        Ok(match missed.into_iter().next() {
            Some(missed) => Searched::Missed(missed.into_error(&calls)),
            None => Searched::Passed(Explored { runs: count }),
        })
    }

    /// If a trace is wanted, makes it of one more run with these settings.
    pub(super) fn trace<T: Send>(
        &self,
        settings: Settings,
        trainer: &(impl AsyncFn(Worker) -> Result<T> + Sync),
    ) -> Result<()> {
        let Some(file) = self.settings.trace.clone() else { return Ok(()) };
        run_once(Settings { trace: Some(file), ..settings }, trainer)?.run.map(drop)
    }
}

pub(super) enum Searched {
    Passed(Explored),
    /// The lowest variant that fails.
    Failed(u64, Error),
    /// All pass, but none has met one of the planned faults.
    Missed(Error),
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
