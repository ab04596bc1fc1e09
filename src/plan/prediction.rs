//! The figures of one simulated layout.

use serde::Serialize;

use super::crashes::Checkpointing;
use super::layout::Layout;
use super::memory::Memory;
use super::simulation::Times;
use super::workload::Workload;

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

    pub(super) fn new(job: &Workload, layout: Layout, seconds: Times) -> Self {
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
}
