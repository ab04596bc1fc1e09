//! The engine that runs workers on threads, and sends messages straight to their mailboxes.

mod host;
mod pulse;
mod signal;

use std::sync::Arc;
use std::thread;

pub(super) use self::host::Host;
use super::directory::mailboxes;
use super::ending::Cause;
use super::{Remains, cores, join, spawn};
use crate::collective::Coordinator;
use crate::error::Result;
use crate::protocol::Transport;
use crate::settings::{Settings, share};
use crate::worker::Trainer;

/// More threads than any machine has cores for, and fewer than break a process.
const MOST_THREADS: usize = 4096;

pub(crate) fn run(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<Remains> {
    let coordinator = Coordinator::new(settings)?;
    let threads = settings.threads.unwrap_or_else(cores).min(settings.workers).min(MOST_THREADS);
    let (inlets, mailboxes) = mailboxes(settings.workers);
    let host = Arc::new_cyclic(|host: &std::sync::Weak<Host>| {
        Host::new(settings, 0, inlets, threads, host.clone())
    });
    host.directory.start(coordinator);
    let mut mailboxes = mailboxes.into_iter();
    let workers: Vec<_> = thread::scope(|scope| {
        let start = |index| {
            let ranks = share(settings.workers, threads, index);
            let own = mailboxes.by_ref().take(ranks.len()).collect();
            let host = &host;
            let body = move || host.run_crew(index, ranks.start, own, trainer);
            spawn(scope, format!("trainyard-{index}"), body).map_err(|error| host.fail(error)).ok()
        };
        let crews: Vec<_> = (0..threads).map_while(start).collect();
        host.keep_time(|| host.end(Cause::Deadlock(host.now())));
        crews.into_iter().flat_map(join).collect()
    });
    let (tables, shards) = host.directory.close();
    Ok(Remains {
        result: host.ending.result(&workers),
        workers,
        tables,
        shards,
        journal: Vec::new(),
    })
}
