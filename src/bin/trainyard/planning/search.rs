//! Lists the layouts that the user's flags leave open, and picks those worth simulating.

use std::collections::HashSet;

use clap::ValueEnum;
use trainyard::{Error, Result};

use super::estimate;
use super::job::{Job, Machines};
use super::layout::{Choice, Layout, Recompute, Sharding};
use super::memory::Memory;
use super::traffic::{Probe, Traffic};
use super::transformer::{MAX_HEADS, MAX_LAYERS, MAX_LENGTH};
use crate::progress::Progress;
use crate::units::{count, show_bytes};

pub const MAX_GPUS: usize = 1 << 17;
/// The layouts that are simulated for each size of cluster.
const SHORTLIST: usize = 8;
const MOST_INTERLEAVE: usize = 8;
const MOST_MICRO_BATCH: usize = 128;

/// The parts of a layout that the user has fixed.
#[derive(Clone, Copy, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Layout (what is left out is searched)")]
pub struct Fixed {
    /// GPUs that split each matrix
    #[arg(long, value_name = "N", value_parser = count::<MAX_HEADS>)]
    tensor: Option<usize>,
    /// Stages that split the layers, on a 1F1B schedule
    #[arg(long, value_name = "N", value_parser = count::<MAX_LAYERS>)]
    pipeline: Option<usize>,
    /// Separate runs of layers in each stage
    #[arg(long, value_name = "N", value_parser = count::<MAX_LAYERS>)]
    interleave: Option<usize>,
    /// What the data-parallel replicas split
    #[arg(long, value_name = "KIND", value_enum, ignore_case = true)]
    sharding: Option<Sharding>,
    /// Sequences that a replica takes at once
    #[arg(long, value_name = "N", value_parser = count::<MAX_LENGTH>)]
    micro_batch: Option<usize>,
    /// Which activations are made again for the backward pass
    #[arg(long, value_name = "KIND", value_enum, ignore_case = true)]
    recompute: Option<Recompute>,
}

/// What the search found for one size of cluster.
pub struct Found {
    /// The number of layouts that keep the rules, and of those that also fit.
    pub possible: usize,
    pub fitting: usize,
    pub shortlist: Vec<Layout>,
    /// If nothing fits, what would.
    pub advice: Option<String>,
}

pub fn search(job: &Job, machines: &Machines, fixed: Fixed, probe: &mut Probe) -> Result<Found> {
    let all = fixed.layouts(job, machines).map_err(Error::other)?;
    let fitting: Vec<_> = all.iter().copied().filter(|layout| fits(job, layout)).collect();
    let advice = fitting.is_empty().then(|| advise(job, machines, fixed, &all));
    let candidates = if fitting.is_empty() && fixed.is_complete() { &all } else { &fitting };

    let progress =
        Progress::new(format!("estimating {} GPUs", machines.gpus), candidates.len() as u64);
    let mut estimates = Vec::new();
    for layout in candidates {
        let traffic = Traffic::of(job, layout, probe)?;
        estimates.push((estimate::seconds(job, machines, layout, &traffic), *layout));
        progress.reach(estimates.len() as u64);
    }
    estimates.sort_by(|a, b| a.0.total_cmp(&b.0));
    // The best of each shape come first, or the list would be one shape with eight micro-batches.
    let mut shapes = HashSet::new();
    let (best, variants): (Vec<_>, Vec<_>) =
        estimates.into_iter().map(|(_, layout)| layout).partition(|Layout { choice, .. }| {
            shapes.insert((choice.tensor, choice.pipeline, choice.sharding))
        });
    let shortlist = best.into_iter().chain(variants).take(SHORTLIST).collect();
    Ok(Found { possible: all.len(), fitting: fitting.len(), shortlist, advice })
}

impl Fixed {
    /// Whether the user has named a layout, with or without its interleaving.
    fn is_complete(&self) -> bool {
        let sizes = self.tensor.and(self.pipeline).and(self.micro_batch);
        sizes.and(self.sharding).and(self.recompute).is_some()
    }

    /// At least one layout, or else why there is none.
    fn layouts(&self, job: &Job, machines: &Machines) -> Result<Vec<Layout>, String> {
        let (mut layouts, mut first_broken) = (Vec::new(), None);
        for choice in self.choices(job, machines) {
            match Layout::new(job, machines, choice) {
                Ok(layout) if self.is_repeat(job, &layout) => {}
                Ok(layout) => layouts.push(layout),
                Err(rule) => drop(first_broken.get_or_insert(rule)),
            }
        }
        match first_broken.filter(|_| layouts.is_empty()) {
            None => Ok(layouts),
            Some(rule) if self.is_complete() => Err(rule),
            Some(rule) => Err(format!("no layout suits {} GPUs; for one, {rule}", machines.gpus)),
        }
    }

