//! Runs the trainer on a layout, in as much detail as a budget of calls allows.
//!
//! A large step has hundreds of millions of calls. Three things make it cheap: replicas that are
//! alike run their passes once, calls are made in less [`Fidelity`], and a long row of micro-batches is
//! extrapolated from two shorter ones.

use std::path::Path;

use serde::Serialize;

use super::traffic::{LayoutTraffic, Probe};
use super::trainer::{self, Fidelity, Script};
use super::{Layout, Machines, computing};
use crate::error::require;
use crate::{Error, ErrorKind, Result, Run};

/// The calls of all workers together that a layout should take, and the most that it may.
pub const BUDGET: usize = 100_000;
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

impl<'a> Script<'a> {
    /// A script with every call of every GPU.
    pub fn new(layout: Layout, probe: &mut Probe<'a>) -> Result<Self> {
        let Probe { job, machines, .. } = *probe;
        let traffic = LayoutTraffic::of(&layout, probe)?;
        require(computing::estimate(job, machines, &layout, &traffic) <= MAX_STEP_SECONDS, || {
            format!("a step with {layout} would take over a year; check the sizes and the rates")
        })?;
        let chunks = computing::chunks(job, &layout);
        let is_active = vec![true; layout.data];
        Ok(Self { job, machines, layout, chunks, traffic, detail: Fidelity::EveryLayer, is_active })
    }

    /// The parts of a step, from about `budget` calls.
    pub fn times(mut self, budget: usize) -> Result<Times> {
        self.is_active = self.distinct_replicas();
        self.join_layers_above(budget);
        let all = self.layout.micro_batches;
        // A pipeline repeats itself with each round of micro-batches. The first and the last
        // micro-batch have traffic of their own, so even the shorter run needs both.
        let short = self.whole_rounds(budget / 3).max(2);
        let simulated = all.min(3 * short);
        // With noise, it matters that replicas wait for each other in every pass.
        if self.calls(simulated) > 10 * budget && self.machines.noise.is_none() {
            self.detail = Fidelity::Ends;
        }
        let why = "lower `gpus`, `pipeline` or `interleave`, or leave out `noise`";
        self.check_calls(simulated, MAX_CALLS, why)?;
        if simulated == all {
            return self.measure(all);
        }
        let at = (all - short) as f64 / short as f64;
        Ok(self.measure(short)?.extrapolate(&self.measure(2 * short)?, at))
    }

    /// A run of every GPU for a timeline, and the number of micro-batches that it was cut to.
    pub fn picture(mut self, trace: Option<&Path>) -> Result<(Run<()>, usize)> {
        self.join_layers_above(3 * BUDGET);
        let shown = self.whole_rounds(3 * BUDGET).min(self.layout.micro_batches);
        self.layout.micro_batches = shown;
        let why = "that is too many for a timeline, so draw fewer `gpus`";
        self.check_calls(shown, MAX_TIMELINE_CALLS, why)?;
        let mut cluster = self.machines.cluster().keep_timeline(true);
        if let Some(file) = trace {
            cluster = cluster.trace_to(file);
        }
        Ok((cluster.run(async |w| trainer::train(&w, &self).await.map(drop))?, shown))
    }

    fn join_layers_above(&mut self, budget: usize) {
        if self.calls(self.layout.micro_batches) > budget {
            self.detail = Fidelity::EveryChunk;
        }
    }

    /// The micro-batches of as many whole rounds as `budget` calls allow, and of at least one.
    fn whole_rounds(&self, budget: usize) -> usize {
        (budget / self.calls(1) / self.layout.pipeline).max(1) * self.layout.pipeline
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

    fn measure(&mut self, micro_batches: usize) -> Result<Times> {
        self.layout.micro_batches = micro_batches;
        let run = self.machines.cluster().run(async |w| trainer::train(&w, self).await)?;
        let end = run.outputs().iter().map(|spent| spent.end).max().unwrap_or_default();
        let weights = self.weights();
        let mut times = Times::default();
        for (rank, (spent, stats)) in run.outputs().iter().zip(run.workers()).enumerate() {
            let weight = weights[self.layout.grid.replica(rank)];
            let data = spent.computing_or_data.saturating_sub(stats.computing);
            let busy = spent.computing_or_data + spent.tensor + spent.pipeline;
            times.computing += weight * stats.computing.as_secs_f64();
            times.tensor += weight * spent.tensor.as_secs_f64();
            times.pipeline += weight * spent.pipeline.as_secs_f64();
            times.data += weight * data.as_secs_f64();
            times.bubble += weight * (end - spent.start - busy).as_secs_f64();
        }
        times.sites = (run.elapsed() - end).as_secs_f64() / self.job.sync_every as f64;
        Ok(times)
    }

    /// Gives for each replica what one of its GPUs counts for in a mean over all. The active ones without
    /// a straggler also stand for those that did not run.
    fn weights(&self) -> Vec<f64> {
        let is_active = &self.is_active;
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

    /// This is a rough count for so many micro-batches, over all workers.
    fn calls(&self, micro_batches: usize) -> usize {
        let Layout { sharding, grid, data, .. } = self.layout;
        let chunks = self.chunks.len();
        let blocks =
            if self.detail == Fidelity::EveryLayer { self.job.model.layers } else { chunks };
        let messages = 4 * (chunks - 1);
        let active = self.is_active.iter().filter(|&&is_active| is_active).count();
        let passes = active * (messages + blocks * (2 + 4 * self.traffic.tensor.len()));
        let sharded = match sharding.splits_weights() && grid.shards > 1 {
            true if self.detail != Fidelity::Ends => 3 * (blocks + chunks),
            // Only the first and the last micro-batch call other replicas.
            _ => (2 * blocks).div_ceil(self.layout.micro_batches),
        };
        (grid.tensor * (passes + data * sharded)).saturating_mul(micro_batches)
    }

    fn check_calls(&self, micro_batches: usize, most: usize, advice: &str) -> Result<()> {
        let calls = self.calls(micro_batches);
        if calls > most {
            let why = format!("takes about {calls} calls, and the limit is {most}; {advice}");
            return Err(Error::new(ErrorKind::Limit, format!("a step with {} {why}", self.layout)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
