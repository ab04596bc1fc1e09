//! Runs the trainer on a layout, in as much detail as a budget of calls allows.
//!
//! A large step has hundreds of millions of calls. Three things make it cheap: replicas that are
//! alike run their passes once, calls are made in less [`Fidelity`], and a long row of micro-batches is
//! extrapolated from two shorter ones.

use std::path::Path;

use serde::Serialize;

use super::computing::{self, Chunk};
use super::estimate;
use super::layout::Layout;
use super::traffic::{LayoutTraffic, Probe};
use super::trainer::{self, Fidelity, Script};
use super::workload::{Machines, Workload};
use crate::{Error, ErrorKind, Result, Run};

/// The calls of all workers together that a layout should take, and the most that it may.
const BUDGET: usize = 100_000;
const MAX_CALLS: usize = 100_000_000;
/// The most calls that a timeline may hold.
const MAX_TIMELINE_CALLS: usize = 4_000_000;
const MAX_STEP_SECONDS: f64 = 365.0 * 86_400.0;

/// The parts of a step, in seconds, as a mean over the GPUs. Traffic counts only where no computing
/// hides it, and the wait for a straggler counts under the traffic that it holds up.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Times {
    /// The passes and the optimizer's update.
    pub computing: f64,
    /// The traffic between GPUs that split a matrix.
    pub tensor: f64,
    /// The messages between stages.
    pub pipeline: f64,
    /// The traffic between replicas, with any gradients that cross sites.
    pub data: f64,
    /// A step's share of the averaging between sites that train apart.
    pub sites: f64,
    /// The time in which a stage is idle.
    pub bubble: f64,
}

impl Times {
    fn parts(&self) -> [f64; 6] {
        [self.computing, self.tensor, self.pipeline, self.data, self.sites, self.bubble]
    }

    pub(super) fn total(&self) -> f64 {
        self.parts().iter().sum()
    }

    /// The point on the line from `self`, at 0, through `next`, at 1.
    fn extrapolate(&self, next: &Times, at: f64) -> Times {
        let [from, to] = [self, next].map(Times::parts);
        let [computing, tensor, pipeline, data, sites, bubble] =
            std::array::from_fn(|part| (from[part] + at * (to[part] - from[part])).max(0.0));
        Times { computing, tensor, pipeline, data, sites, bubble }
    }
}

pub struct StepSimulation<'a> {
    job: &'a Workload,
    machines: &'a Machines,
    layout: Layout,
    chunks: Vec<Chunk>,
    traffic: LayoutTraffic,
}

impl<'a> StepSimulation<'a> {
    pub fn new(
        job: &'a Workload,
        machines: &'a Machines,
        layout: Layout,
        probe: &mut Probe,
    ) -> Result<Self> {
        let traffic = LayoutTraffic::of(job, &layout, probe)?;
        if estimate::seconds(job, machines, &layout, &traffic) > MAX_STEP_SECONDS {
            let why = "would take over a year; check the sizes and the rates";
            return Err(Error::invalid(format!("a step with {layout} {why}")));
        }
        Ok(Self { job, machines, layout, chunks: computing::chunks(job, &layout), traffic })
    }

    pub fn times(&self) -> Result<Times> {
        self.times_within(BUDGET)
    }

    fn times_within(&self, budget: usize) -> Result<Times> {
        let mut step = self.step(self.distinct_replicas(), budget);
        let all = self.layout.micro_batches;
        // A pipeline repeats itself with each round of micro-batches. The first and the last
        // micro-batch have traffic of their own, so even the shorter run needs both.
        let short = self.whole_rounds(budget / 3 / calls_per_micro_batch(&step)).max(2);
        // With noise, it matters that replicas wait for each other in every pass.
        let calls = calls_per_micro_batch(&step).saturating_mul(all.min(3 * short));
        if calls > 10 * budget && self.machines.noise.is_none() {
            step.detail = Fidelity::Ends;
        }
        let why = "lower `gpus`, `pipeline` or `interleave`, or leave out `noise`";
        check_calls(&step, all.min(3 * short), MAX_CALLS, why)?;
        let mut measure = |micro_batches| {
            step.layout.micro_batches = micro_batches;
            self.measure(&step)
        };
        if all <= 3 * short {
            return measure(all);
        }
        Ok(measure(short)?.extrapolate(&measure(2 * short)?, (all - short) as f64 / short as f64))
    }

    /// A run of every GPU for a timeline, and the number of micro-batches that it was cut to.
    pub fn picture(&self, trace: Option<&Path>) -> Result<(Run<()>, usize)> {
        let mut step = self.step(vec![true; self.layout.data], 3 * BUDGET);
        let shown = self.whole_rounds(3 * BUDGET / calls_per_micro_batch(&step));
        step.layout.micro_batches = shown.min(self.layout.micro_batches);
        let why = "that is too many for a timeline, so draw fewer `gpus`";
        check_calls(&step, step.layout.micro_batches, MAX_TIMELINE_CALLS, why)?;
        let mut cluster = self.machines.cluster().keep_timeline(true);
        if let Some(file) = trace {
            cluster = cluster.trace_to(file);
        }
        let run = cluster.run(async |w| trainer::train(&w, &step).await.map(drop))?;
        Ok((run, step.layout.micro_batches))
    }

