//! A run on threads, from its start to its output.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use super::host::ThreadHost;
use crate::engine::attempts::{self, Attempt};
use crate::engine::compute::cores;
use crate::engine::spawn::{join, spawn};
use crate::engine::task::Trainer;
use crate::engine::verdict::{Cause, RunOutput};
use crate::error::Result;
use crate::protocol::Host;
use crate::settings::{Settings, share};

/// More threads than any machine has cores for, and fewer than break a process.
const MOST_THREADS: usize = 4096;

pub(crate) fn run(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<RunOutput> {
    let mut start = None;
    attempts::run(settings, |next| attempt(next, *start.get_or_insert_with(Instant::now), trainer))
}

fn attempt(
    Attempt { settings, storage, survivors, .. }: Attempt,
    start: Instant,
    trainer: Trainer<'_>,
) -> RunOutput {
    let threads = settings.threads.unwrap_or_else(cores).min(settings.workers).min(MOST_THREADS);
    let ranks = (0..threads).map(|thread| share(settings.workers, threads, thread));
    let (host, mut assignments) = ThreadHost::new(&settings, ranks, storage, start, None);
    let mut survivors = survivors.into_iter();
    for own in &mut assignments {
        own.survivors.extend(survivors.by_ref().take(own.workers.len()));
    }
    let workers: Vec<_> = thread::scope(|scope| {
        let start = |(index, assignment)| {
            let thread = spawn(scope, format!("trainyard-{index}"), || {
                host.run_workers(assignment, trainer)
            });
            thread.map_err(|error| host.end(Cause::Error(error))).ok()
        };
        let threads: Vec<_> = assignments.into_iter().enumerate().map_while(start).collect();
        host.keep_time(|| host.end(Cause::Deadlock(host.now())));
        threads.into_iter().flat_map(join).collect()
    });
    host.verdict.conclude(workers, &host.directory, &host)
}
