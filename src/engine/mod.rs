//! Where actors live and how messages travel.

mod agenda;
mod compute;
mod crew;
mod directory;
mod ending;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
mod server;
pub(crate) mod sim;
pub(crate) mod threads;

use std::sync::LazyLock;
use std::thread::{self, Scope, ScopedJoinHandle};

use crate::error::{Error, ErrorKind, Result};
use crate::observe::ShardTrack;
use crate::payload::Data;
use crate::protocol::Step;
use crate::settings::TableSpec;
use crate::worker::Summary;

/// As much as a main thread usually has, since trainers run on these threads.
const STACK_BYTES: usize = 8 << 20;

/// What is left of a run that has ended, well or badly.
#[derive(Debug)]
pub struct Remains {
    pub(crate) result: Result<()>,
    /// In rank order.
    pub(crate) workers: Vec<Summary>,
    /// Each table, with the values of its shards in order.
    pub(crate) tables: Vec<(TableSpec, Vec<Data>)>,
    pub(crate) shards: Vec<ShardTrack>,
    pub(crate) journal: Vec<Step>,
}

/// Starts a thread that logs and computes where its parent does.
pub(crate) fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: String,
    body: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    let pool = compute::POOL.get();
    let body = move || {
        compute::POOL.set(pool);
        body()
    };
    let builder = thread::Builder::new().name(name).stack_size(STACK_BYTES);
    builder
        .spawn_scoped(scope, move || tracing::dispatcher::with_default(&subscriber, body))
        .map_err(|error| Error::new(ErrorKind::Limit, format!("cannot start a thread: {error}")))
}

/// Trainers' panics are caught where they happen, so one that gets here is the library's own.
pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(crate) fn cores() -> usize {
    // Asking reads several files, which would be most of the time of a small run.
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}
