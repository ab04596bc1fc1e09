//! One way to spread a job over a cluster, and the rules that it must keep.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

use super::counts::Parameters;
use super::grid::{Grid, Spread, gcd, lcm};
use super::{Framework, Machines, Transformer, Workload};
use crate::Result;
use crate::error::require;

/// What the data-parallel replicas split among themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Sharding {
    /// Every replica holds the whole state, as in DDP.
    #[default]
    None,
    /// The replicas split Adam's state, as in ZeRO-1.
    Optimizer,
    /// They split weights and gradients too, as in FSDP and ZeRO-3.
    Full,
    /// Sharding is full inside each node, and every node has a copy.
    Hybrid,
}

/// Which activations are made again for the backward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Recompute {
    /// Every activation is kept.
    #[default]
    None,
    /// Attention's scores are made again. torchtitan also makes some products again.
    Selective,
    /// Only each layer's input is kept.
    Full,
}

/// One way to spread a [`Workload`] over a cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Layout {
    /// The size of the cluster: `data` times `tensor` times `context` times `pipeline`.
    pub gpus: usize,
    /// The number of data-parallel replicas.
    pub data: usize,
    /// The GPUs that split each matrix.
    pub tensor: usize,
    /// Whether those also split the tokens, outside the products.
    pub sequence_parallel: bool,
    /// The GPUs that split each sequence.
    pub context: usize,
    /// The GPUs that split a layer's experts. They are some of those of its stage.
    pub expert: usize,
    /// The stages that split the layers, on a 1F1B schedule.
    pub pipeline: usize,
    /// The separate runs of layers in each stage.
    pub interleave: usize,
    /// What the replicas split.
    pub sharding: Sharding,
    /// The sequences that a replica takes at once.
    pub micro_batch: usize,
    /// What is made again for the backward pass.
    pub recompute: Recompute,
    /// The micro-batches that a replica works through in a step.
    #[serde(skip)]
    pub micro_batches: usize,
    #[serde(skip)]
    pub(super) grid: Grid,
    #[serde(skip)]
    pub(super) has_experts: bool,
}

impl Recompute {
    /// This lists every kind.
    pub const ALL: &[Self] = &[Self::None, Self::Selective, Self::Full];
}

impl Sharding {
    /// This lists every kind.
    pub const ALL: &[Self] = &[Self::None, Self::Optimizer, Self::Full, Self::Hybrid];
}

impl Layout {
    /// Fills in what follows from the choices. The error is the rule that they break.
    pub(super) fn place(self, job: &Workload, machines: &Machines) -> Result<Self> {
        let Self { tensor, context, expert, pipeline, interleave, micro_batch, .. } = self;
        let Machines { gpus, sites, .. } = *machines;
        let site = gpus / sites;
        let each = if sites > 1 { " in a site" } else { "" };
        require(site.is_multiple_of(tensor * context * pipeline), || {
            let context =
                if context > 1 { format!(" times `context` {context}") } else { String::new() };
            format!(
                "`tensor` {tensor}{context} times `pipeline` {pipeline} does not divide {site} GPUs{each}"
            )
        })?;
        self.check_model(job)?;
        let stage_size = site / pipeline;
        require(stage_size.is_multiple_of(expert), || {
            format!("`expert` {expert} does not divide the {stage_size} GPUs of a stage{each}")
        })?;
        let data = gpus / (tensor * context * pipeline);
        require(job.batch.is_multiple_of(data * micro_batch), || {
            let whole = format!("{data} data-parallel replicas times `micro_batch` {micro_batch}");
            format!("`batch` {} is not a multiple of {whole}", job.batch)
        })?;
        let micro_batches = job.batch / (data * micro_batch);
        require(interleave == 1 || micro_batches.is_multiple_of(pipeline), || {
            let own = format!("a replica's {micro_batches} micro-batches");
            format!("with `interleave`, {own} must be a multiple of `pipeline` {pipeline}")
        })?;
        let [common, routed] = self.spreads(stage_size, machines.node());
        let replica_size = tensor * context;
        let grid = Grid { replica_size, stage_size, stages: pipeline, sites, common, routed };
        let has_experts = job.model.experts().is_some();
        Ok(Self { gpus, data, grid, micro_batches, has_experts, ..self })
    }

    fn check_model(&self, job: &Workload) -> Result<()> {
        let Self { tensor, context, expert, pipeline, interleave, .. } = *self;
        let Workload { model: model @ Transformer { layers, kv_heads, .. }, sequence, .. } = job;
        require(kv_heads.is_multiple_of(tensor), || {
            format!("`tensor` {tensor} does not divide the {kv_heads} heads of keys and values")
        })?;
        require(sequence.is_multiple_of(context), || {
            format!("`context` {context} does not divide `sequence` {sequence}")
        })?;
        require(model.experts().unwrap_or(1).is_multiple_of(expert), || match model.experts() {
            Some(count) => format!("`expert` {expert} does not divide the {count} experts"),
            None => format!("`expert` is {expert}, but the model has no experts"),
        })?;
        require(pipeline <= *layers && self.chunks() <= model.most_chunks(), || {
            format!(
                "`pipeline` {pipeline} times `interleave` {interleave} is more than the {layers} layers"
            )
        })?;
        require(interleave == 1 || pipeline > 1, || {
            "`interleave` needs a `pipeline` of 2 or more".into()
        })
    }

