//! One process's part in a run under MPI, from its start to the output of all.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use super::commands::Command;
use super::frame::ProcessReport;
use super::process::Process;
use super::router::Router;
use super::session::Session;
use crate::engine::spawn::{join, spawn};
use crate::engine::storage::Storage;
use crate::engine::task::Trainer;
use crate::engine::threads::ThreadHost;
use crate::engine::verdict::{Cause, RunOutput};
use crate::error::{Error, Result};
use crate::protocol::Host;
use crate::settings::{Nanos, Settings};

thread_local! {
    static IS_TRAINER: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn run(settings: &Arc<Settings>, trainer: Trainer<'_>) -> Result<RunOutput> {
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

    let router = Arc::new(Router::new(process.rank, settings));
    let (storage, unusable) = match (process.rank == 0).then(|| Storage::open(settings)).transpose()
    {
        Ok(storage) => (storage.unwrap_or_default(), None),
        Err(error) => (Storage::default(), Some(error)),
    };
    let ranks = std::iter::once(process.rank..process.rank + 1);
    let storage = Arc::new(storage);
    let (host, mut assignments) =
        ThreadHost::new(settings, ranks, storage.clone(), Instant::now(), Some(router.clone()));
    let (progress, loans) = (&router.progress, router.loans.clone());
    let place = (process.rank, process.channels);
    progress.begin(Session::new(place, settings, host.clone(), progress.commands.clone(), loans));
    let fail = |error| host.fail(error);
    if let Some(error) = unusable {
        fail(error);
    }
    let reports = process.carry(router.clone());

    let worker = thread::scope(|scope| {
        let body = || {
            IS_TRAINER.set(true);
            host.run_workers(assignments.remove(0), trainer)
        };
        let thread = spawn(scope, "trainyard-worker".into(), body).map_err(fail);
        // Whether the run is deadlocked is for all processes to find out together.
        host.keep_time(|| {});
        thread.map(join).unwrap_or_default()
    });
    let (_, shards) = host.directory.close(&host);
    storage.close();
    let cause = host.verdict.take_cause();
    progress.command(Command::Report(Box::new(ProcessReport {
        cause: cause.clone(),
        worker,
        shards,
    })));
    progress.commands.wake_mpi_thread();
    let reports = reports.recv().map_err(|_| Error::other("the MPI thread has stopped"))?;
    Ok(combine(reports, cause, host.now()))
}

/// The first cause to reach rank 0 is in its report, so it comes first.
fn combine(mut reports: Vec<ProcessReport>, own: Option<Cause>, now: Nanos) -> RunOutput {
    let cause = match (reports.iter_mut().find_map(|report| report.cause.take()), own) {
        // The copy that never left this process still has its source.
        (Some(Cause::Error(first)), Some(Cause::Error(own)))
            if first.to_string() == own.to_string() =>
        {
            Some(Cause::Error(own))
        }
        (first, _) => first,
    };
    let mut output = RunOutput::default();
    for report in reports {
        output.workers.extend(report.worker);
        output.shards.extend(report.shards);
    }
    output.failure = cause.map(|cause| cause.into_error(&output.workers, now));
    output
}
