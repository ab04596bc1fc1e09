//! The C workers of this process, who share one run at a time. Its trainers make the calls that the
//! C threads send them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{mem, process};

use anyhow::{Context, Result, bail, ensure};
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use parking_lot::{Condvar, Mutex};

use super::or_exit;
use crate::{Cluster, Dynamic, Table, Worker};

/// Why the child of a `fork` cannot use its parent's run: it has none of the run's threads.
const FORKED: &str = "this process is the child of a fork, and only its parent is a worker; \
                          a child may ask for the rank and the size, but cannot communicate";

pub struct LocalWorkers {
    /// The number of workers in all processes.
    pub size: usize,
    pub processes: usize,
    /// The rank of this process's first worker.
    pub first_rank: usize,
    process_id: u32,
    cluster: Cluster<Dynamic>,
    state: Mutex<PresentRun>,
}

/// The lists have an element for each worker of this process.
struct PresentRun {
    /// The connections to the present run that their workers have not yet taken.
    unclaimed: Vec<Option<Connection>>,
    has_returned: Vec<bool>,
    /// The directory with which the present run was started.
    checkpoint_dir: Option<PathBuf>,
}

impl LocalWorkers {
    /// The world whose workers are all threads of this process.
    pub fn of_threads(workers: usize) -> Arc<Self> {
        Self::new(Cluster::threads(workers).into_dynamic(), 0, workers)
    }

    /// The world in which this process is one worker.
    pub fn of_process() -> Result<Arc<Self>> {
        #[cfg(feature = "mpi")]
        return Ok(Cluster::mpi().map(|mpi| Self::new(mpi.clone().into_dynamic(), mpi.rank(), 1))?);
        #[cfg(not(feature = "mpi"))]
        Ok(Self::of_threads(1))
    }

    fn new(cluster: Cluster<Dynamic>, first_rank: usize, local_workers: usize) -> Arc<Self> {
        let size = cluster.world_size();
        let state = Mutex::new(PresentRun {
            unclaimed: vec![None; local_workers],
            has_returned: vec![false; local_workers],
            checkpoint_dir: None,
        });
        let processes = size / local_workers;
        Arc::new(Self { size, processes, first_rank, process_id: process::id(), cluster, state })
    }

    /// Whether this process is the child of a `fork`, and the world is its parent's.
    pub fn is_inherited(&self) -> bool {
        self.process_id != process::id()
    }

    /// The worker's connection to the present run. The first worker to ask starts that run.
    pub fn join(&self, rank: usize, checkpoint_dir: Option<&Path>) -> Result<Connection> {
        // A lone worker needs nobody, so a child can start a run of its own for it.
        ensure!(!self.is_inherited() || self.size == 1, FORKED);
        let mut state = self.state.lock();
        let index = rank - self.first_rank;
        // A worker asks once in each run. If it has taken its connection, that run is over.
        if state.unclaimed[index].is_none() {
            state.checkpoint_dir = checkpoint_dir.map(Path::to_owned);
            let connections = start(self, checkpoint_dir)?.into_iter().zip(&state.has_returned);
            state.unclaimed = connections.map(|(one, gone)| (!gone).then_some(one)).collect();
        }
        if state.checkpoint_dir.as_deref() != checkpoint_dir {
            let others = &state.checkpoint_dir;
            let why = format!("is {checkpoint_dir:?} on rank {rank} and {others:?} on another");
            bail!("trainyard_checkpoint_dir {why}");
        }
        state.unclaimed[index].take().context("this worker has returned")
    }

    /// Notes that the worker's C function has returned. Its trainer then returns at once from this
    /// run and every later one, so that a worker that waits for it gets an error and not a hang.
    pub fn leave(&self, rank: usize) {
        let mut state = self.state.lock();
        let index = rank - self.first_rank;
        state.has_returned[index] = true;
        state.unclaimed[index] = None;
    }
}

/// A trainer's handles. They cannot leave its thread, so requests go to them.
pub struct Handles {
    pub worker: Worker,
    pub tables: Vec<Table<f32>>,
}

