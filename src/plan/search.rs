//! Picks the layouts that are worth simulating, simulates them, and ranks them.

use std::collections::HashSet;
use std::path::Path;

use serde::Serialize;

use super::choices::check_sizes;
use super::limits::{MAX_CLUSTERS, MAX_GPUS};
use super::simulation::BUDGET;
use super::traffic::{LayoutTraffic, Probe};
use super::trainer::Script;
use super::{Checkpointing, Fixed, Layout, Machines, Memory, Times, Workload, computing};
use crate::error::require;
use crate::{Result, Run};

/// This many layouts are simulated for each cluster.
const SHORTLIST: usize = 8;

/// What [`search`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Plan {
    /// The layouts that were simulated, on all clusters: the quickest first, and last any that do
    /// not fit.
    pub predictions: Vec<Prediction>,
    /// The number of layouts that keep the rules.
    pub possible: usize,
    /// The number of those that fit into memory.
    pub fitting: usize,
    /// There is one for each cluster on which nothing fits.
    pub shortfalls: Vec<Shortfall>,
}

/// What a layout is predicted to do. It serializes as a row of `trainyard plan --json`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// How the work is spread.
    #[serde(flatten)]
    pub layout: Layout,
    /// The model's size.
    pub parameters: usize,
    /// The time of a step.
    pub step_seconds: f64,
    /// The speed of all GPUs together.
    pub tokens_per_second: f64,
    /// Model FLOPs utilisation, which counts no recomputing, and counts attention as if it had no
    /// causal mask.
    pub peak_share: f64,
    /// Where a step goes.
    pub seconds: Times,
    /// The sum of `memory`.
    pub memory_bytes: u64,
    /// What the fullest GPU holds.
    pub memory: Memory,
    /// Whether a GPU has room for that.
    pub fits: bool,
    /// Whether it fits, and is within [`MARGIN`](Self::MARGIN) of the quickest layout.
    pub close_to_best: bool,
    /// The best interval between checkpoints, if the workload has crashes.
    #[serde(flatten)]
    pub checkpointing: Option<Checkpointing>,
    /// How long the workload's tokens take, with the time lost to checkpoints and crashes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub days: Option<f64>,
}

impl Prediction {
    /// The median error of a step's time, on measured runs that the fit did not see.
    pub const MEDIAN_ERROR: f64 = 0.033;
    /// The error that nine in ten of those runs stay within. Closer layouts are not told apart.
    pub const MARGIN: f64 = 0.11;

    fn new(job: &Workload, layout: Layout, seconds: Times) -> Self {
        // The simulator's clock counts nanoseconds.
        let step_seconds = seconds.total().max(1e-9);
        let tokens_per_second = job.batch as f64 * job.sequence as f64 / step_seconds;
        let flops = tokens_per_second * job.model.flops_per_token(job.sequence);
        let memory = Memory::of(job, &layout);
        let checkpointing = job.crashes.map(|crashes| crashes.best(step_seconds));
        let kept = checkpointing.map_or(1.0, |best| best.kept_share);
        Self {
            layout,
            parameters: job.model.parameters(),
            step_seconds,
            tokens_per_second,
            peak_share: flops / (layout.gpus as f64 * job.gpu.peak),
            seconds,
            memory_bytes: memory.total(),
            memory,
            fits: memory.fits(job),
            close_to_best: false,
            checkpointing,
            days: job.tokens.map(|tokens| tokens / (tokens_per_second * kept) / 86_400.0),
        }
    }

    /// Runs a step on every GPU with a timeline, and writes it to `trace` if that is given. `job` and
    /// `machines` are those of the search. A long step is cut short, so this also returns the number
    /// of micro-batches that it shows.
    ///
    /// # Errors
    /// It fails as [`search`] does, and with `Io` if the trace cannot be written.
    pub fn timeline(
        &self,
        job: &Workload,
        machines: &Machines,
        trace: Option<&Path>,
    ) -> Result<(Run<()>, usize)> {
        job.check()?;
        machines.check()?;
        let Layout { tensor, pipeline, interleave, micro_batch, .. } = self.layout;
        check_sizes([tensor, pipeline, interleave, micro_batch].map(Some))?;
        let layout = self.layout.place(job, machines)?;
        Script::new(layout, &mut Probe::new(job, machines))?.picture(trace)
    }
}

/// A cluster on which no layout fits, and what would.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shortfall {
    /// The size of the cluster.
    pub gpus: usize,
    /// The least memory that a GPU would need.
    pub needed_bytes: u64,
    /// Up to two layouts that fit: one on this cluster if nothing is fixed, and one on the first
    /// doubling of it that has any.
    pub remedies: Vec<Layout>,
}

