//! The `Cluster` builder: the settings of a run, and the engine that it is for.

mod engines;
mod run;
mod simulated;

use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;

pub use self::engines::{Engine, Sim, Threads};
pub use self::run::Run;
use crate::engine::Remains;
use crate::error::Result;
use crate::settings::{Crash, Settings};
use crate::worker::{Trainer, Worker};

/// The settings of a run on the engine `E`. Cheap to clone.
///
/// Settings that make no sense are an error from [`run`](Self::run), never a panic.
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

    /// Plans a crash. The worker's trainer is dropped, started again from the top and replayed, while
    /// the others keep their state. Call this once for each crash.
    ///
    /// A planned crash that never fires fails the run, so that a test cannot pass by missing its fault.
    pub fn crash(self, crash: Crash) -> Self {
        self.with(|settings| settings.crashes.entry(crash.rank).or_default().push(crash))
    }

    /// Also keeps checkpoints in this directory, with all tables and unreceived messages, and resumes
    /// from the newest one there. One run at a time may use it.
    pub fn checkpoint_dir(self, dir: impl Into<PathBuf>) -> Self {
        self.with(|settings| settings.checkpoint_dir = Some(dir.into()))
    }

    /// The number of workers that a run has.
    pub fn world_size(&self) -> usize {
        self.settings.workers
    }

    /// Runs `trainer` once per worker, and waits for all of them. The trainer may borrow.
    ///
    /// # Errors
    /// The first thing that went wrong: a bad setting, a trainer's error or panic, a mismatch or a
    /// deadlock. The other workers are cancelled at their next `await`.
    pub fn run<T, F>(&self, trainer: F) -> Result<Run<T>>
    where
        F: AsyncFn(Worker) -> Result<T> + Sync,
        T: Send,
    {
        run_with(&self.settings, &trainer, |trainer| E::launch(&self.settings, trainer))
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

/// Hides the trainer's types from `launch`, and gathers what the workers return.
fn run_with<T: Send>(
    settings: &Settings,
    trainer: &(impl AsyncFn(Worker) -> Result<T> + Sync),
    launch: impl FnOnce(Trainer<'_>) -> Result<Remains>,
) -> Result<Run<T>> {
    settings.check()?;
    let outputs: Vec<_> = (0..settings.workers).map(|_| Mutex::new(None)).collect();
    let remains = launch(&|worker: Worker| {
        let output = &outputs[worker.rank()];
        async move {
            let value = trainer(worker).await?;
            *output.lock() = Some(value);
            Ok(())
        }
        .boxed_local()
    })?;
    Run::new(remains, outputs.into_iter().map(Mutex::into_inner))
}