    fn step(&self, is_active: Vec<bool>, budget: usize) -> Script<'_> {
        let Self { job, layout, chunks, traffic, .. } = self;
        let step = Script {
            job,
            layout: *layout,
            chunks,
            traffic,
            detail: Fidelity::EveryLayer,
            is_active,
        };
        let calls = calls_per_micro_batch(&step).saturating_mul(layout.micro_batches);
        if calls > budget { Script { detail: Fidelity::EveryChunk, ..step } } else { step }
    }

    fn whole_rounds(&self, micro_batches: usize) -> usize {
        (micro_batches / self.layout.grid.stages).max(1) * self.layout.grid.stages
    }

    /// The replicas of the first node, which share its links, and those with a straggler. With noise
    /// no two are alike.
    fn distinct_replicas(&self) -> Vec<bool> {
        let Machines { noise, stragglers, .. } = self.machines;
        let in_node = self.machines.node().div_ceil(self.layout.grid.tensor);
        let is_distinct = |replica| replica < in_node || noise.is_some();
        let mut distinct: Vec<_> = (0..self.layout.data).map(is_distinct).collect();
        // One more makes sure of a replica at the usual speed, even if a straggler is a fast one.
        if let Some(next) = distinct.get_mut(in_node).filter(|_| !stragglers.is_empty()) {
            *next = true;
        }
        for &(rank, _) in stragglers {
            distinct[self.layout.grid.replica(rank)] = true;
        }
        distinct
    }

    fn measure(&self, step: &Script) -> Result<Times> {
        let run = self.machines.cluster().run(async |w| trainer::train(&w, step).await)?;
        let ledgers = run.outputs();
        let end = ledgers.iter().map(|ledger| ledger.end).max().unwrap_or_default();
        let weights = self.weights(&step.is_active);
        let mut times = Times::default();
        for (rank, (ledger, stats)) in ledgers.iter().zip(run.workers()).enumerate() {
            let weight = weights[self.layout.grid.replica(rank)];
            let data = ledger.computing_or_data.saturating_sub(stats.computing);
            let busy = ledger.computing_or_data + ledger.tensor + ledger.pipeline;
            times.computing += weight * stats.computing.as_secs_f64();
            times.tensor += weight * ledger.tensor.as_secs_f64();
            times.pipeline += weight * ledger.pipeline.as_secs_f64();
            times.data += weight * data.as_secs_f64();
            times.bubble += weight * (end - ledger.start - busy).as_secs_f64();
        }
        times.sites = (run.elapsed() - end).as_secs_f64() / self.job.sync_every as f64;
        Ok(times)
    }

    /// Gives for each replica what one of its GPUs counts for in a mean over all. The active ones without
    /// a straggler also stand for those that did not run.
    fn weights(&self, is_active: &[bool]) -> Vec<f64> {
        let mut is_usual = is_active.to_vec();
        for &(rank, _) in &self.machines.stragglers {
            is_usual[self.layout.grid.replica(rank)] = false;
        }
        if !is_usual.contains(&true) {
            is_usual = is_active.to_vec();
        }
        let count = |flags: &[bool]| flags.iter().filter(|&&flag| flag).count() as f64;
        let twins = (is_active.len() as f64 - count(is_active)) / count(&is_usual);
        let weight = |(&is_active, is_usual)| {
            (f64::from(is_active) + f64::from(is_usual) * twins) / self.machines.gpus as f64
        };
        is_active.iter().zip(is_usual).map(weight).collect()
    }
}

/// This is a rough count, over all workers.
fn calls_per_micro_batch(step: &Script) -> usize {
    let Layout { sharding, grid, .. } = step.layout;
    let blocks =
        if step.detail == Fidelity::EveryLayer { step.job.model.layers } else { step.chunks.len() };
    let messages = 4 * (step.chunks.len() - 1);
    let active = step.is_active.iter().filter(|&&is_active| is_active).count();
    let passes = active * (messages + blocks * (2 + 4 * step.traffic.tensor.len()));
    let sharded = match sharding.splits_weights() && grid.shards > 1 {
        true if step.detail != Fidelity::Ends => 3 * (blocks + step.chunks.len()),
        // Only the first and the last micro-batch call other replicas.
        _ => (2 * blocks).div_ceil(step.layout.micro_batches),
    };
    grid.tensor * (passes + step.layout.data * sharded)
}

fn check_calls(step: &Script, micro_batches: usize, most: usize, advice: &str) -> Result<()> {
    let calls = calls_per_micro_batch(step).saturating_mul(micro_batches);
    if calls > most {
        let why = format!("takes about {calls} calls, and the limit is {most}; {advice}");
        return Err(Error::new(ErrorKind::Limit, format!("a step with {} {why}", step.layout)));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
