//! The engine with one worker in each MPI process.
//!
//! Each process is a small threads engine. Its [`node`] sends envelopes for other processes to the
//! [`process`]'s one MPI thread, where a [`session`] carries them and agrees on the run's end.

mod exchange;
mod frame;
mod node;
mod post;
mod process;
mod quiet;
mod session;

use std::cell::Cell;
use std::sync::{Arc, Weak, mpsc};
use std::thread;

use self::frame::Report;
use self::node::Node;
pub(crate) use self::process::Process;
use self::session::Order;
use super::directory::mailboxes;
use super::ending::Cause;
use super::{Remains, join, spawn};
use crate::collective::Coordinator;
use crate::error::{Error, Result};
use crate::protocol::Transport;
use crate::settings::Settings;
use crate::worker::Trainer;

thread_local! {
    static IS_TRAINER: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn run(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<Remains> {
    if let Some(crash) = settings.crashes.values().flatten().next() {
        let why = "planned crashes are for threads and the simulator; under MPI, use checkpoint_dir and kill a process";
        return Err(Error::invalid(format!("{crash:?}: {why}")));
    }
    if IS_TRAINER.get() {
        return Err(Error::invalid(
            "a trainer under MPI cannot start another MPI run: a process makes one at a time",
        ));
    }
    let process = Process::get()?;
    let _turn = process.begin_run()?;

    let (orders, order_queue) = mpsc::channel();
    let (inlets, mailboxes) = mailboxes(1);
    let node = Arc::new_cyclic(|node: &Weak<Node>| {
        Node::new(process.rank, settings, inlets, orders, node.clone())
    });
    let host = &node.host;
    if process.rank == 0 {
        Coordinator::new(settings)
            .map_or_else(|error| node.fail(error), |coordinator| host.directory.start(coordinator));
    }
    let reports = process.carry(node.clone(), order_queue);

    let summary = thread::scope(|scope| {
        let body = || {
            IS_TRAINER.set(true);
            host.run_crew(0, process.rank, mailboxes, trainer)
        };
        let crew = spawn(scope, "trainyard-worker".into(), body).map_err(|error| node.fail(error));
        // Whether the run is deadlocked is for all processes to find out together.
        host.keep_time(|| {});
        crew.map(join).unwrap_or_default()
    });
    let (_, shards) = host.directory.close();
    node.order(Order::Report(Box::new(Report {
        cause: host.ending.take_cause(),
        summary,
        shards,
    })));
    let reports = reports.recv().map_err(|_| Error::other("the MPI thread has stopped"))?;
    // A shard may have been created since, by an envelope that was on its way.
    host.directory.close();
    Ok(combine(reports, process.rank))
}

/// The first cause to reach rank 0 is in its report, so it comes first.
fn combine(mut reports: Vec<Report>, rank: usize) -> Remains {
    let own = reports[rank].cause.clone();
    let cause = match (reports.iter_mut().find_map(|report| report.cause.take()), own) {
        // The copy that never left this process still has its source.
        (Some(Cause::Error(first)), Some(Cause::Error(own)))
            if first.to_string() == own.to_string() =>
        {
            Some(Cause::Error(own))
        }
        (first, _) => first,
    };
    let (workers, shards): (Vec<_>, Vec<_>) =
        reports.into_iter().map(|report| (report.summary, report.shards)).unzip();
    let workers: Vec<_> = workers.into_iter().flatten().collect();
    let result = cause.map_or(Ok(()), |cause| Err(cause.worded(&workers)));
    Remains {
        result,
        workers,
        tables: Vec::new(),
        shards: shards.into_iter().flatten().collect(),
        journal: Vec::new(),
    }
}
