//! What a finished run gives back.

use std::time::Duration;

use ndarray::ArcArray2;

use crate::diagnosis;
use crate::engine::Remains;
use crate::error::{Error, Result};
use crate::number::Number;
use crate::observe::{Point, Recorder, Series, WorkerStats};
use crate::payload::Data;
use crate::settings::TableSpec;

/// The results of a run in which every worker returned a `T`.
#[derive(Debug)]
pub struct Run<T> {
    outputs: Vec<T>,
    elapsed: Duration,
    tables: Vec<(TableSpec, Vec<Data>)>,
    series: Series,
    workers: Vec<WorkerStats>,
}

impl<T> Run<T> {
    pub(super) fn new(remains: Remains, outputs: impl Iterator<Item = Option<T>>) -> Result<Self> {
        let Remains { result, workers, tables } = remains;
        result?;
        if let Some(unfired) = workers.iter().find_map(|worker| worker.unfired.clone()) {
            return Err(unfired);
        }
        if let Some(warning) =
            diagnosis::unreceived(&workers.iter().map(|worker| &worker.status).collect::<Vec<_>>())
        {
            tracing::warn!(target: "trainyard", "{warning}");
        }
        let elapsed =
            Duration::from_nanos(workers.iter().map(|worker| worker.end).max().unwrap_or(0));
        let (workers, series): (_, Vec<_>) =
            workers.into_iter().map(|w| (w.stats, w.series)).unzip();
        let series = Recorder::merge(series.into_iter());
        Ok(Run { outputs: outputs.flatten().collect(), elapsed, tables, series, workers })
    }

    /// What the workers returned, in rank order.
    pub fn outputs(&self) -> &[T] {
        &self.outputs
    }

    /// [`outputs`](Self::outputs), by value.
    pub fn into_outputs(self) -> Vec<T> {
        self.outputs
    }

    /// What `rank` returned, or `None` if that rank is not in this process.
    pub fn output(&self, rank: usize) -> Option<&T> {
        self.outputs.get(rank)
    }

    /// When the last worker had returned and all that it sent had arrived: simulated time in the
    /// simulator, wall time elsewhere.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// A table's final values.
    ///
    /// # Errors
    /// `InvalidInput` unless exactly one table has this name, or if it holds another type than `E`.
    pub fn table<E: Number>(&self, name: &str) -> Result<ArcArray2<E>> {
        let names = self.tables.iter().map(|(spec, _)| &*spec.name);
        let mut found = self.tables.iter().filter(|(spec, _)| &*spec.name == name);
        let (spec, shards) = found.next().ok_or_else(|| unknown("table", name, names))?;
        if found.next().is_some() {
            return Err(Error::invalid(format!(
                "several worlds have a table named {name:?}; get it in the trainer"
            )));
        }
        if spec.dtype != E::DTYPE {
            return Err(Error::invalid(format!(
                "table {name:?} holds {}, not {}",
                spec.dtype,
                E::DTYPE
            )));
        }
        Ok(Data::join(shards).into_array(spec.shape()))
    }

    /// The points that all workers recorded under this name, in time order.
    ///
    /// # Errors
    /// `InvalidInput` if none did.
    pub fn series(&self, name: &str) -> Result<&[Point]> {
        let points = self.series.get(name).map(Vec::as_slice);
        points.ok_or_else(|| unknown("series", name, self.series.keys().map(String::as_str)))
    }

    /// Each worker's totals, in rank order.
    pub fn workers(&self) -> &[WorkerStats] {
        &self.workers
    }
}

fn unknown<'a>(what: &str, name: &str, mut known: impl Iterator<Item = &'a str>) -> Error {
    let listed: Vec<_> = known.by_ref().take(10).map(|name| format!("{name:?}")).collect();
    let more = if known.next().is_some() { " and more" } else { "" };
    let list = if listed.is_empty() { "none".to_owned() } else { listed.join(", ") };
    Error::invalid(format!("there is no {what} named {name:?}; the run has {list}{more}"))
}
