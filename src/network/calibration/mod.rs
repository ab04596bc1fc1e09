//! Fits a [`Network`] to the times of a benchmark, as `trainyard calibrate` does.
//!
//! ```
//! use std::time::Duration;
//! use trainyard::calibration::{self, Library, Measurement, Pattern};
//!
//! let times = [(1 << 10, 20), (1 << 20, 45), (1 << 30, 8000)].map(|(bytes, micros)| {
//!     Measurement::new(Pattern::Allreduce, 1, 8, bytes, Duration::from_micros(micros))
//! });
//! let fitted = calibration::fit(&times, Library::Nccl, 8)?;
//! assert_eq!(fitted.network.workers_per_node(), Some(8));
//! # trainyard::Result::<()>::Ok(())
//! ```

mod least_squares;
mod search;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::description::{Interior, Network};
use super::nodes::{MAX_MEASURED_WORKERS, Measured};
use crate::error::{Error, ErrorKind, Result, require};

pub use super::nodes::Library;
pub use super::traffic::Pattern;

/// This keeps the saved network below the size that `Network::load` takes.
const MAX_SIZES: usize = 100_000;
const MAX_TABLES: usize = 1_000;

/// One time that a benchmark measured.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pattern: Pattern,
    nodes: usize,
    workers_per_node: usize,
    bytes: u64,
    time: Duration,
}

impl Measurement {
    /// `pattern` took `time` for `bytes`, among so many workers in each of so many nodes. A
    /// message counts as one between nodes if there are several.
    pub fn new(
        pattern: Pattern,
        nodes: usize,
        workers_per_node: usize,
        bytes: u64,
        time: Duration,
    ) -> Self {
        Measurement { pattern, nodes, workers_per_node, bytes, time }
    }
}

/// What [`fit`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Calibration {
    /// It takes the measured times on the shapes that were measured, and the fitted formulas on all
    /// others, corrected by the tables on both sides where there are such.
    pub network: Network,
    /// The fitted figures, a line of words for each level.
    pub figures: Vec<String>,
    /// What the measurements did not tell, a sentence each.
    pub assumptions: Vec<String>,
    /// How far the formulas are from each table of measurements.
    pub tables: Vec<TableFit>,
}

/// How well the formulas fit one pattern on one shape of group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableFit {
    /// What was measured.
    pub pattern: Pattern,
    /// The nodes that took part.
    pub nodes: usize,
    /// The workers that took part in each.
    pub workers_per_node: usize,
    /// |formula / measurement − 1| for each size, from the smallest size up.
    pub errors: Vec<f64>,
}

/// Fits a network whose nodes hold `workers_per_node` workers. Of several times for one pattern,
/// shape and size, the median counts.
///
/// # Errors
/// `InvalidInput` if there is no measurement, or one has no time, fewer than two workers, or more in
/// a node than a node holds. `Limit` for over 1,000 tables or 100,000 sizes in all.
pub fn fit(
    measurements: &[Measurement],
    library: Library,
    workers_per_node: usize,
) -> Result<Calibration> {
    let tables = tabulate(measurements, workers_per_node)?;
    let (mut nodes, assumptions) = search::fit(&tables, library, workers_per_node);
    let fit_of = |table: &Measured| TableFit {
        pattern: table.pattern,
        nodes: table.nodes,
        workers_per_node: table.workers_per_node,
        errors: (table.us_by_bytes.iter())
            .map(|(&bytes, us)| (search::predict(&nodes, table, bytes) / us - 1.0).abs())
            .collect(),
    };
    let fits = tables.iter().map(fit_of).collect();
    let figures = search::describe(&nodes);
    nodes.measured = tables;
    nodes.measured.sort_by_key(Measured::key);
    let network = Network::of(Interior::Nodes(nodes));
    network.check()?;
    Ok(Calibration { network, figures, assumptions, tables: fits })
}

fn tabulate(measurements: &[Measurement], node_size: usize) -> Result<Vec<Measured>> {
    let mut times: BTreeMap<_, BTreeMap<u64, Vec<Duration>>> = BTreeMap::new();
    for &Measurement { pattern, nodes, workers_per_node: each, bytes, time } in measurements {
        let check = |holds, why: fmt::Arguments| {
            require(holds, || format!("the {pattern} on {nodes} × {each} workers {why}"))
        };
        let most = MAX_MEASURED_WORKERS;
        let is_group = (2..=most).contains(&nodes.saturating_mul(each));
        check(is_group, format_args!("cannot be fitted: it needs from 2 to {most} workers"))?;
        check(each <= node_size, format_args!("does not fit in nodes of {node_size}"))?;
        let is_meeting = pattern == Pattern::Meeting;
        check(!is_meeting, format_args!("cannot be fitted: time a small allreduce instead"))?;
        check(!time.is_zero(), format_args!("took no time for {bytes} bytes"))?;
        let shape = match pattern {
            Pattern::Message if nodes > 1 => (2, 1),
            Pattern::Message => (1, 2),
            _ => (nodes, each),
        };
        times.entry((shape, pattern)).or_default().entry(bytes).or_default().push(time);
    }
    require(!times.is_empty(), || "there are no measurements to fit".into())?;
    if times.len() > MAX_TABLES || times.values().map(BTreeMap::len).sum::<usize>() > MAX_SIZES {
        let why =
            format!("the limit for a fit is {MAX_TABLES} tables, and {MAX_SIZES} sizes in all");
        return Err(Error::new(ErrorKind::Limit, why));
    }
    let median = |(bytes, mut times): (u64, Vec<Duration>)| {
        times.sort_unstable();
        let middle = times[times.len() / 2].as_nanos() + times[(times.len() - 1) / 2].as_nanos();
        (bytes, middle as f64 / 2e3)
    };
    let tables = times.into_iter().map(|(((nodes, workers_per_node), pattern), sizes)| Measured {
        pattern,
        nodes,
        workers_per_node,
        us_by_bytes: sizes.into_iter().map(median).collect(),
    });
    Ok(tables.collect())
}
