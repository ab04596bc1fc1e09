//! One way to spread a job over a cluster, and the rules that it must keep.

use std::fmt;

use serde::Serialize;

use super::grid::Grid;
use super::{Machines, Transformer, Workload};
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
    /// Attention's scores are made again, and sequence parallelism is used.
    Selective,
    /// Only each layer's input is kept.
    Full,
}

/// One way to spread a [`Workload`] over a cluster.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Layout {
    /// The size of the cluster: `data` times `tensor` times `pipeline`.
    pub gpus: usize,
    /// The number of data-parallel replicas.
    pub data: usize,
    /// The GPUs that split each matrix.
    pub tensor: usize,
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
}

impl Recompute {
    /// This lists every kind.
    pub const ALL: &[Self] = &[Self::None, Self::Selective, Self::Full];
}

impl Sharding {
    /// This lists every kind.
    pub const ALL: &[Self] = &[Self::None, Self::Optimizer, Self::Full, Self::Hybrid];

    /// Whether a layer's weights must be gathered for each pass through it.
    pub(super) fn splits_weights(self) -> bool {
        matches!(self, Sharding::Full | Sharding::Hybrid)
    }
}

impl Layout {
    /// Fills in what follows from the six choices. The error is the rule that they break.
    pub(super) fn place(self, job: &Workload, machines: &Machines) -> Result<Self> {
        let Self { tensor, pipeline, interleave, sharding, micro_batch, .. } = self;
        let Machines { gpus, sites, .. } = *machines;
        let Workload { model: Transformer { layers, kv_heads, .. }, batch, .. } = *job;
        let site = gpus / sites;
        let replicas = site / (tensor * pipeline);
        let data = replicas * sites;
        require(site.is_multiple_of(tensor * pipeline), || {
            let each = if sites > 1 { " in a site" } else { "" };
            format!(
                "`tensor` {tensor} times `pipeline` {pipeline} does not divide {site} GPUs{each}"
            )
        })?;
        require(kv_heads.is_multiple_of(tensor), || {
            format!("`tensor` {tensor} does not divide the {kv_heads} heads of keys and values")
        })?;
        require(pipeline * interleave <= layers, || {
            format!(
                "`pipeline` {pipeline} times `interleave` {interleave} is more than the {layers} layers"
            )
        })?;
        require(interleave == 1 || pipeline > 1, || {
            "`interleave` needs a `pipeline` of 2 or more".into()
        })?;
        require(batch.is_multiple_of(data * micro_batch), || {
            let whole = format!("{data} data-parallel replicas times `micro_batch` {micro_batch}");
            format!("`batch` {batch} is not a multiple of {whole}")
        })?;
        let micro_batches = batch / (data * micro_batch);
        require(interleave == 1 || micro_batches.is_multiple_of(pipeline), || {
            let own = format!("a replica's {micro_batches} micro-batches");
            format!("with `interleave`, {own} must be a multiple of `pipeline` {pipeline}")
        })?;
        let shards = match sharding {
            Sharding::None => 1,
            Sharding::Optimizer | Sharding::Full => replicas,
            Sharding::Hybrid => {
                let in_node = (machines.node() / tensor).min(replicas);
                (1..=in_node).rfind(|&shards| replicas.is_multiple_of(shards)).unwrap_or(1)
            }
        };
        let grid = Grid { tensor, shards, copies: replicas / shards, stages: pipeline, sites };
        Ok(Self { gpus, data, grid, micro_batches, ..self })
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
    pub(super) fn layers_in(&self, job: &Workload, chunk: usize) -> usize {
        let layers = job.model.layers;
        let last = self.chunks() - 1;
        layers / self.chunks() + usize::from((last - layers % self.chunks()..last).contains(&chunk))
    }

    pub(super) fn layers_of(&self, job: &Workload, stage: usize) -> usize {
        self.chunks_of(stage).map(|chunk| self.layers_in(job, chunk)).sum()
    }

    /// The parameters that one GPU of the stage computes with.
    pub(super) fn parameters_of(&self, job: &Workload, stage: usize) -> f64 {
        let model = &job.model;
        let mut parameters = self.layers_of(job, stage) * model.layer_parameters();
        if stage == 0 {
            parameters += model.embeddings();
        }
        // A later stage than the first needs its own copy even of a tied matrix.
        if stage + 1 == self.pipeline && (stage > 0 || !model.design.is_tied) {
            parameters += model.word_matrix();
        }
        parameters as f64 / self.tensor as f64
    }

    /// The tokens of a micro-batch.
    pub(super) fn tokens(&self, job: &Workload) -> f64 {
        self.micro_batch as f64 * job.sequence as f64
    }
}

/// Writes the choices as an error names settings: `` `tensor` 2 `pipeline` 1 `` and so on.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { tensor, pipeline, interleave, sharding, micro_batch, recompute, .. } = self;
        write!(f, "`tensor` {tensor} `pipeline` {pipeline}")?;
        if *pipeline > 1 {
            write!(f, " `interleave` {interleave}")?;
        }
        let kinds = format!("{sharding:?} `micro_batch` {micro_batch} `recompute` {recompute:?}");
        write!(f, " `sharding` {}", kinds.to_lowercase())
    }
}