    /// Those of the common and of the routed parameters.
    fn spreads(&self, stage_size: usize, node: usize) -> [Spread; 2] {
        let holders = stage_size / self.tensor;
        let shards = match self.sharding {
            Sharding::None => 1,
            Sharding::Optimizer | Sharding::Full => holders,
            Sharding::Hybrid => {
                let in_node = (node / self.tensor).min(holders);
                (1..=in_node).rfind(|&shards| holders.is_multiple_of(shards)).unwrap_or(1)
            }
        };
        // Tensor parallelism splits each expert too, as far as the stage has GPUs for that.
        let parts = self.expert * gcd(self.tensor, stage_size / self.expert);
        let sharing = lcm(self.tensor * shards, parts) / parts;
        let routed =
            Spread { parts, shards: if self.sharding == Sharding::None { 1 } else { sharing } };
        [Spread { parts: self.tensor, shards }, routed]
    }

    /// Whether a layer's weights must be gathered for each pass through it.
    pub(super) fn splits_weights(&self, framework: &Framework) -> bool {
        matches!(self.sharding, Sharding::Full | Sharding::Hybrid)
            && !(framework.keeps_stage_whole && self.pipeline > 1)
    }

    /// The model is cut into this many runs of layers, which are dealt to the stages in turn.
    pub(super) fn chunks(&self) -> usize {
        self.pipeline * self.interleave
    }

    pub(super) fn chunks_of(&self, stage: usize) -> impl Iterator<Item = usize> + use<> {
        (stage..self.chunks()).step_by(self.pipeline)
    }

    /// Layers that are left over go to the chunks just before the last. That one has the output
    /// layer to compute, and the first stages have the most activations to hold.
    pub(super) fn layers_in(&self, job: &Workload, chunk: usize) -> Range<usize> {
        let each = job.model.layers / self.chunks();
        let left_over = job.model.layers % self.chunks();
        let first_longer = self.chunks() - 1 - left_over;
        let start = |chunk: usize| chunk * each + chunk.saturating_sub(first_longer).min(left_over);
        start(chunk)..start(chunk + 1)
    }

    pub(super) fn layers_of(&self, job: &Workload, stage: usize) -> usize {
        self.chunks_of(stage).map(|chunk| self.layers_in(job, chunk).len()).sum()
    }

    /// The parameters of a whole stage.
    pub(super) fn parameters_of(&self, job: &Workload, stage: usize) -> Parameters {
        let model = &job.model;
        let sparse =
            self.chunks_of(stage).map(|chunk| model.sparse_among(self.layers_in(job, chunk)));
        let mut parameters = model.layer_parameters(self.layers_of(job, stage), sparse.sum());
        if stage == 0 {
            parameters.common += model.embeddings();
        }
        // A later stage than the first needs its own copy even of a tied matrix.
        if stage + 1 == self.pipeline && (stage > 0 || !model.design.is_tied) {
            parameters.common += model.word_matrix();
        }
        parameters
    }

    /// How many of these one GPU computes with.
    pub(super) fn part_of(&self, all: Parameters) -> f64 {
        let Grid { common, routed, .. } = self.grid;
        all.common as f64 / common.parts as f64 + all.routed as f64 / routed.parts as f64
    }

    /// How many of these one GPU updates.
    pub(super) fn shard_of(&self, all: Parameters) -> f64 {
        let share =
            |count: usize, spread: Spread| count as f64 / (spread.parts * spread.shards) as f64;
        share(all.common, self.grid.common) + share(all.routed, self.grid.routed)
    }

    /// The tokens of a micro-batch that a GPU multiplies.
    pub(super) fn tokens(&self, job: &Workload) -> f64 {
        self.micro_batch as f64 * (job.sequence / self.context) as f64
    }

    /// Those that it holds between the products.
    pub(super) fn own_tokens(&self, job: &Workload) -> f64 {
        self.tokens(job) / if self.sequence_parallel { self.tensor as f64 } else { 1.0 }
    }

    /// The GPUs that split each expert.
    pub(super) fn expert_tensor(&self) -> usize {
        self.grid.routed.parts / self.expert
    }

    /// The logits of a micro-batch on a GPU of the last stage.
    pub(super) fn logits(&self, job: &Workload) -> f64 {
        self.tokens(job) * job.model.vocabulary as f64 / self.tensor as f64
    }
}

/// Writes the choices as an error names settings: `` `tensor` 2 `pipeline` 1 `` and so on.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { tensor, pipeline, interleave, sharding, micro_batch, recompute, .. } = self;
        write!(f, "`tensor` {tensor}")?;
        if *tensor > 1 && !self.sequence_parallel {
            write!(f, " `sequence_parallel` no")?;
        }
        if self.context > 1 {
            write!(f, " `context` {}", self.context)?;
        }
        if self.has_experts {
            write!(f, " `expert` {}", self.expert)?;
        }
        write!(f, " `pipeline` {pipeline}")?;
        if *pipeline > 1 {
            write!(f, " `interleave` {interleave}")?;
        }
        let kinds = format!("{sharding:?} `micro_batch` {micro_batch} `recompute` {recompute:?}");
        write!(f, " `sharding` {}", kinds.to_lowercase())
    }
}