    /// Each open size is tried from 1, so there is always a choice, if only to be refused.
    fn choices(&self, job: &Job, machines: &Machines) -> Vec<Choice> {
        let (site, layers) = (machines.gpus / machines.sites, job.model.layers);
        let mut choices = Vec::new();
        for tensor in divisors(self.tensor, machines.node, job.model.kv_heads) {
            for pipeline in divisors(self.pipeline, site / tensor, layers) {
                let most = if pipeline == 1 { 1 } else { MOST_INTERLEAVE.min(layers / pipeline) };
                let data = (machines.gpus / (tensor * pipeline)).max(1);
                let sizes = divisors(self.micro_batch, job.batch / data, MOST_MICRO_BATCH);
                for interleave in self.interleave.map_or(1..=most.max(1), |given| given..=given) {
                    for sharding in kinds(self.sharding) {
                        for recompute in kinds(self.recompute) {
                            choices.extend(sizes.iter().map(|&micro_batch| Choice {
                                tensor,
                                pipeline,
                                interleave,
                                sharding,
                                micro_batch,
                                recompute,
                            }));
                        }
                    }
                }
            }
        }
        choices
    }

    /// Whether the search also meets this layout under a plainer name.
    fn is_repeat(&self, job: &Job, Layout { choice, grid, .. }: &Layout) -> bool {
        let sharding = match choice.sharding {
            Sharding::None => false,
            Sharding::Optimizer | Sharding::Full => grid.shards == 1,
            Sharding::Hybrid => grid.shards == 1 || grid.copies == 1,
        };
        let recompute =
            choice.recompute == Recompute::Selective && job.has_flash && grid.tensor == 1;
        sharding && self.sharding.is_none() || recompute && self.recompute.is_none()
    }
}

/// What would fit, given that none of `layouts` does.
fn advise(job: &Job, machines: &Machines, fixed: Fixed, layouts: &[Layout]) -> String {
    let bytes = |layout: &Layout| Memory::of(job, layout).total();
    let smallest = |fixed: Fixed, gpus| {
        let layouts = fixed.layouts(job, &Machines { gpus, ..machines.clone() }).ok()?;
        layouts.into_iter().min_by_key(bytes).filter(|layout| fits(job, layout))
    };
    let doubled = || {
        std::iter::successors(Some(2 * machines.gpus), |gpus| Some(2 * gpus))
            .take_while(|&gpus| gpus <= MAX_GPUS)
    };
    let open = Fixed::default();
    let here = if fixed == open { None } else { smallest(open, machines.gpus) };
    let larger = doubled().find_map(|gpus| smallest(fixed, gpus)).or_else(|| match here {
        None if fixed != open => doubled().find_map(|gpus| smallest(open, gpus)),
        _ => None,
    });
    let ways: Vec<_> = (here.iter().chain(&larger))
        .map(|layout| format!("--gpus {} {}", layout.grid.gpus(), layout.choice))
        .collect();
    let remedy = match ways.is_empty() {
        true => "More GPUs do not help at this batch; it takes that much --memory, a shorter \
                 --sequence or a smaller model"
            .to_owned(),
        false => format!("It would fit with {}", ways.join(", or with ")),
    };
    format!(
        "With --gpus {} it does not fit: a GPU needs at least {} and has {}. {remedy}.",
        machines.gpus,
        show_bytes(layouts.iter().map(bytes).min().unwrap_or(0) as f64),
        show_bytes(job.gpu.memory),
    )
}

fn fits(job: &Job, layout: &Layout) -> bool {
    Memory::of(job, layout).fits(job)
}

/// The given size, or else 1 and the other divisors of `whole` up to `most`.
fn divisors(given: Option<usize>, whole: usize, most: usize) -> Vec<usize> {
    let all = || (1..=most.min(whole).max(1)).filter(|&size| whole.is_multiple_of(size)).collect();
    given.map_or_else(all, |size| vec![size])
}

fn kinds<T: ValueEnum + Copy + PartialEq + 'static>(given: Option<T>) -> impl Iterator<Item = T> {
    T::value_variants().iter().copied().filter(move |&kind| given.is_none_or(|given| given == kind))
}
