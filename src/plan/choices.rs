//! Lists the layouts that the user leaves open.

use super::limits::{MAX_HEADS, MAX_LAYERS, MAX_LENGTH, within};
use super::{Layout, Machines, Recompute, Sharding, Workload};
use crate::{Error, Result};

const MOST_INTERLEAVE: usize = 8;
const MOST_MICRO_BATCH: usize = 128;

/// The parts of a [`Layout`] that are given. Those that are `None` are searched.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fixed {
    /// The search tries the divisors of a node, or of 8.
    pub tensor: Option<usize>,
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

impl Fixed {
    /// Whether the user has named a layout, with or without its interleaving.
    pub(super) fn is_complete(&self) -> bool {
        let sizes = self.tensor.and(self.pipeline).and(self.micro_batch);
        sizes.and(self.sharding).and(self.recompute).is_some()
    }

    /// Gives at least one layout, or else says why there is none.
    pub(super) fn layouts(&self, job: &Workload, machines: &Machines) -> Result<Vec<Layout>> {
        check_sizes([self.tensor, self.pipeline, self.interleave, self.micro_batch])?;
        let mut layouts = Vec::new();
        let mut first_broken = None;
        for choice in self.choices(job, machines) {
            match choice.place(job, machines) {
                Ok(layout) if self.is_repeat(job, &layout) => {}
                Ok(layout) => layouts.push(layout),
                Err(rule) => drop(first_broken.get_or_insert(rule)),
            }
        }
        let gpus = machines.gpus;
        match first_broken.filter(|_| layouts.is_empty()) {
            None => Ok(layouts),
            Some(rule) if self.is_complete() => Err(rule),
            Some(rule) => {
                Err(Error::invalid(format!("no layout suits {gpus} GPUs; for one, {rule}")))
            }
        }
    }

    /// Each open size is tried from 1, so there is always a choice, if only to be refused.
    fn choices(&self, job: &Workload, machines: &Machines) -> Vec<Layout> {
        let layers = job.model.layers;
        let site = machines.gpus / machines.sites;
        let shardings = self.sharding.as_ref().map_or(Sharding::ALL, std::slice::from_ref);
        let recomputes = self.recompute.as_ref().map_or(Recompute::ALL, std::slice::from_ref);
        let mut choices = Vec::new();
        for tensor in divisors(self.tensor, machines.node(), job.model.kv_heads) {
            for pipeline in divisors(self.pipeline, site / tensor, layers) {
                let most = if pipeline == 1 { 1 } else { MOST_INTERLEAVE.min(layers / pipeline) };
                let data = (machines.gpus / (tensor * pipeline)).max(1);
                let sizes = divisors(self.micro_batch, job.batch / data, MOST_MICRO_BATCH);
                for interleave in self.interleave.map_or(1..=most.max(1), |given| given..=given) {
                    let shape = Layout { tensor, pipeline, interleave, ..Layout::default() };
                    for &sharding in shardings {
                        for &recompute in recomputes {
                            for &micro_batch in &sizes {
                                choices.push(Layout { sharding, recompute, micro_batch, ..shape });
                            }
                        }
                    }
                }
            }
        }
        choices
    }

    /// Whether the search also meets this layout under a plainer name.
    fn is_repeat(&self, job: &Workload, layout: &Layout) -> bool {
        let sharding = match layout.sharding {
            Sharding::None => false,
            Sharding::Optimizer | Sharding::Full => layout.grid.shards == 1,
            Sharding::Hybrid => layout.grid.shards == 1 || layout.grid.copies == 1,
        };
        let recompute = layout.recompute == Recompute::Selective && job.flash && layout.tensor == 1;
        sharding && self.sharding.is_none() || recompute && self.recompute.is_none()
    }
}

pub fn check_sizes([tensor, pipeline, interleave, micro_batch]: [Option<usize>; 4]) -> Result<()> {
    within("tensor", tensor, 1..=MAX_HEADS)?;
    within("pipeline", pipeline, 1..=MAX_LAYERS)?;
    within("interleave", interleave, 1..=MAX_LAYERS)?;
    within("micro_batch", micro_batch, 1..=MAX_LENGTH)
}

/// The given size, or else 1 and the other divisors of `whole` up to `most`.
fn divisors(given: Option<usize>, whole: usize, most: usize) -> Vec<usize> {
    let all = || (1..=most.min(whole).max(1)).filter(|&size| whole.is_multiple_of(size)).collect();
    given.map_or_else(all, |size| vec![size])
}
