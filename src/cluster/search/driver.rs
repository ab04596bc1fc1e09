//! What the searches share: many runs of one subject on all cores, and the first that fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use parking_lot::Mutex;

use super::subject::{Purpose, Subject};
use crate::cluster::builder::Launcher;
use crate::cluster::trial::{Missed, Trial};
use crate::cluster::{Cluster, Run, Sim};
use crate::diagnosis::{self, Comparison, Difference};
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

/// The simulator's runs and searches for any [`Subject`]. The methods of the same names on
/// [`Cluster`] are these for a Rust trainer, and have the details.
#[derive(Debug)]
pub struct Search<'a, S> {
    pub(super) settings: &'a Arc<Settings>,
    pub(super) subject: S,
}

impl Cluster<Sim> {
    /// The most runs that a search makes at once. Default: the cores available.
    ///
    /// With 1 they come one after another, and each is checked before the next begins. That suits
    /// trainers that share a file or a process. What the search finds stays the same.
    pub fn parallel_runs(self, runs: usize) -> Self {
        self.with(|settings| settings.parallel_runs = Some(runs))
    }
}

impl<'a, S: Subject> Search<'a, S> {
    /// The runs have the settings of this `cluster`.
    pub fn new(cluster: &'a Cluster<Sim>, subject: S) -> Self {
        Search { settings: &cluster.settings, subject }
    }

    /// Makes one run.
    ///
    /// # Errors
    /// As for [`Cluster::run`].
    pub fn run(&self) -> Result<Run<S::Output>> {
        self.trial(Settings::clone(self.settings), Purpose::First, sim::run)?.into_run()
    }

    /// Fails only if the run cannot start.
    pub(super) fn trial(
        &self,
        settings: Settings,
        purpose: Purpose,
        launch: Launcher,
    ) -> Result<Trial<S::Output>> {
        let subject = &self.subject;
        let job = subject.begin(purpose)?;
        let trainer = async |worker| subject.train(&job, worker).await;
        let trial = Trial::run(&Arc::new(settings), &trainer, launch)?;
        Ok(Trial { run: subject.end(job, trial.run), ..trial })
    }

    /// The settings that the runs of a search start from. Only one of those runs is traced.
    pub(super) fn base(&self, search: &str) -> Result<Settings> {
        self.settings.check()?;
        if self.settings.checkpoint_dir.is_some() {
            let why = "its runs would resume from each other's checkpoints";
            let message = format!("{search} cannot be used with checkpoint_dir: {why}");
            return Err(Error::invalid(message));
        }
        // The traced run may be the last, which is too late to learn of a wrong path.
        self.settings.trace.as_deref().map(TraceFile::open).transpose()?;
        let warnings = match self.settings.warnings {
            Warnings::None => Warnings::None,
            Warnings::All | Warnings::First(_) => Warnings::First(Arc::default()),
        };
        Ok(Settings { trace: None, warnings, ..Settings::clone(self.settings) })
    }

    pub(super) fn traced(&self, settings: Settings) -> Settings {
        Settings { trace: self.settings.trace.clone(), ..settings }
    }

    /// If a trace is wanted, makes it of one more run with these settings.
    pub(super) fn trace(&self, settings: Settings) -> Result<()> {
        if self.settings.trace.is_some() {
            self.trial(self.traced(settings), Purpose::Later, sim::run)?.run?;
        }
        Ok(())
    }

    /// Makes so many runs on all cores, each with the settings and the purpose that `variant` gives,
    /// and has `judge` look at each.
    pub(super) fn try_each(
        &self,
        count: u64,
        variant: impl Fn(u64) -> (Settings, Purpose) + Sync,
        judge: impl Fn(u64, Trial<S::Output>) -> Result<()> + Sync,
    ) -> Result<Searched> {
        let crashes = self.settings.crashes.values().flatten().cloned().map(Missed::Crash);
        let planned = crashes.chain((0..self.settings.outages.len()).map(Missed::Outage));
        // What every run has missed, and the most calls that each worker has made.
        let missed = Mutex::new((Vec::from_iter(planned), vec![0; self.settings.workers]));
        let threads = self.settings.parallel_runs.unwrap_or_else(engine::cores);
        let failure = first_failure(count, threads, &|index| {
            let (settings, purpose) = variant(index);
            let trial = self.trial(settings, purpose, sim::run_here)?;
            let mut missed = missed.lock();
            missed.0.retain(|fault| trial.missed.contains(fault));
            for (most, &calls) in missed.1.iter_mut().zip(&trial.calls) {
                *most = calls.max(*most);
            }
            drop(missed);
            judge(index, trial)
        })?;
        if let Some((index, error)) = failure {
            return Ok(Searched::Failed(index, error));
        }
        self.trace(variant(0).0)?;
        let (missed, calls) = missed.into_inner();
        Ok(match missed.first() {
            Some(missed) => Searched::Missed(missed.error(self.settings, &calls)),
            None => Searched::Passed(Explored { runs: count }),
        })
    }

    /// Fails at the first output that differs. A worker that is lost in either run is passed over.
    pub(super) fn compare_outputs(
        &self,
        how: Comparison,
        runs: [&Run<S::Output>; 2],
    ) -> Result<()> {
        for rank in 0..self.settings.workers {
            let [Some(expected), Some(found)] = runs.map(|run| run.output(rank)) else { continue };
            let output = |rest: &str| format!("the output of rank {rank}{rest}");
            let difference = self.subject.difference([expected, found]);
            let blame = |error: Error| error.reworded(|why| output(&format!(" {why}")));
            if let Some(Difference { place, values }) = difference.map_err(blame)? {
                return Err(diagnosis::runs_differ(how, output(&place), values));
            }
        }
        Ok(())
    }
}

pub(super) enum Searched {
    Passed(Explored),
    /// The lowest variant that fails.
    Failed(u64, Error),
    /// All pass, but none has met one of the planned faults.
    Missed(Error),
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
