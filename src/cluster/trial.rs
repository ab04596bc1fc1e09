//! One run of a trainer, with all that it leaves, whether it succeeds or not.

use std::collections::BTreeMap;
use std::future;
use std::sync::Arc;

use parking_lot::Mutex;

use super::builder::Launcher;
use super::run::Run;
use crate::api::Worker;
use crate::diagnosis;
use crate::engine::{RunOutput, Trainer};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{JournalEntry, Recorder, TraceFile};
use crate::protocol::Signature;
use crate::settings::{Crash, Fault, Settings};
use crate::worker::WorkerReport;

pub(super) struct Trial<T> {
    pub settings: Arc<Settings>,
    pub run: Result<Run<T>>,
    /// The calls that each worker made in its first incarnation.
    pub calls: Vec<u64>,
    /// The planned faults that it did not test.
    pub missed: Vec<Missed>,
    /// By rank, the call at which a planned crash fired last.
    pub crashed_at: BTreeMap<usize, Signature>,
    pub journal: Vec<JournalEntry>,
    pub faults: Vec<Fault>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Missed {
    Crash(Crash),
    /// By its place in the settings.
    Outage(usize),
}

impl Missed {
    /// `calls` are as in a `Trial`.
    pub fn error(&self, settings: &Settings, calls: &[u64]) -> Error {
        match self {
            Missed::Crash(crash) => diagnosis::never_fired(crash, calls[crash.rank])
                .diagnosed(|data| data.unfired = Some((crash.clone(), calls[crash.rank]))),
            Missed::Outage(index) => diagnosis::never_met(&settings.outages[*index])
                .diagnosed(|data| data.unmet_outage = Some(*index)),
        }
    }
}

impl<T: Send> Trial<T> {
    /// Hides the trainer's types from `launch`, and gathers what the workers return.
    /// Fails only if the run cannot start.
    pub fn run(
        settings: &Arc<Settings>,
        trainer: &(impl AsyncFn(Worker) -> Result<T> + Sync),
        launch: Launcher,
    ) -> Result<Self> {
        settings.check()?;
        let outputs = Vec::from_iter((0..settings.workers).map(|_| Mutex::new(None)));
        let trial = attempt(settings, launch, &|worker: Worker| {
            let output = &outputs[worker.rank()];
            Box::pin(async move {
                let value = trainer(worker).await?;
                *output.lock() = Some(value);
                Ok(())
            })
        })?;
        let Trial { settings, run, calls, missed, crashed_at, journal, faults } = trial;
        let run = run.map(|run| run.with_outputs(|rank| outputs[rank].lock().take()));
        Ok(Trial { settings, run, calls, missed, crashed_at, journal, faults })
    }

    /// The run, unless it missed a planned fault.
    pub fn into_run(self) -> Result<Run<T>> {
        let run = self.run?;
        self.missed.first().map_or(Ok(run), |missed| Err(missed.error(&self.settings, &self.calls)))
    }
}

/// The part of a run that is the same for every trainer, and so is compiled once.
fn attempt(settings: &Arc<Settings>, launch: Launcher, trainer: Trainer<'_>) -> Result<Trial<()>> {
    let trace = settings.trace.as_deref().filter(|_| settings.process.unwrap_or(0) == 0);
    match trace.map(TraceFile::open).transpose() {
        Ok(trace) => Ok(conclude(settings, launch(settings, trainer)?, trace)),
        Err(refusal) if settings.process.is_none() => Err(refusal),
        // The other processes hear of a path that rank 0 cannot write through its worker's failure.
        Err(refusal) => {
            let output = launch(settings, &|_| Box::pin(future::ready(Err(refusal.clone()))))?;
            Ok(conclude(settings, output, None))
        }
    }
}

fn conclude(settings: &Arc<Settings>, output: RunOutput, trace: Option<TraceFile>) -> Trial<()> {
    let RunOutput { failure, mut workers, departed, tables, shards, links, journal, .. } = output;
    let result = failure.map_or(Ok(()), |error| Err(with_hint(error, &workers)));
    let ranks = workers.len();
    workers.extend(departed);
    let recorded = workers.iter_mut().map(|worker| std::mem::take(&mut worker.observed.series));
    let series = Recorder::merge(recorded);
    let spans = || workers.iter().map(|worker| &worker.observed.spans[..]).collect::<Vec<_>>();
    let traced = trace.map_or(Ok(()), |trace| trace.write(&spans(), &shards, &links, &series));
    let warning = match (&result, &traced) {
        (Ok(()), _) => {
            let statuses: Vec<_> = workers[..ranks].iter().map(|worker| &worker.status).collect();
            // Under MPI every process has all reports.
            diagnosis::unreceived(&statuses).filter(|_| settings.process.unwrap_or(0) == 0)
        }
        (Err(_), traced) => traced.as_ref().err().map(Error::to_string),
    };
    if let Some(warning) = warning {
        settings.warnings.give(warning);
    }
    let mut calls = vec![0; settings.workers];
    let mut crashed_at = BTreeMap::new();
    for worker in &mut workers {
        calls[worker.place] = worker.calls;
        crashed_at.extend(worker.crashed_at.take().map(|call| (worker.place, *call)));
    }
    let unfired = workers.iter().flat_map(|worker| &worker.unfired).cloned().map(Missed::Crash);
    let unmet = output.unmet_outages.into_iter().map(Missed::Outage);
    let missed = unfired.chain(unmet).collect();
    let is_under_mpi = settings.process.is_some();
    let left = (tables, links, series);
    let run = result.and(traced).map(|()| Run::new(workers, ranks, left, is_under_mpi));
    let settings = settings.clone();
    Trial { settings, run, calls, missed, crashed_at, journal, faults: output.faults }
}

/// A replayed trainer that talks to others only after a load fails in one of many ways.
fn with_hint(error: Error, workers: &[WorkerReport]) -> Error {
    let resumed =
        workers.iter().find_map(|worker| Some((worker.place, worker.call_after_resume.as_ref()?)));
    match (error.kind(), resumed) {
        (ErrorKind::Mismatch | ErrorKind::Deadlock, Some((rank, call))) => {
            diagnosis::after_resume(error, rank, call)
        }
        _ => error,
    }
}
