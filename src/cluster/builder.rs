//! The `Cluster` builder: the settings of a run, and the engines, as the types that it is generic over.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;

use super::run::Run;
use super::trial::Trial;
use crate::api::Worker;
use crate::engine::{RunOutput, Trainer};
use crate::error::Result;
use crate::settings::{Crash, FiniteCheck, Recovery, Settings};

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
    pub(super) settings: Arc<Settings>,
    launch: Launcher,
    engine: PhantomData<E>,
}

impl<E> Clone for Cluster<E> {
    fn clone(&self) -> Self {
        Cluster { settings: self.settings.clone(), launch: self.launch, engine: PhantomData }
    }
}

impl<E: Engine> Cluster<E> {
    pub(super) fn new(launch: Launcher, workers: usize) -> Self {
        let settings = Arc::new(Settings { workers, ..Settings::default() });
        Cluster { settings, launch, engine: PhantomData }
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.settings));
        self
    }

    /// Plans a crash, which drops the worker's trainer; [`recovery`](Self::recovery) says what
    /// follows. Call this once for each crash.
    ///
    /// A planned crash that never fires fails the run, so that a test cannot pass by missing its
    /// fault. Under MPI, any planned crash is `InvalidInput`.
    pub fn crash(self, crash: Crash) -> Self {
        self.with(|settings| settings.plan(crash))
    }

    /// What follows a crash, also in `explore` and `crash_everywhere`. Default: [`Recovery::Restart`].
    /// Under MPI it has no effect, since the launcher ends the job.
    pub fn recovery(self, recovery: Recovery) -> Self {
        let is_under_mpi = self.settings.process.is_some();
        if is_under_mpi { self } else { self.with(|settings| settings.recovery = recovery) }
    }

    /// Lets a checkpoint be resumed by another number of workers. The global state and the tables
    /// carry over, and all clocks start level.
    ///
    /// `load_checkpoint` then works if every stored `local` has the same bytes, as `()` does;
    /// otherwise use [`load_checkpoint_all`](Worker::load_checkpoint_all). A checkpoint that holds
    /// unreceived messages, an unfinished `Bsp` round or a table of a split world is a `Checkpoint` error.
    pub fn allow_resize(self, on: bool) -> Self {
        self.with(|settings| settings.allows_resize = on)
    }

    /// Lets a run that resumes a checkpoint open a table that is not stored there, while it leaves a
    /// stored one unopened. Without this, that is a `Checkpoint` error, since a table that was
    /// renamed would start afresh. The unopened table stays in later checkpoints.
    pub fn allow_new_tables(self, on: bool) -> Self {
        self.with(|settings| settings.allows_new_tables = on)
    }

    /// Lets a trainer under MPI take checkpoints without a [`checkpoint_dir`](Self::checkpoint_dir).
    /// Without this, that is a `Checkpoint` error, since no later job could resume from them.
    pub fn allow_unstored_checkpoints(self, on: bool) -> Self {
        self.with(|settings| settings.allows_unstored_checkpoints = on)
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

    /// With `true`, ends the run as `NotFinite` at the first NaN or infinity that a worker hands to a
    /// table or a reduction, or that a reduction or an update produces. With `false`, none does.
    ///
    /// The simulator's default lies between the two: it fails on a NaN that is added to a table, and on
    /// a NaN or an infinity that a reduction or an update makes out of finite numbers. The other
    /// engines check nothing by default.
    pub fn check_finite(self, on: bool) -> Self {
        let check = if on { FiniteCheck::All } else { FiniteCheck::Off };
        self.with(|settings| settings.finite_check = check)
    }

    /// Has the members of an `allreduce`, a `reduce_scatter`, a `reduce` or a `split` call it from
    /// the same line, or else the run ends with a `Mismatch` that shows the lines.
    /// [Named](Worker::named) calls are matched by their name alone.
    ///
    /// Without this, they may call it from different lines, as long as no two ranks reach the same
    /// lines in different orders.
    pub fn check_call_lines(self, on: bool) -> Self {
        self.with(|settings| settings.checks_call_lines = on)
    }

    /// Has a `send` end only when a receive has taken its message, as under NCCL, and as MPI may
    /// insist. Workers that each send before they receive are then a `Deadlock`.
    pub fn synchronous_sends(self, on: bool) -> Self {
        self.with(|settings| settings.synchronous_sends = on)
    }

    /// The same cluster, as a type that does not name its engine. It keeps every setting.
    ///
    /// ```
    /// use trainyard::{Cluster, Dynamic};
    ///
    /// fn cluster(engine: &str) -> Cluster<Dynamic> {
    ///     match engine {
    ///         "sim" => Cluster::simulated(4).seed(7).into_dynamic(),
    ///         _ => Cluster::threads(4).into_dynamic(),
    ///     }
    /// }
    /// assert_eq!(cluster("sim").run(async |w| Ok(w.processor_name()))?.outputs()[3], "sim-3");
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    pub fn into_dynamic(self) -> Cluster<Dynamic> {
        Cluster { settings: self.settings, launch: self.launch, engine: PhantomData }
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
        Trial::run(&self.settings, &trainer, self.launch)?.into_run()
    }
}

impl Cluster<Threads> {
    /// `workers` workers on threads of this process, at full speed.
    pub fn threads(workers: usize) -> Self {
        Self::new(crate::engine::threads::run, workers)
    }

    /// The number of threads that the workers are spread over. Default: the cores available.
    ///
    /// Workers that share a thread take turns at their `await`s.
    pub fn thread_count(self, threads: usize) -> Self {
        self.with(|settings| settings.threads = Some(threads))
    }
}

/// Where a [`Cluster`](crate::Cluster)'s workers run: on [`Threads`], in the [`Sim`]ulator or under
/// [`Mpi`], or on one of them that is chosen at run time ([`Dynamic`]). This trait is sealed.
pub trait Engine: Debug + Send + Sync + 'static + Sealed {}

/// It cannot be named outside the crate.
pub trait Sealed {}

/// The engine of [`Cluster::threads`](crate::Cluster::threads).
#[derive(Clone, Copy, Debug)]
pub struct Threads;

/// The engine of [`Cluster::simulated`](crate::Cluster::simulated).
#[derive(Clone, Copy, Debug)]
pub struct Sim;

/// The engine of `Cluster::mpi`, which needs the Cargo feature `mpi`.
#[derive(Clone, Copy, Debug)]
pub struct Mpi;

/// The engine of a cluster that is picked by a flag, from
/// [`Cluster::into_dynamic`](crate::Cluster::into_dynamic).
#[derive(Clone, Copy, Debug)]
pub struct Dynamic;

macro_rules! engines {
    ($($engine:ty),*) => {$(
        impl Sealed for $engine {}
        impl Engine for $engine {}
    )*};
}
engines!(Threads, Sim, Mpi, Dynamic);

/// An engine as a value: the function that makes one run.
pub(super) type Launcher = fn(&Arc<Settings>, Trainer<'_>) -> Result<RunOutput>;
