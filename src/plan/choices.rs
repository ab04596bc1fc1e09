//! Lists the layouts that the user leaves open.

use super::limits::{MAX_EXPERTS, MAX_GPUS, MAX_HEADS, MAX_LAYERS, MAX_LENGTH, within};
use super::{Layout, Machines, Recompute, Sharding, Workload};
use crate::error::require;
use crate::{Error, ErrorKind, Result};

const MOST_INTERLEAVE: usize = 8;
const MOST_MICRO_BATCH: usize = 128;
/// The search leaves each GPU at least so many tokens of a sequence.
const LEAST_CONTEXT: usize = 2048;
const MAX_LAYOUTS: usize = 1_000_000;

/// The parts of a [`Layout`] that are given. Those that are `None` are searched.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fixed {
    /// The search tries the divisors of a node, or of 8.
    pub tensor: Option<usize>,
    /// It is not searched. Left out, it is on with tensor parallelism.
    pub sequence_parallel: Option<bool>,
    /// The search tries the powers of two that leave a GPU 2,048 tokens. It is 1 if `tensor`,
    /// `pipeline`, `sharding`, `micro_batch` and `recompute` are all given.
    pub context: Option<usize>,
    /// The search tries every number that divides the experts and a stage's GPUs.
    pub expert: Option<usize>,
    /// The search tries every number that divides the GPUs.
    pub pipeline: Option<usize>,
    /// The search tries 1 to 8.
    pub interleave: Option<usize>,
    /// The search tries every kind.
    pub sharding: Option<Sharding>,
    /// The search tries the divisors of a replica's batch, up to 128.
    pub micro_batch: Option<usize>,
    /// The search tries every kind.
    pub recompute: Option<Recompute>,
}

impl From<Layout> for Fixed {
    fn from(layout: Layout) -> Self {
        Self {
            tensor: Some(layout.tensor),
            sequence_parallel: Some(layout.sequence_parallel),
            context: Some(layout.context),
            expert: Some(layout.expert),
            pipeline: Some(layout.pipeline),
            interleave: Some(layout.interleave),
            sharding: Some(layout.sharding),
            micro_batch: Some(layout.micro_batch),
            recompute: Some(layout.recompute),
        }
    }
}

impl Fixed {
    /// Whether the user has named a layout, with or without its interleaving and its experts.
    pub(super) fn is_complete(&self) -> bool {
        let sizes = self.tensor.and(self.pipeline).and(self.micro_batch);
        sizes.and(self.sharding).and(self.recompute).is_some()
    }

