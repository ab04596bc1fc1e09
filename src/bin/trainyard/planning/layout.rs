//! One way to spread a job over a cluster, and the rules that it must keep.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use super::grid::Grid;
use super::job::{Job, Machines};

#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Sharding {
    /// Every replica holds the whole state, as in DDP
    None,
    /// The replicas split Adam's state, as in ZeRO-1
    Optimizer,
    /// They split weights and gradients too, as in FSDP and ZeRO-3
    Full,
    /// Full sharding inside each node, and a copy in every node
    Hybrid,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Recompute {
    /// Keep every activation
    None,
    /// Recompute attention's scores, and use sequence parallelism
    Selective,
    /// Keep only each layer's input
    Full,
}

/// What a user or the search decides. The rest of a layout follows from it.
#[derive(Clone, Copy, Serialize)]
pub struct Choice {
    pub tensor: usize,
    pub pipeline: usize,
    pub interleave: usize,
    pub sharding: Sharding,
    pub micro_batch: usize,
    pub recompute: Recompute,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub choice: Choice,
    pub grid: Grid,
    /// Those that one replica works through in a step.
    pub micro_batches: usize,
}

impl Sharding {
    /// Whether a layer's weights must be gathered for each pass through it.
    pub fn splits_weights(self) -> bool {
        matches!(self, Sharding::Full | Sharding::Hybrid)
    }
}

impl Layout {
    /// The error is the rule that the choice breaks.
    pub fn new(job: &Job, machines: &Machines, choice: Choice) -> Result<Self, String> {
        let Choice { tensor, pipeline, interleave, sharding, micro_batch, .. } = choice;
        let (model, sites) = (&job.model, machines.sites);
        let site = machines.gpus / sites;
        let replicas = site / (tensor * pipeline);
        let data = replicas * sites;
        if !site.is_multiple_of(tensor * pipeline) {
            let each = if sites > 1 { " in a site" } else { "" };
            return Err(format!(
                "--tensor {tensor} times --pipeline {pipeline} does not divide {site} GPUs{each}"
            ));
        } else if model.kv_heads % tensor != 0 {
            return Err(format!(
                "--tensor {tensor} does not divide the {} heads of keys and values",
                model.kv_heads
            ));
        } else if pipeline * interleave > model.layers {
            return Err(format!(
                "--pipeline {pipeline} times --interleave {interleave} is more than the {} layers",
                model.layers
            ));
        } else if interleave > 1 && pipeline == 1 {
            return Err("--interleave needs a --pipeline of 2 or more".into());
        } else if !job.batch.is_multiple_of(data * micro_batch) {
            return Err(format!(
                "--batch {} is not a multiple of {data} data-parallel replicas times \
                 --micro-batch {micro_batch}",
                job.batch
            ));
        }
        let micro_batches = job.batch / (data * micro_batch);
        if interleave > 1 && !micro_batches.is_multiple_of(pipeline) {
            return Err(format!(
                "with --interleave, a replica's {micro_batches} micro-batches must be a multiple \
                 of --pipeline {pipeline}"
            ));
        }
        let shards = match sharding {
            Sharding::None => 1,
            Sharding::Optimizer | Sharding::Full => replicas,
            Sharding::Hybrid => {
                let in_node = (machines.node / tensor).min(replicas);
                (1..=in_node).rfind(|&shards| replicas.is_multiple_of(shards)).unwrap_or(1)
            }
        };
        let grid = Grid { tensor, shards, copies: replicas / shards, stages: pipeline, sites };
        Ok(Self { choice, grid, micro_batches })
    }

    /// The number of data-parallel replicas.
    pub fn data(&self) -> usize {
        self.grid.shards * self.grid.copies * self.grid.sites
    }

    /// The model is cut into this many runs of layers, which are dealt to the stages in turn.
    pub fn chunks(&self) -> usize {
        self.choice.pipeline * self.choice.interleave
    }

    pub fn chunks_of(&self, stage: usize) -> impl Iterator<Item = usize> + use<> {
        (stage..self.chunks()).step_by(self.choice.pipeline)
    }

    /// Layers that are left over go to the chunks just before the last. That one has the output
    /// layer to compute, and the first stages have the most activations to hold.
    pub fn layers_in(&self, job: &Job, chunk: usize) -> usize {
        let (layers, last) = (job.model.layers, self.chunks() - 1);
        layers / self.chunks() + usize::from((last - layers % self.chunks()..last).contains(&chunk))
    }

    /// The parameters that one GPU of the stage computes with.
    pub fn parameters_of(&self, job: &Job, stage: usize) -> f64 {
        let model = &job.model;
        let layers: usize = self.chunks_of(stage).map(|chunk| self.layers_in(job, chunk)).sum();
        let mut parameters = layers * model.layer_parameters();
        if stage == 0 {
            parameters += model.embeddings();
        }
        // A later stage than the first needs its own copy even of a tied matrix.
        if stage + 1 == self.choice.pipeline && (stage > 0 || !model.design.is_tied) {
            parameters += model.word_matrix();
        }
        parameters as f64 / self.choice.tensor as f64
    }

    /// The tokens of a micro-batch.
    pub fn tokens(&self, job: &Job) -> f64 {
        self.choice.micro_batch as f64 * job.sequence as f64
    }
}

/// A value as its flag spells it.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// The flags that ask for this choice.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "--tensor {} --pipeline {}", self.tensor, self.pipeline)?;
        if self.pipeline > 1 {
            write!(f, " --interleave {}", self.interleave)?;
        }
        let (sharding, recompute) = (name(self.sharding), name(self.recompute));
        write!(
            f,
            " --sharding {sharding} --micro-batch {} --recompute {recompute}",
            self.micro_batch
        )
    }
}
