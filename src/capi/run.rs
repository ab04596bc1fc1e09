//! A run whose trainers make the calls that C threads send them.

use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{mem, process};

use anyhow::{Result, bail, ensure};
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use parking_lot::{Condvar, Mutex};

use super::or_exit;
use crate::{Cluster, Dynamic, Table, Worker};

/// Why the child of a `fork` cannot use its parent's run: it has none of the run's threads.
pub const FORKED: &str = "this process is the child of a fork, and only its parent is a worker; \
                          a child may ask for the rank and the size, but cannot communicate";

/// A trainer's handles. They cannot leave its thread, so requests go to them.
pub struct Handles {
    pub worker: Worker,
    pub tables: Vec<Table<f32>>,
}

type TrainerJob = Box<dyn FnOnce(&mut Handles) -> LocalBoxFuture<'_, ()> + Send>;

/// Starts a run on a new thread, and returns a connection to each of this process's `workers`
/// trainers, whose ranks begin at `first_rank`.
pub fn start(
    cluster: &Cluster<Dynamic>,
    first_rank: usize,
    workers: usize,
    checkpoint_dir: Option<&Path>,
) -> Result<Vec<Connection>> {
    // Rabit's programs take checkpoints whether or not they are stored, so that only gets a warning.
    let cluster = match checkpoint_dir {
        Some(dir) => cluster.clone().checkpoint_dir(dir),
        None => cluster.clone().allow_unstored_checkpoints(true),
    };
    let (senders, queues): (Vec<_>, Vec<_>) = (0..workers).map(|_| unbounded()).unzip();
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
