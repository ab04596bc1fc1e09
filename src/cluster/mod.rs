//! The `Cluster` builder: the settings of a run, and the engine that it is for.

mod engines;
#[cfg(feature = "mpi")]
mod mpi;
mod run;
mod search;
mod simulated;
mod trial;

use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::engines::{Engine, Mpi, Sim, Threads};
pub use self::run::Run;
pub use self::search::Explored;
use self::trial::Trial;
use crate::error::Result;
use crate::settings::{Crash, Settings};
use crate::worker::Worker;

/// The settings of a run on the engine `E`. Cheap to clone.
///
/// Settings that make no sense are an error from [`run`](Self::run), never a panic.
///
/// ```
/// use std::time::Duration;
/// use trainyard::{Cluster, Network};
///
/// let cluster = Cluster::simulated(8).network(Network::ideal()).straggler(5, 3.0);
/// let run = cluster.run(async |w| {
///     w.spend(Duration::from_secs(10)).await;
///     w.barrier().await
/// })?;
/// assert_eq!(run.elapsed(), Duration::from_secs(30));
/// assert_eq!(run.workers()[0].waiting, Duration::from_secs(20));
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Debug)]
#[must_use = "a cluster does nothing until it is run"]
pub struct Cluster<E> {
    settings: Arc<Settings>,
    engine: PhantomData<E>,
}

impl<E> Clone for Cluster<E> {
    fn clone(&self) -> Self {
        Cluster { settings: self.settings.clone(), engine: PhantomData }
    }
}

impl<E: Engine> Cluster<E> {
    fn new(workers: usize) -> Self {
        Cluster {
            settings: Arc::new(Settings { workers, ..Settings::default() }),
            engine: PhantomData,
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.settings));
        self
    }

    /// Plans a crash. The worker's trainer is dropped, started again from the top and replayed,
    /// while the others keep their state. Call this once for each crash.
    ///
    /// A planned crash that never fires fails the run, so that a test cannot pass by missing its
    /// fault. Under MPI, any planned crash is `InvalidInput`.
    pub fn crash(self, crash: Crash) -> Self {
        self.with(|settings| settings.plan(crash))
    }

    /// Also keeps checkpoints in this directory, with all tables and unreceived messages, and
    /// resumes from the newest one there. One run at a time may use it.
    pub fn checkpoint_dir(self, dir: impl Into<PathBuf>) -> Self {
        self.with(|settings| settings.checkpoint_dir = Some(dir.into()))
    }

    /// Keeps what each worker did when, for [`Run::timeline`].
    pub fn keep_timeline(self, on: bool) -> Self {
        self.with(|settings| settings.timeline = on)
    }

    /// Writes the timeline and the series as a trace that Perfetto opens, whether the run succeeds
    /// or fails. A path that cannot be written is an `Io` error before any trainer starts.
    pub fn trace_to(self, file: impl Into<PathBuf>) -> Self {
        self.with(|settings| settings.trace = Some(file.into()))
    }

    /// Ends the run as `NotFinite` at the first NaN or infinity that a worker hands to a table or a
    /// reduction.
    pub fn check_finite(self, on: bool) -> Self {
        self.with(|settings| settings.checks_finite = on)
    }

    /// The number of workers that a run has.
    pub fn world_size(&self) -> usize {
        self.settings.workers
    }

    /// Runs `trainer` once per worker, and waits for all of them. The trainer may borrow.
    ///
    /// # Errors
    /// The first thing that went wrong: a bad setting, a trainer's error or panic, a mismatch or a
    /// deadlock; [`ErrorKind`](crate::ErrorKind) lists them all. The other workers are cancelled at
    /// their next `await`.
    pub fn run<T, F>(&self, trainer: F) -> Result<Run<T>>
    where
        F: AsyncFn(Worker) -> Result<T> + Sync,
        T: Send,
    {
        Trial::run(&self.settings, &trainer, E::launch)?.into_run()
    }
}

impl Cluster<Threads> {
    /// `workers` workers on threads of this process, at full speed.
    pub fn threads(workers: usize) -> Self {
        Self::new(workers)
    }

    /// The number of threads that the workers are spread over. Default: the cores available.
    ///
    /// Workers that share a thread take turns at their `await`s.
    pub fn thread_count(self, threads: usize) -> Self {
        self.with(|settings| settings.threads = Some(threads))
    }
}
