//! One run of a trainer, with all that it leaves, whether it succeeds or not.

use std::future;
use std::sync::Arc;

use parking_lot::Mutex;

use super::engines::Launcher;
use super::run::Run;
use crate::api::Worker;
use crate::diagnosis;
use crate::engine::{RunOutput, Trainer};
use crate::error::Result;
use crate::observe::{JournalEntry, Recorder, TraceFile};
use crate::settings::{Crash, Settings};

pub(super) struct Trial<T> {
    pub run: Result<Run<T>>,
    /// The calls that each worker made in its first incarnation.
    pub calls: Vec<u64>,
    /// The planned crashes that did not fire.
    pub unfired: Vec<Crash>,
    pub journal: Vec<JournalEntry>,
}

impl<T: Send> Trial<T> {
    /// Hides the trainer's types from `launch`, and gathers what the workers return.
    /// Fails only if the run cannot start.
    pub fn run(
        settings: &Arc<Settings>,
        trainer: &(impl AsyncFn(Worker) -> Result<T> + Sync),
        launch: Launcher,
    ) -> Result<Self> {
        let outputs = Self::no_outputs(settings)?;
        let trial = attempt(settings, launch, &|worker: Worker| {
            let output = &outputs[worker.rank()];
            Box::pin(async move {
                let value = trainer(worker).await?;
                *output.lock() = Some(value);
                Ok(())
            })
        })?;
        Ok(Self::with_outputs(trial, outputs, settings))
    }

    /// A place for each worker's output, once the number of workers is known to make sense.
    fn no_outputs(settings: &Settings) -> Result<Vec<Mutex<Option<T>>>> {
        settings.check()?;
        Ok((0..settings.workers).map(|_| Mutex::new(None)).collect())
    }

    fn with_outputs(trial: Trial<()>, outputs: Vec<Mutex<Option<T>>>, settings: &Settings) -> Self {
        let Trial { run, calls, unfired, journal } = trial;
        let outputs = outputs.into_iter().filter_map(Mutex::into_inner).collect();
        let run = run.map(|run| run.with_outputs(outputs, settings.process));
        Trial { run, calls, unfired, journal }
    }

    /// The run, unless it missed a planned crash.
    pub fn into_run(self) -> Result<Run<T>> {
        let run = self.run?;
        self.unfired
            .first()
            .map_or(Ok(run), |crash| Err(diagnosis::never_fired(crash, self.calls[crash.rank])))
    }
}

/// The part of a run that is the same for every trainer, and so is compiled once.
fn attempt(settings: &Arc<Settings>, launch: Launcher, trainer: Trainer<'_>) -> Result<Trial<()>> {
    let trace = settings.trace.as_deref().filter(|_| settings.process.unwrap_or(0) == 0);
    match trace.map(TraceFile::open).transpose() {
        Ok(trace) => Ok(conclude(launch(settings, trainer)?, trace)),
        Err(refusal) if settings.process.is_none() => Err(refusal),
        // The other processes hear of a path that rank 0 cannot write through its worker's failure.
        Err(refusal) => {
            let output = launch(settings, &|_| Box::pin(future::ready(Err(refusal.clone()))))?;
            Ok(conclude(output, None))
        }
    }
}

fn conclude(output: RunOutput, trace: Option<TraceFile>) -> Trial<()> {
    let RunOutput { result, mut workers, tables, shards, links, journal } = output;
    let series = Recorder::merge(
        workers.iter_mut().map(|worker| std::mem::take(&mut worker.observed.series)),
    );
    let spans = || workers.iter().map(|worker| &worker.observed.spans[..]).collect::<Vec<_>>();
    let traced = trace.map_or(Ok(()), |trace| trace.write(&spans(), &shards, &links, &series));
    if let Some(warning) = workers.iter().find_map(|worker| worker.unscaled.as_ref()) {
        tracing::warn!(target: "trainyard", "{warning}");
    }
    match (&result, &traced) {
        (Ok(()), _) => {
            let statuses: Vec<_> = workers.iter().map(|worker| &worker.status).collect();
            diagnosis::unreceived(&statuses)
                .inspect(|warning| tracing::warn!(target: "trainyard", "{warning}"));
        }
        (Err(_), Err(also)) => tracing::warn!(target: "trainyard", "{also}"),
        (Err(_), Ok(())) => {}
    }
    Trial {
        calls: workers.iter().map(|worker| worker.calls).collect(),
        unfired: workers.iter().flat_map(|worker| worker.unfired.clone()).collect(),
        run: result.and(traced).map(|()| {
            let observed = workers.into_iter().map(|worker| worker.observed).collect();
            Run::new(observed, tables, links, series)
        }),
        journal,
    }
}