/// Finds the quickest layouts of `job` that agree with `fixed`, on each of up to 64 `clusters`.
///
/// It estimates every layout that fits by formula, and simulates the best eight for each cluster. A
/// layout that is fixed in full is simulated even if it does not fit. `progress` is told the share
/// of the search that is done.
///
/// # Errors
/// `InvalidInput` if a setting is out of its range, if no layout suits one of the clusters, or if a
/// step would take over a year. `Limit` if a step has too many calls to simulate.
pub fn search(
    job: &Workload,
    clusters: &[Machines],
    fixed: Fixed,
    mut progress: impl FnMut(f64),
) -> Result<Plan> {
    job.check()?;
    require(clusters.len() <= MAX_CLUSTERS, || {
        format!("`gpus` has more than the limit of {MAX_CLUSTERS} sizes")
    })?;
    for machines in clusters {
        machines.check()?;
    }
    let mut plan = Plan::default();
    for (done, machines) in clusters.iter().enumerate() {
        let progress = |share| progress((done as f64 + share) / clusters.len() as f64);
        plan.add(Probe::new(job, machines), fixed, progress)?;
    }
    let all = &mut plan.predictions;
    all.sort_by(|a, b| b.fits.cmp(&a.fits).then(a.step_seconds.total_cmp(&b.step_seconds)));
    let bound = all.first().map_or(0.0, |best| best.step_seconds * (1.0 + Prediction::MARGIN));
    for prediction in all {
        prediction.close_to_best = prediction.fits && prediction.step_seconds <= bound;
    }
    Ok(plan)
}

impl Plan {
    fn add(&mut self, mut probe: Probe, fixed: Fixed, mut progress: impl FnMut(f64)) -> Result<()> {
        let Probe { job, machines, .. } = probe;
        let all = fixed.layouts(job, machines)?;
        let mut layouts = all.clone();
        layouts.retain(|layout| Memory::of(job, layout).fits(job));
        self.possible += all.len();
        self.fitting += layouts.len();
        if layouts.is_empty() {
            self.shortfalls.push(Shortfall::of(job, machines, fixed, &all));
            layouts.extend(all.into_iter().filter(|_| fixed.is_complete()));
        }

        let mut estimates = Vec::new();
        for layout in &layouts {
            let traffic = LayoutTraffic::of(layout, &mut probe)?;
            estimates.push((computing::estimate(job, machines, layout, &traffic), layout));
            progress(0.5 * estimates.len() as f64 / layouts.len() as f64);
        }
        estimates.sort_by(|a, b| a.0.total_cmp(&b.0));
        // The best of each shape come first, or the list would be one shape with eight micro-batches.
        let mut shapes = HashSet::new();
        let (best, variants): (Vec<_>, Vec<_>) = estimates.into_iter().partition(|(_, layout)| {
            shapes.insert((layout.tensor, layout.pipeline, layout.sharding))
        });
        for (done, (_, &layout)) in (1..=SHORTLIST).zip(best.into_iter().chain(variants)) {
            let seconds = Script::new(layout, &mut probe)?.times(BUDGET)?;
            self.predictions.push(Prediction::new(job, layout, seconds));
            progress(0.5 + 0.5 * done as f64 / SHORTLIST as f64);
        }
        Ok(())
    }
}

impl Shortfall {
    /// None of `layouts` fits.
    fn of(job: &Workload, machines: &Machines, fixed: Fixed, layouts: &[Layout]) -> Self {
        let bytes = |layout: &Layout| Memory::of(job, layout).total();
        let smallest = |fixed: Fixed, gpus| {
            let layouts = fixed.layouts(job, &Machines { gpus, ..machines.clone() }).ok()?;
            layouts.into_iter().min_by_key(bytes).filter(|layout| Memory::of(job, layout).fits(job))
        };
        let larger = |fixed| {
            let doubled = (1..).map(|doublings| machines.gpus << doublings);
            doubled.take_while(|&gpus| gpus <= MAX_GPUS).find_map(|gpus| smallest(fixed, gpus))
        };
        let open = Fixed::default();
        let mut remedies: Vec<_> =
            smallest(open, machines.gpus).into_iter().chain(larger(fixed)).collect();
        if remedies.is_empty() && fixed != open {
            remedies.extend(larger(open));
        }
        let needed_bytes = layouts.iter().map(bytes).min().unwrap_or(0);
        Self { gpus: machines.gpus, needed_bytes, remedies }
    }
}