type TrainerJob = Box<dyn FnOnce(&mut Handles) -> LocalBoxFuture<'_, ()> + Send>;

/// Starts a run on a new thread, and returns a connection to each of this process's trainers.
fn start(world: &LocalWorkers, checkpoint_dir: Option<&Path>) -> Result<Vec<Connection>> {
    let LocalWorkers { ref cluster, size, processes, first_rank, .. } = *world;
    // Rabit's programs take checkpoints whether or not they are stored, so that only gets a warning.
    let cluster = match checkpoint_dir {
        Some(dir) => cluster.clone().checkpoint_dir(dir),
        None => cluster.clone().allow_unstored_checkpoints(true),
    };
    let (senders, queues): (Vec<_>, Vec<_>) = (0..size / processes).map(|_| unbounded()).unzip();
    let queues: Vec<_> = queues.into_iter().map(|queue| Mutex::new(Some(queue))).collect();
    let run = move || {
        let trainer = async |worker: Worker| {
            let queue = queues[worker.rank() - first_rank].lock().take();
            serve(worker, queue.expect("without planned crashes a trainer starts once")).await;
            Ok(())
        };
        // The C threads may be busy for long, so the failure does not wait for their next call.
        or_exit("the run failed", || Ok(cluster.run(trainer).map(drop)?));
    };
    let thread = thread::Builder::new().name("trainyard-run".into()).spawn(run)?;
    let thread = Arc::new(Mutex::new(Some(thread)));
    let process_id = process::id();
    let connect = |requests| Connection { requests, thread: thread.clone(), process_id };
    Ok(senders.into_iter().map(connect).collect())
}

async fn serve(worker: Worker, mut requests: UnboundedReceiver<TrainerJob>) {
    let mut handles = Handles { worker, tables: Vec::new() };
    while let Some(request) = requests.next().await {
        request(&mut handles).await;
    }
}

/// The way to one trainer. The trainer returns when this is closed, or its last clone is dropped.
#[derive(Clone)]
pub struct Connection {
    requests: UnboundedSender<TrainerJob>,
    /// The thread that waits for the run, shared by the connections to all its trainers.
    thread: Arc<Mutex<Option<JoinHandle<()>>>>,
    /// The id of the process that has that thread.
    process_id: u32,
}

impl Connection {
    /// Has the trainer do `work`, and waits for the result.
    pub fn call<T: Send + 'static>(
        self,
        work: impl AsyncFnOnce(&mut Handles) -> crate::Result<T> + Send + 'static,
    ) -> Result<T> {
        ensure!(self.process_id == process::id(), FORKED);
        // Waiting on a channel of std would allocate a handle for C's main thread that is never
        // freed, which valgrind reports as a leak.
        let answer = Arc::new((Mutex::new(None), Condvar::new()));
        let (result, is_ready) = &*answer;
        let answer = answer.clone();
        let request: TrainerJob = Box::new(move |handles| {
            Box::pin(async move {
                let result = work(handles).await;
                *answer.0.lock() = Some(result);
                answer.1.notify_one();
            })
        });
        if self.requests.unbounded_send(request).is_err() {
            // If the run has failed, this waits for its thread to print why and end the process.
            self.close();
            bail!("another thread has ended the run");
        }
        // Only a failed run drops a request unanswered, and that ends the process.
        let mut result = result.lock();
        is_ready.wait_while(&mut result, |result| result.is_none());
        Ok(result.take().expect("the wait has ended")?)
    }

    /// Lets the trainer return, and waits until those of all workers have.
    pub fn close(self) {
        if self.process_id != process::id() {
            // The child of a `fork` leaves the run to its parent. Even dropping the connection
            // would try to wake a thread that the child does not have.
            return mem::forget(self);
        }
        self.requests.close_channel();
        // Only one worker can join the thread. The others wait for this lock meanwhile.
        let mut thread = self.thread.lock();
        if let Some(thread) = thread.take() {
            let _ = thread.join();
        }
    }
}
