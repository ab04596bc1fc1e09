//! What a finished run gives back.

use std::time::Duration;

use ndarray::ArcArray2;

use crate::error::{Error, Result};
use crate::network::LinkUsage;
use crate::number::Number;
use crate::observe::{Point, Series, Span, WorkerStats};
use crate::payload::Data;
use crate::protocol::TableValues;
use crate::worker::WorkerReport;

/// The results of a run in which every worker returned a `T`.
///
/// ```
/// let run = trainyard::Cluster::threads(2).run(async |w| {
///     w.record("loss", 0, 0.5);
///     Ok(10 * w.rank())
/// })?;
/// assert_eq!(run.outputs(), [0, 10]);
/// assert_eq!(run.series("loss")?.len(), 2);
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Debug)]
pub struct Run<T> {
    outputs: Vec<T>,
    /// The rank that each output is from, in rising order.
    ranks: Vec<usize>,
    is_under_mpi: bool,
    elapsed: Duration,
    pub(super) tables: Vec<TableValues>,
    timeline: Vec<Span>,
    links: Vec<LinkUsage>,
    pub(super) series: Series,
    workers: Vec<WorkerStats>,
}

impl Run<()> {
    /// The first so many `workers` have a rank. The others left the job in an earlier attempt.
    pub(super) fn new(
        workers: Vec<WorkerReport>,
        ranks: usize,
        (tables, links, series): (Vec<TableValues>, Vec<LinkUsage>, Series),
        is_under_mpi: bool,
    ) -> Self {
        let returned = Vec::from_iter((0..ranks).filter(|&rank| workers[rank].has_returned));
        let end = returned.iter().map(|&rank| workers[rank].observed.end).max();
        let elapsed = Duration::from_nanos(end.unwrap_or(0));
        let observed =
            workers.into_iter().map(|worker| (worker.observed.stats, worker.observed.spans));
        let (mut workers, spans): (Vec<_>, Vec<_>) = observed.unzip();
        workers.truncate(ranks);
        let mut timeline: Vec<_> = spans.into_iter().flatten().collect();
        timeline.sort_by_key(|span| span.start);
        let (outputs, ranks) = (Vec::new(), returned);
        Run { outputs, ranks, is_under_mpi, elapsed, tables, timeline, links, series, workers }
    }

    /// `output` has none for a rank in another process.
    pub(super) fn with_outputs<T>(self, output: impl Fn(usize) -> Option<T>) -> Run<T> {
        let Run { ranks, is_under_mpi, elapsed, tables, timeline, links, series, workers, .. } =
            self;
        let (ranks, outputs) =
            ranks.into_iter().filter_map(|rank| Some((rank, output(rank)?))).unzip();
        Run { outputs, ranks, is_under_mpi, elapsed, tables, timeline, links, series, workers }
    }
}

impl<T> Run<T> {
    /// What the workers returned, in rank order. Under MPI, this process's alone. A worker
    /// that was lost and never rejoined has none.
    pub fn outputs(&self) -> &[T] {
        &self.outputs
    }

    /// [`outputs`](Self::outputs), by value.
    pub fn into_outputs(self) -> Vec<T> {
        self.outputs
    }

    /// What `rank` returned, or `None` if that rank is lost or not in this process. So
    /// `if let Some(model) = run.output(0)` suits every engine.
    pub fn output(&self, rank: usize) -> Option<&T> {
        self.outputs.get(self.ranks.binary_search(&rank).ok()?)
    }

    /// When the last worker had returned and all that it sent had arrived: simulated time in the
    /// simulator, wall time elsewhere.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// A table's final values.
    ///
    /// # Errors
    /// `InvalidInput` under MPI, where the shards are spread out: `get` the table in the trainer.
    /// Also unless exactly one table has this name, if it holds another type than `E`, or has keys.
    pub fn table<E: Number>(&self, name: &str) -> Result<ArcArray2<E>> {
        let refuse = |why: &str| Err(Error::invalid(why));
        if self.is_under_mpi {
            let why = "is spread over the processes; get it in the trainer";
            return refuse(&format!("under MPI, table {name:?} {why}"));
        }
        let found = Vec::from_iter(self.tables.iter().filter(|table| &*table.spec.name == name));
        match found[..] {
            [] => Err(unknown("table", name, self.tables.iter().map(|table| &*table.spec.name))),
            [TableValues { spec, .. }] if spec.has_keys => {
                refuse(&format!("table {name:?} has keys; read its entries in the trainer"))
            }
            [TableValues { spec, .. }] if spec.dtype != E::DTYPE => {
                refuse(&format!("table {name:?} holds {}, not {}", spec.dtype, E::DTYPE))
            }
            [TableValues { spec, cells, .. }] => Ok(Data::join(cells).into_array(spec.shape())),
            _ => refuse(&format!(
                "several worlds have a table named {name:?}; get it in the trainer"
            )),
        }
    }

    /// The points that all workers recorded under this name, in time order.
    ///
    /// # Errors
    /// `InvalidInput` if none did.
    pub fn series(&self, name: &str) -> Result<&[Point]> {
        let points = self.series.get(name).map(Vec::as_slice);
        points.ok_or_else(|| unknown("series", name, self.series_names()))
    }

    /// The names under which anything was recorded, in alphabetical order.
    pub fn series_names(&self) -> impl Iterator<Item = &str> {
        self.series.keys().map(String::as_str)
    }

    /// What each worker did when, in the order of the starts. Empty without
    /// [`keep_timeline`](crate::Cluster::keep_timeline) or [`trace_to`](crate::Cluster::trace_to).
    pub fn timeline(&self) -> &[Span] {
        &self.timeline
    }

    /// How busy each level of the network was, from the innermost out. Empty unless the run kept a
    /// [`timeline`](Self::timeline), in the simulator, on a network of nodes or sites.
    pub fn link_usage(&self) -> &[LinkUsage] {
        &self.links
    }

    /// Each worker's totals, in rank order.
    pub fn workers(&self) -> &[WorkerStats] {
        &self.workers
    }
}

fn unknown<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let known = crate::diagnosis::names(known);
    Error::invalid(format!("there is no {what} named {name:?}; the run has {known}"))
}
