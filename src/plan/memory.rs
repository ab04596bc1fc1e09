//! What a GPU holds at the height of a step. Activations follow Korthikanti and others (2022).

use serde::Serialize;

use super::layout::{Layout, Recompute};
use super::workload::{BF16, Workload};
use super::{Framework, schedule};

/// Adam keeps a weight and two moments, in fp32.
const ADAM_BYTES: f64 = 12.0;
/// An attention score is kept after the softmax and after dropout, with dropout's mask.
const SCORE_BYTES: f64 = 5.0;

/// The bytes on one GPU at the height of a step.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// Its share of the weights, with any layers that it has gathered.
    pub weights: u64,
    /// Its share of the gradients, with any layer that it has yet to scatter.
    pub gradients: u64,
    /// Its share of Adam's state.
    pub optimizer: u64,
    /// What the backward passes in flight need, with the logits.
    pub activations: u64,
    /// This is always [`RUNTIME`](Self::RUNTIME).
    pub runtime: u64,
}

impl Memory {
    /// An allowance for the CUDA context, NCCL's buffers and workspaces.
    pub const RUNTIME: u64 = 2_000_000_000;

    /// Each part, with its name.
    pub fn parts(&self) -> [(&'static str, u64); 5] {
        [
            ("weights", self.weights),
            ("gradients", self.gradients),
            ("optimizer", self.optimizer),
            ("activations", self.activations),
            ("runtime", self.runtime),
        ]
    }

    /// Gives that of the fullest GPU, under the framework that needs the most.
    pub(super) fn of(job: &Workload, layout: &Layout) -> Self {
        let all = job.frameworks().iter().map(|framework| Self::under(framework, job, layout));
        all.max_by_key(Self::total).unwrap_or_default()
    }

    /// The names of the job's frameworks under which the layout fits.
    pub(super) fn fitting(job: &Workload, layout: &Layout) -> Vec<&'static str> {
        let fits = |framework: &&Framework| Self::under(framework, job, layout).fits(job);
        job.frameworks().iter().filter(fits).map(|framework| framework.name).collect()
    }

    pub(super) fn total(&self) -> u64 {
        self.parts().into_iter().fold(0, |total, (_, bytes)| total.saturating_add(bytes))
    }

    pub(super) fn fits(&self, job: &Workload) -> bool {
        self.total() as f64 <= job.gpu.memory
    }

    fn under(framework: &Framework, job: &Workload, layout: &Layout) -> Self {
        let layer = layout.part_of(job.model.largest_layer());
        let activations = Activations::of_layer(job, layout);
        let of_stage = |stage| {
            let parameters = layout.parameters_of(job, stage);
            let whole = layout.part_of(parameters);
            let shard = layout.shard_of(parameters);
            // Beside its shard, a GPU has the weights of the layer at work and of the next one, and
            // the gradients of one.
            let held = |whole_layers: f64| match layout.splits_weights(framework) {
                true => whole.min(shard + whole_layers * layer),
                false => whole,
            };
            Self {
                weights: (BF16 * held(2.0)) as u64,
                gradients: (framework.gradient_bytes * held(1.0)) as u64,
                optimizer: (ADAM_BYTES * shard) as u64,
                activations: activations.of_stage(framework, job, layout, stage) as u64,
                runtime: Self::RUNTIME,
            }
        };
        (0..layout.pipeline).map(of_stage).max_by_key(Self::total).unwrap_or_default()
    }
}

/// The bytes of activations that a mean layer makes on one GPU, for a micro-batch.
pub struct Activations {
    /// Attention's scores, which flash attention never stores.
    pub scores: f64,
    /// The copies of the tokens that go to experts. As many come back.
    pub routed: f64,
    pub others: f64,
}

impl Activations {
    pub fn of_layer(job: &Workload, layout: &Layout) -> Self {
        let model = &job.model;
        let tokens = layout.tokens(job);
        let tensor = layout.tensor as f64;
        // Each norm keeps its input, and so do attention and the feed-forward layer.
        let outer = (model.hidden * if model.design.has_post_norms { 6 } else { 4 }) as f64;
        // GPUs that split an expert each need all of its tokens.
        let routed_tokens = tokens.min(layout.own_tokens(job) * layout.expert_tensor() as f64);
        let scores = if job.flash { 0 } else { model.heads * job.sequence };
        Self {
            scores: tokens * SCORE_BYTES * scores as f64 / tensor,
            routed: BF16 * routed_tokens * model.routed_width(),
            others: BF16 * (layout.own_tokens(job) * outer + tokens * model.inner_width() / tensor),
        }
    }

    fn of_stage(
        &self,
        framework: &Framework,
        job: &Workload,
        layout: &Layout,
        stage: usize,
    ) -> f64 {
        let others = framework.activation_factor * (self.others + 2.0 * self.routed);
        let all = self.scores + others;
        let (kept, recomputed) = match layout.recompute {
            Recompute::None => (all, 0.0),
            Recompute::Selective => {
                let kept = framework.selective_kept * others;
                (kept, all - kept)
            }
            Recompute::Full => (BF16 * layout.own_tokens(job) * job.model.hidden as f64, all),
        };
        let chunks = schedule::most_in_flight(layout, stage) as f64;
        let layers = chunks * layout.layers_of(job, stage) as f64 / layout.interleave as f64;
        let logits = if stage + 1 == layout.pipeline { layout.logits(job) } else { 0.0 };
        layers * kept + recomputed + framework.logit_bytes * logits
    }
}
