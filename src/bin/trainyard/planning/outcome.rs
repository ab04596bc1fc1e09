//! The figures of one simulated layout, as `--json` gives them.

use serde::Serialize;

use super::crashes::{Checkpointing, Crashes};
use super::gpu::MARGIN;
use super::job::Job;
use super::layout::{Choice, Layout};
use super::memory::Memory;
use super::simulation::Times;

#[derive(Serialize)]
pub struct Outcome {
    #[serde(skip)]
    pub layout: Layout,
    pub gpus: usize,
    pub data: usize,
    #[serde(flatten)]
    pub choice: Choice,
    pub parameters: usize,
    pub step_seconds: f64,
    pub tokens_per_second: f64,
    pub peak_share: f64,
    pub seconds: Times,
    pub memory_bytes: u64,
    pub memory: Memory,
    pub fits: bool,
    /// Whether the model's error is too large to say that the first layout is quicker.
    pub close_to_best: bool,
    #[serde(flatten)]
    pub checkpointing: Option<Checkpointing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub days: Option<f64>,
}

impl Outcome {
    pub fn new(
        job: &Job,
        layout: Layout,
        seconds: Times,
        tokens: Option<f64>,
        crashes: Option<Crashes>,
    ) -> Self {
        // The simulator's clock counts nanoseconds.
        let (gpus, step_seconds) = (layout.grid.gpus(), seconds.total().max(1e-9));
        let tokens_per_second = job.tokens_per_step() / step_seconds;
        let flops = tokens_per_second * job.model.flops_per_token(job.sequence);
        let memory = Memory::of(job, &layout);
        let checkpointing = crashes.map(|crashes| crashes.best(step_seconds));
        let kept = checkpointing.map_or(1.0, |best| best.kept_share);
        Self {
            layout,
            gpus,
            data: layout.data(),
            choice: layout.choice,
            parameters: job.model.parameters(),
            step_seconds,
            tokens_per_second,
            peak_share: flops / (gpus as f64 * job.gpu.peak),
            seconds,
            memory_bytes: memory.total(),
            memory,
            fits: memory.fits(job),
            close_to_best: false,
            checkpointing,
            days: tokens.map(|tokens| tokens / (tokens_per_second * kept) / 86_400.0),
        }
    }
}

/// Puts the quickest that fits first, and marks those that it does not clearly beat.
pub fn rank(outcomes: &mut [Outcome]) {
    outcomes.sort_by(|a, b| b.fits.cmp(&a.fits).then(a.step_seconds.total_cmp(&b.step_seconds)));
    let bound = outcomes.first().map_or(0.0, |best| best.step_seconds * (1.0 + MARGIN));
    for outcome in outcomes {
        outcome.close_to_best = outcome.fits && outcome.step_seconds <= bound;
    }
}
