//! Starting and joining the threads of a run.

use std::thread::{self, Scope, ScopedJoinHandle};

use super::compute::{self, STACK_BYTES};
use crate::error::{Error, ErrorKind, Result};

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
        tracing::dispatcher::with_default(&subscriber, body)
    };
    let builder = thread::Builder::new().name(name).stack_size(STACK_BYTES);
    builder.spawn_scoped(scope, body).map_err(refused)
}

/// Starts a thread that logs where its parent does, and that nobody joins.
pub(crate) fn spawn_detached(body: impl FnOnce() + Send + 'static) -> Result<()> {
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    let body = move || tracing::dispatcher::with_default(&subscriber, body);
    thread::Builder::new().name("trainyard-transfer".into()).spawn(body).map(drop).map_err(refused)
}

fn refused(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Limit, format!("cannot start a thread: {error}"))
}

/// Trainers' panics are caught where they happen, so one that gets here is the library's own.
pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
