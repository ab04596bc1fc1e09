//! What one layout is predicted to do.

use std::path::Path;

use serde::Serialize;

use super::probe::Probe;
use super::simulation::BUDGET;
use super::trainer::Script;
use super::{Checkpointing, Fixed, Layout, Machines, Memory, Times, Workload, formula};
use crate::{Result, Run};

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
    /// With no framework and no measured step: the least and the most under the known frameworks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_seconds_range: Option<[f64; 2]>,
    /// The speed of all GPUs together.
    pub tokens_per_second: f64,
    /// Model FLOPs utilisation, which counts no recomputing, and counts attention as if it had no
    /// causal mask. In fp8 the peak is twice that of bf16. It is at most 1.
    pub peak_share: f64,
    /// Where a step goes.
    pub seconds: Times,
    /// The sum of `memory`.
    pub memory_bytes: u64,
    /// What the fullest GPU holds. With no framework, it is under the one that needs the most.
    pub memory: Memory,
    /// Whether a GPU has room for that. A layout that was measured always has.
    pub fits: bool,
    /// The names of the frameworks under which it fits: of the workload's, or else of all.
    pub fits_with: Vec<&'static str>,
    /// Whether this is the layout of the workload's measured step.
    pub measured: bool,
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
    /// Layouts whose times are closer than this share are not told apart.
    pub const MARGIN: f64 = 0.11;

    /// The simulated times are multiplied by `level`, if a measured step has given one.
    pub(super) fn new(
        job: &Workload,
        machines: &Machines,
        layout: Layout,
        probe: &mut Probe,
        level: Option<f64>,
    ) -> Result<Self> {
        let simulated = Script::new(job, machines, layout, probe)?.times(BUDGET)?;
        let seconds = Times::default().extrapolate(&simulated, level.unwrap_or(1.0));
        // The simulator's clock counts nanoseconds.
        let step_seconds = seconds.total().max(1e-9);
        let has_range = job.framework.is_none() && level.is_none();
        let range = has_range.then(|| spread(job, machines, &layout, probe));
        let tokens_per_second = job.batch as f64 * job.sequence as f64 / step_seconds;
        let memory = Memory::of(job, &layout);
        let checkpointing = job.crashes.map(|crashes| crashes.best(step_seconds));
        let kept = checkpointing.map_or(1.0, |best| best.kept_share);
        // A job that crashes sooner than it gets to a checkpoint would have no finite figure.
        let days = |tokens: f64| (tokens / (tokens_per_second * kept) / 86_400.0).min(f64::MAX);
        Ok(Self {
            layout,
            parameters: job.model.parameters(),
            step_seconds,
            step_seconds_range: range.map(|ends| ends.map(|factor| factor * step_seconds)),
            tokens_per_second,
            peak_share: (job.seconds_at_peak(layout.gpus) / step_seconds).min(1.0),
            seconds,
            memory_bytes: memory.total(),
            memory,
            fits: memory.fits(job),
            fits_with: Memory::fitting(job, &layout),
            measured: false,
            close_to_best: false,
            checkpointing,
            days: job.tokens.map(days),
        })
    }

    /// Runs a step on every GPU with a timeline, and writes it to `trace` if that is given. `job` and
    /// `machines` are those of the search. A long step is cut short, so this also returns the number
    /// of micro-batches that it shows. A measured step does not change it.
    ///
    /// # Errors
    /// It fails as [`search`](super::search()) does, and with `Io` if the trace cannot be written.
    pub fn timeline(
        &self,
        job: &Workload,
        machines: &Machines,
        trace: Option<&Path>,
    ) -> Result<(Run<()>, usize)> {
        job.check()?;
        machines.check()?;
        let layout = Fixed::from(self.layout).layout(job, machines)?;
        Script::new(job, machines, layout, &mut Probe::new(machines))?.picture(trace)
    }
}

/// The least and the most time under the known frameworks, as multiples of the typical one.
fn spread(job: &Workload, machines: &Machines, layout: &Layout, probe: &mut Probe) -> [f64; 2] {
    let typical = formula::step_seconds(job, machines, layout, probe);
    let mut ends = [1.0_f64; 2];
    for &framework in job.frameworks() {
        let job = Workload { framework: Some(framework), ..job.clone() };
        let factor = formula::step_seconds(&job, machines, layout, probe) / typical;
        ends = [ends[0].min(factor), ends[1].max(factor)];
    }
    ends
}
