//! The workers that C code drives, and the runs that serve them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{env, io};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use parking_lot::{Condvar, Mutex};
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;

use super::Result;
use super::boundary::guard;
use crate::{Cluster, Engine, Table, Worker};

/// What cannot leave the trainer's thread.
pub struct Served {
    pub worker: Worker,
    pub tables: Vec<Table<f32>>,
}

type Job = Box<dyn FnOnce(&mut Served) -> LocalBoxFuture<'_, ()> + Send>;
type Queues = Vec<Mutex<Option<UnboundedReceiver<Job>>>>;
type Runner = dyn Fn(Option<PathBuf>, Queues) -> crate::Result<()> + Send + Sync;

pub struct World {
    pub size: usize,
    /// How many shards a table has: one in each process.
    pub shards: usize,
    /// The rank of this process's first worker.
    pub first_rank: usize,
    runner: Arc<Runner>,
    state: Mutex<State>,
}

struct State {
    /// For each worker of this process, its line to the present run, until it takes it.
    lines: Vec<Option<Line>>,
    has_left: Vec<bool>,
    checkpoint_dir: Option<PathBuf>,
}

impl World {
    pub fn threads(workers: usize) -> Result<Arc<World>> {
        if !cfg!(feature = "mpi") {
            refuse_mpi_launcher()?;
        }
        Ok(World::new(Cluster::threads(workers), 0, workers))
    }

    /// The world in which this process is one worker.
    pub fn of_process() -> Result<Arc<World>> {
        #[cfg(feature = "mpi")]
        return Ok(Cluster::mpi().map(|cluster| World::new(cluster.clone(), cluster.rank(), 1))?);
        #[cfg(not(feature = "mpi"))]
        World::threads(1)
    }

    fn new(cluster: Cluster<impl Engine>, first_rank: usize, local_workers: usize) -> Arc<World> {
        let size = cluster.world_size();
        let runner = Arc::new(move |dir: Option<PathBuf>, queues: Queues| {
            let cluster = dir.into_iter().fold(cluster.clone(), Cluster::checkpoint_dir);
            let trainer = async |worker: Worker| {
                let queue = queues[worker.rank() - first_rank].lock().take();
                let mut jobs = queue.expect("without planned crashes a trainer starts once");
                let mut served = Served { worker, tables: Vec::new() };
                while let Some(job) = jobs.next().await {
                    job(&mut served).await;
                }
                Ok(())
            };
            cluster.run(trainer).map(drop)
        });
        let state = Mutex::new(State {
            lines: vec![None; local_workers],
            has_left: vec![false; local_workers],
            checkpoint_dir: None,
        });
        Arc::new(World { size, shards: size / local_workers, first_rank, runner, state })
    }

    /// The worker's line to the present run. The first worker to ask starts that run.
    pub fn join(&self, rank: usize, checkpoint_dir: Option<&Path>) -> Result<Line> {
        let (mut state, index) = (self.state.lock(), rank - self.first_rank);
        // A worker that has had its line has also seen that run end, so this is a new one.
        if state.lines[index].is_none() {
            state.checkpoint_dir = checkpoint_dir.map(Path::to_owned);
            self.start(&mut state)?;
        }
        if state.checkpoint_dir.as_deref() != checkpoint_dir {
            let others = &state.checkpoint_dir;
            let why = format!("is {checkpoint_dir:?} on rank {rank} and {others:?} on another");
            return Err(format!("trainyard_checkpoint_dir {why}").into());
        }
        Ok(state.lines[index].take().ok_or("this worker has returned")?)
    }

    /// From now on the worker returns at once from every run, so that nobody waits for it
    /// unnoticed.
    pub fn leave(&self, rank: usize) {
        let (mut state, index) = (self.state.lock(), rank - self.first_rank);
        state.has_left[index] = true;
        state.lines[index] = None;
    }

    fn start(&self, state: &mut State) -> Result {
        let channel = |(jobs, queue)| (jobs, Mutex::new(Some(queue)));
        let (senders, queues): (Vec<_>, Queues) =
            state.lines.iter().map(|_| channel(unbounded())).unzip();
        let (runner, dir) = (self.runner.clone(), state.checkpoint_dir.clone());
        let run = move || {
            let _log = tracing::subscriber::set_default(warnings_to_stderr());
            // The C threads may be busy for long, so the failure does not wait for their next call.
            guard("the run failed", || Ok(runner(dir, queues)?));
        };
        let thread = thread::Builder::new().name("trainyard-run".into()).spawn(run)?;
        let thread = Arc::new(Mutex::new(Some(thread)));
        let line = |(jobs, left): (_, &bool)| (!left).then(|| Line { jobs, run: thread.clone() });
        state.lines = senders.into_iter().zip(&state.has_left).map(line).collect();
        Ok(())
    }
}

/// One worker's connection to its trainer, which returns when the last clone is gone.
#[derive(Clone)]
pub struct Line {
    jobs: UnboundedSender<Job>,
    run: Arc<Mutex<Option<JoinHandle<()>>>>,
}

impl Line {
    /// Has the trainer do `work`, and waits for the result.
    pub fn ask<T: Send + 'static>(
        self,
        work: impl AsyncFnOnce(&mut Served) -> crate::Result<T> + Send + 'static,
    ) -> Result<T> {
        // A channel would leave a handle of C's main thread behind, which valgrind takes for a
        // leak.
        let slot = Arc::new((Mutex::new(None), Condvar::new()));
        let answer = slot.clone();
        let job: Job = Box::new(move |served| {
            Box::pin(async move {
                let result = work(served).await;
                *answer.0.lock() = Some(result);
                answer.1.notify_one();
            })
        });
        // Only a failed run drops a job. Its own thread then prints why, and ends the process.
        if self.jobs.unbounded_send(job).is_err() {
            self.close();
            return Err("another thread has ended the run".into());
        }
        let mut result = slot.0.lock();
        loop {
            match result.take() {
                Some(result) => return Ok(result?),
                None => slot.1.wait(&mut result),
            }
        }
    }

    /// Lets the trainer return, and waits until those of all workers have.
    pub fn close(self) {
        self.jobs.close_channel();
        // The lock is held meanwhile, so that the other workers wait too.
        let mut run = self.run.lock();
        if let Some(thread) = run.take() {
            let _ = thread.join();
        }
    }
}

/// Errors are left out: the one that ends a run is printed as the process exits.
fn warnings_to_stderr() -> impl tracing::Subscriber + Send + Sync {
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).without_time();
    tracing_subscriber::registry()
        .with(filter_fn(|event| *event.level() == Level::WARN))
        .with(lines.with_writer(io::stderr))
}

fn refuse_mpi_launcher() -> Result {
    let by_mpi = ["OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMIX_RANK"];
    let by_srun = "SLURM_STEP_NUM_TASKS";
    let sign = by_mpi.into_iter().find(|name| env::var_os(name).is_some());
    match sign.or(env::var_os(by_srun).filter(|tasks| tasks != "1").map(|_| by_srun)) {
        Some(name) => Err(format!(
            "an MPI launcher started this process ({name} is set), but the library was built \
             without MPI, so each copy would train alone; build it with `--features capi,mpi`"
        )
        .into()),
        None => Ok(()),
    }
}
