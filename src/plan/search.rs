//! Picks the layouts that are worth simulating, simulates them, and ranks them.

use std::collections::HashSet;

use serde::Serialize;

use super::limits::{MAX_CLUSTERS, MAX_GPUS};
use super::probe::Probe;
use super::{Fixed, Layout, Machines, Measured, Memory, Prediction, Workload, formula};
use crate::error::require;
use crate::{Error, Result};

/// This many layouts are simulated for each cluster.
const SHORTLIST: usize = 8;
/// Up to this share of a GPU's memory, a layout has all the headroom that the model's error needs.
const ROOMY: f64 = 0.8;

/// What [`search`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Plan {
    /// The layouts that were simulated, on all clusters. First come those that are close to the
    /// quickest, with the most headroom first, then the others by their time, and last any that do
    /// not fit.
    pub predictions: Vec<Prediction>,
    /// The number of layouts that keep the rules.
    pub possible: usize,
    /// The number of those that fit into memory.
    pub fitting: usize,
    /// The number of the others that fit under some frameworks, if the workload names none.
    pub depending: usize,
    /// There is one for each cluster on which nothing fits.
    pub shortfalls: Vec<Shortfall>,
}

/// A cluster on which no layout fits, and what would.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Shortfall {
    /// The size of the cluster.
    pub gpus: usize,
    /// The least memory that a GPU would need.
    pub needed_bytes: u64,
    /// The names of the frameworks under which a layout would fit, if the workload names none.
    pub frameworks: Vec<&'static str>,
    /// Up to two layouts that fit: one on this cluster if nothing is fixed, and one on the first
    /// doubling of it that has any.
    pub remedies: Vec<Layout>,
}

/// Finds the quickest layouts of `job` that agree with `fixed`, on each of up to 64 `clusters`.
///
/// It estimates every layout that fits by formula, and simulates the best eight for each cluster. A
/// layout that is fixed in full is simulated even if it does not fit. If the job has a measured step,
/// `fixed` is the layout of that step, and all others are searched. `progress` is told the share of
/// the search that is done.
///
/// # Errors
/// `InvalidInput` if a setting is out of its range, if no layout suits one of the clusters, or if a
/// step would take over a year. `Limit` if there are too many layouts, or too many calls in a step.
pub fn search(
    job: &Workload,
    clusters: &[Machines],
    mut fixed: Fixed,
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
    let mut level = None;
    if let Some(measured) = job.measured {
        level = Some(plan.add_measured(job, clusters, fixed, measured)?);
        fixed = Fixed::default();
    }
    for (done, machines) in clusters.iter().enumerate() {
        let progress = |share| progress((done as f64 + share) / clusters.len() as f64);
        plan.add(job, machines, fixed, level, progress)?;
    }

    let all = &mut plan.predictions;
    let fitting = all.iter().filter(|row| row.fits);
    let quickest = fitting.map(|row| row.step_seconds).fold(f64::INFINITY, f64::min);
    for row in all.iter_mut() {
        row.close_to_best = row.fits && is_close(row.step_seconds, quickest);
    }
    let rank = |row: &Prediction| rank(job, row.step_seconds, row.memory_bytes, row.close_to_best);
    all.sort_by_key(|row| (!row.fits, rank(row)));
    Ok(plan)
}

/// The seconds of a step and the memory of a layout that is fixed in full, by formula alone. This is
/// what [`search`] orders layouts by. It is quicker than that, and mostly within a few percent.
///
/// # Errors
/// `InvalidInput` if a setting is out of its range, or if `fixed` is no layout for these `machines`.
pub fn estimate(job: &Workload, machines: &Machines, fixed: Fixed) -> Result<(f64, Memory)> {
    job.check()?;
    machines.check()?;
    let layout = fixed.layout(job, machines)?;
    let seconds = formula::step_seconds(job, machines, &layout, &mut Probe::new(machines));
    Ok((seconds, Memory::of(job, &layout)))
}

fn is_close(seconds: f64, quickest: f64) -> bool {
    seconds <= quickest * (1.0 + Prediction::MARGIN)
}

/// What layouts are sorted by. The bits of a positive number sort as it does.
fn rank(job: &Workload, seconds: f64, bytes: u64, is_close: bool) -> (u64, u64) {
    let tightness = if is_close { bytes.max((ROOMY * job.gpu.memory) as u64) } else { u64::MAX };
    (tightness, seconds.to_bits())
}