    /// The names of the parts that [`layout`](Self::layout) needs and lacks.
    pub(super) fn missing(&self, job: &Workload) -> Vec<&'static str> {
        let parts = [
            ("tensor", self.tensor.is_some()),
            ("expert", self.expert.is_some() || job.model.experts().is_none()),
            ("pipeline", self.pipeline.is_some()),
            ("sharding", self.sharding.is_some()),
            ("micro_batch", self.micro_batch.is_some()),
            ("recompute", self.recompute.is_some()),
        ];
        parts.into_iter().filter(|(_, is_given)| !is_given).map(|(name, _)| name).collect()
    }

    /// The one layout that is meant. It has no interleaving unless that is given.
    pub(super) fn layout(&self, job: &Workload, machines: &Machines) -> Result<Layout> {
        let missing = self.missing(job);
        require(missing.is_empty(), || format!("the layout lacks `{}`", missing.join("`, `")))?;
        Ok(Self { interleave: self.interleave.or(Some(1)), ..*self }.layouts(job, machines)?[0])
    }

    /// Gives at least one layout, or else says why there is none.
    pub(super) fn layouts(&self, job: &Workload, machines: &Machines) -> Result<Vec<Layout>> {
        self.check()?;
        let gpus = machines.gpus;
        let mut layouts = Vec::new();
        let mut first_broken = None;
        for shape in self.shapes(job, machines) {
            for choice in self.variants(job, machines, shape) {
                match choice.place(job, machines) {
                    Ok(layout) if self.is_repeat(job, &layout) => {}
                    Ok(layout) => layouts.push(layout),
                    Err(rule) => drop(first_broken.get_or_insert(rule)),
                }
            }
            if layouts.len() > MAX_LAYOUTS {
                let why = format!("{gpus} GPUs have over the limit of {MAX_LAYOUTS} layouts");
                let advice = "give `pipeline`, `context` or `expert`";
                return Err(Error::new(ErrorKind::Limit, format!("{why}; {advice}")));
            }
        }
        match first_broken.filter(|_| layouts.is_empty()) {
            None => Ok(layouts),
            Some(rule) if self.is_complete() => Err(rule),
            Some(rule) => {
                Err(Error::invalid(format!("no layout suits {gpus} GPUs; for one, {rule}")))
            }
        }
    }

    fn check(&self) -> Result<()> {
        within("tensor", self.tensor, 1..=MAX_HEADS)?;
        within("context", self.context, 1..=MAX_GPUS)?;
        within("expert", self.expert, 1..=MAX_EXPERTS)?;
        within("pipeline", self.pipeline, 1..=MAX_LAYERS)?;
        within("interleave", self.interleave, 1..=MAX_LAYERS)?;
        within("micro_batch", self.micro_batch, 1..=MAX_LENGTH)
    }

    /// The ways to divide the GPUs. Each open size is tried from 1, so there is always a choice, if
    /// only to be refused.
    fn shapes(&self, job: &Workload, machines: &Machines) -> Vec<Layout> {
        let site = machines.gpus / machines.sites;
        let experts = job.model.experts().unwrap_or(1);
        let longest = if self.is_complete() { 1 } else { job.sequence / LEAST_CONTEXT };
        let mut shapes = Vec::new();
        for tensor in divisors(self.tensor, machines.node(), job.model.kv_heads) {
            let sequence_parallel = tensor > 1 && self.sequence_parallel != Some(false);
            let mut contexts = divisors(self.context, site / tensor, longest);
            contexts.retain(|size| self.context.is_some() || size.is_power_of_two());
            for context in contexts {
                for pipeline in divisors(self.pipeline, site / (tensor * context), job.model.layers)
                {
                    let mut degrees = divisors(self.expert, site / pipeline, experts);
                    degrees.retain(|&size| self.expert.is_some() || experts.is_multiple_of(size));
                    let shape = Layout { tensor, sequence_parallel, context, ..Layout::default() };
                    shapes.extend(degrees.iter().map(|&expert| Layout {
                        expert,
                        pipeline,
                        ..shape
                    }));
                }
            }
        }
        shapes
    }

    fn variants(&self, job: &Workload, machines: &Machines, shape: Layout) -> Vec<Layout> {
        let Layout { tensor, context, pipeline, .. } = shape;
        let shardings = self.sharding.as_ref().map_or(Sharding::ALL, std::slice::from_ref);
        let recomputes = self.recompute.as_ref().map_or(Recompute::ALL, std::slice::from_ref);
        let chunks = MOST_INTERLEAVE.min(job.model.most_chunks() / pipeline);
        let most = if pipeline == 1 { 1 } else { chunks.max(1) };
        let data = (machines.gpus / (tensor * context * pipeline)).max(1);
        let sizes = divisors(self.micro_batch, job.batch / data, MOST_MICRO_BATCH);
        let mut variants = Vec::new();
        for interleave in self.interleave.map_or(1..=most, |given| given..=given) {
            for &sharding in shardings {
                for &recompute in recomputes {
                    for &micro_batch in &sizes {
                        variants.push(Layout {
                            interleave,
                            sharding,
                            recompute,
                            micro_batch,
                            ..shape
                        });
                    }
                }
            }
        }
        variants
    }

    /// Whether the search also meets this layout under a plainer name.
    fn is_repeat(&self, job: &Workload, layout: &Layout) -> bool {
        let common = layout.grid.common;
        let is_alone = common.shards == 1 && layout.grid.routed.shards == 1;
        let sharding = match layout.sharding {
            Sharding::None => false,
            Sharding::Optimizer | Sharding::Full => is_alone,
            Sharding::Hybrid => is_alone || common.parts * common.shards == layout.grid.stage_size,
        };
        let saves_nothing = job.flash && job.pace().selective_kept == 1.0;
        let recompute = layout.recompute == Recompute::Selective && saves_nothing;
        sharding && self.sharding.is_none() || recompute && self.recompute.is_none()
    }
}

/// The given size, or else 1 and the other divisors of `whole` up to `most`.
fn divisors(given: Option<usize>, whole: usize, most: usize) -> Vec<usize> {
    let all = || (1..=most.min(whole).max(1)).filter(|&size| whole.is_multiple_of(size)).collect();
    given.map_or_else(all, |size| vec![size])
}