impl Plan {
    /// Gives the factor by which the simulated times miss the measured one.
    fn add_measured(
        &mut self,
        job: &Workload,
        clusters: &[Machines],
        fixed: Fixed,
        Measured { gpus, step }: Measured,
    ) -> Result<f64> {
        let machines = clusters.iter().find(|machines| machines.gpus == gpus);
        let lack = || format!("`measured_step` is for {gpus} GPUs, which is not one of `gpus`");
        let machines = machines.ok_or_else(|| Error::invalid(lack()))?;
        require(fixed.missing(job).is_empty(), || {
            let missing = fixed.missing(job).join("`, `");
            format!("`measured_step` needs the layout that was measured; add `{missing}`")
        })?;
        let layout = fixed.layout(job, machines)?;
        let mut probe = Probe::new(machines);
        let predicted = Prediction::new(job, machines, layout, &mut probe, Some(1.0))?;
        let level = step.as_secs_f64() / predicted.step_seconds;
        let row = Prediction::new(job, machines, layout, &mut probe, Some(level))?;
        require(row.peak_share < 1.0, || {
            format!("`measured_step` is {step:?}, which is quicker than {gpus} GPUs at their peak")
        })?;
        self.predictions.push(Prediction { fits: true, measured: true, ..row });
        Ok(level)
    }

    fn add(
        &mut self,
        job: &Workload,
        machines: &Machines,
        fixed: Fixed,
        level: Option<f64>,
        mut progress: impl FnMut(f64),
    ) -> Result<()> {
        let all = fixed.layouts(job, machines)?;
        let mut layouts = Vec::new();
        let mut frameworks = HashSet::new();
        for layout in &all {
            let fitting = Memory::fitting(job, layout);
            if fitting.len() == job.frameworks().len() {
                layouts.push(*layout);
            } else if !fitting.is_empty() {
                self.depending += 1;
                frameworks.extend(fitting);
            }
        }
        self.possible += all.len();
        self.fitting += layouts.len();
        if layouts.is_empty() {
            let names = job.frameworks().iter().map(|framework| framework.name);
            let frameworks = names.filter(|name| frameworks.contains(name)).collect();
            self.shortfalls
                .push(Shortfall { frameworks, ..Shortfall::of(job, machines, fixed, &all) });
            layouts.extend(all.into_iter().filter(|_| fixed.is_complete()));
        }

        let mut probe = Probe::new(machines);
        let mut estimates = Vec::new();
        for &layout in &layouts {
            estimates.push((formula::step_seconds(job, machines, &layout, &mut probe), layout));
            progress(0.5 * estimates.len() as f64 / layouts.len() as f64);
        }
        for (done, layout) in (1..=SHORTLIST).zip(by_promise(job, estimates)) {
            if self.predictions.iter().all(|known| known.layout != layout) {
                self.predictions.push(Prediction::new(job, machines, layout, &mut probe, level)?);
            }
            progress(0.5 + 0.5 * done as f64 / SHORTLIST as f64);
        }
        Ok(())
    }
}

/// Orders layouts, each with its estimate: the quickest, then the preferred one of each shape, then
/// the rest. Otherwise the list would be one shape with eight micro-batches.
fn by_promise(job: &Workload, mut estimates: Vec<(f64, Layout)>) -> Vec<Layout> {
    estimates.sort_by(|a, b| a.0.total_cmp(&b.0));
    let Some(&(least, quickest)) = estimates.first() else { return Vec::new() };
    let close = estimates.partition_point(|&(seconds, _)| is_close(seconds, least));
    estimates[..close].sort_by_cached_key(|(seconds, layout)| {
        rank(job, *seconds, Memory::of(job, layout).total(), true)
    });
    let mut shapes = HashSet::new();
    let mut best = vec![quickest];
    let mut variants = Vec::new();
    for (_, layout) in estimates {
        let Layout { tensor, context, expert, pipeline, sharding, .. } = layout;
        let is_new = shapes.insert((tensor, context, expert, pipeline, sharding));
        if layout != quickest {
            if is_new { &mut best } else { &mut variants }.push(layout);
        }
    }
    [best, variants].concat()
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
        Self { gpus: machines.gpus, needed_bytes, frameworks: Vec::new(), remedies }
    }
}
