//! Runs the trainer on a layout, in as much detail as a budget of calls allows.
//!
//! A large step has hundreds of millions of calls. Three short cuts make it cheap: the cluster is
//! [folded](Fold), the layers of a chunk are joined, and a long row of micro-batches is extrapolated
//! from two shorter ones.

use std::path::Path;

use serde::Serialize;

use super::fold::{Fold, Slowdown};
use super::probe::Probe;
use super::schedule::{Direction, Pass};
use super::traffic::{LayoutTraffic, Split};
use super::trainer::{self, Script};
use super::{Layout, Machines, Workload, computing, formula};
use crate::error::require;
use crate::{Error, ErrorKind, Result, Run};

/// The calls of all workers together that a layout should take, and the most that it may.
pub const BUDGET: usize = 30_000;
const MAX_CALLS: usize = 100_000_000;
/// The same for a timeline.
const TIMELINE_BUDGET: usize = 300_000;
const MAX_TIMELINE_CALLS: usize = 4_000_000;
const MAX_STEP_SECONDS: f64 = 365.0 * 86_400.0;

/// The parts of a step, in seconds, as a mean over the GPUs. Traffic counts only where no computing
/// hides it, and the wait for a straggler counts under the traffic that it holds up.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Times {
    /// The passes and the optimizer's update, with any wait for the host's launches.
    pub computing: f64,
    /// The traffic between GPUs that split a matrix.
    pub tensor: f64,
    /// The traffic between GPUs that split a sequence.
    pub context: f64,
    /// The tokens' way to their experts and back.
    pub expert: f64,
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
    /// Each part, with its name.
    pub fn parts(&self) -> [(&'static str, f64); 8] {
        [
            ("computing", self.computing),
            ("tensor", self.tensor),
            ("context", self.context),
            ("expert", self.expert),
            ("pipeline", self.pipeline),
            ("data", self.data),
            ("sites", self.sites),
            ("bubble", self.bubble),
        ]
    }

    pub(super) fn total(&self) -> f64 {
        self.parts().iter().map(|(_, seconds)| seconds).sum()
    }

    /// The point on the line from `self`, at 0, through `next`, at 1.
    pub(super) fn extrapolate(&self, next: &Times, at: f64) -> Times {
        let [from, to] = [self, next].map(|times| times.parts().map(|(_, seconds)| seconds));
        let [computing, tensor, context, expert, pipeline, data, sites, bubble] =
            std::array::from_fn(|part| (from[part] + at * (to[part] - from[part])).max(0.0));
        Times { computing, tensor, context, expert, pipeline, data, sites, bubble }
    }
}

impl<'a> Script<'a> {
    /// A script with every call of every GPU.
    pub fn new(
        job: &'a Workload,
        machines: &'a Machines,
        layout: Layout,
        probe: &mut Probe,
    ) -> Result<Self> {
        require(formula::step_seconds(job, machines, &layout, probe) <= MAX_STEP_SECONDS, || {
            format!("a step with {layout} would take over a year; check the sizes and the rates")
        })?;
        let traffic = LayoutTraffic::of(job, machines, &layout, probe);
        let chunks = computing::chunks(job, &layout, &traffic);
        Ok(Self { job, machines, layout, chunks, traffic, joins_layers: false, fold: None })
    }

    /// The parts of a step, from about `budget` calls.
    pub fn times(mut self, budget: usize) -> Result<Times> {
        // With noise no two replicas are alike.
        if self.machines.noise.is_none() {
            self.fold = Some(Fold::new(self.machines, &self.layout));
        }
        let all = self.layout.micro_batches;
        // A pipeline repeats itself with each round of micro-batches. The first and the last round
        // have traffic of their own, so even the shorter run needs both.
        let least = 2 * self.layout.pipeline;
        self.joins_layers = self.calls(all.min(3 * least)) > budget;
        let short = self.whole_rounds(budget / 3).max(least);
        let simulated = all.min(3 * short);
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
        self.joins_layers = self.calls(self.layout.micro_batches) > TIMELINE_BUDGET;
        let shown = self.whole_rounds(TIMELINE_BUDGET).min(self.layout.micro_batches);
        self.layout.micro_batches = shown;
        let why = "that is too many for a timeline, so draw fewer `gpus`";
        self.check_calls(shown, MAX_TIMELINE_CALLS, why)?;
        let mut cluster = self.machines.cluster().keep_timeline(true);
        if let Some(file) = trace {
            cluster = cluster.trace_to(file);
        }
        Ok((cluster.run(async |w| trainer::train(&w, &self).await.map(drop))?, shown))
    }

    /// The micro-batches of as many whole rounds as `budget` calls allow, and of at least one.
    fn whole_rounds(&self, budget: usize) -> usize {
        (budget / self.calls(1) / self.layout.pipeline).max(1) * self.layout.pipeline
    }

    fn measure(&mut self, micro_batches: usize) -> Result<Times> {
        self.layout.micro_batches = micro_batches;
        let cluster = self.fold.as_ref().map_or_else(|| self.machines.cluster(), Fold::cluster);
        let run = cluster.run(async |w| trainer::train(&w, self).await)?;
        let end = run.outputs().iter().flatten().map(|spent| spent.end).max().unwrap_or_default();
        let mut times = Times::default();
        for (rank, (spent, stats)) in run.outputs().iter().zip(run.workers()).enumerate() {
            let Some(spent) = spent else { continue };
            let mut weight = 1.0 / self.machines.gpus as f64;
            let mut computing = stats.computing.as_secs_f64();
            let mut joins = spent.joins.map(|time| time.as_secs_f64());
            if let Some(role) = self.fold.as_ref().and_then(|fold| fold.role(rank)) {
                weight *= (role.replicas * self.layout.grid.replica_size) as f64;
                // The worker keeps the pace of its slowest GPU, for which the others wait.
                let Slowdown { most, mean } = role.slowdown;
                let split = if self.layout.tensor > 1 { Split::Tensor } else { Split::Context };
                joins[split as usize] += computing * (1.0 - mean / most);
                computing *= mean / most;
            }
            let data = spent.computing_or_data.saturating_sub(stats.computing);
            let busy = spent.computing_or_data + spent.joins.iter().sum() + spent.pipeline;
            times.computing += weight * computing;
            times.tensor += weight * joins[Split::Tensor as usize];
            times.context += weight * joins[Split::Context as usize];
            times.expert += weight * joins[Split::Expert as usize];
            times.pipeline += weight * spent.pipeline.as_secs_f64();
            times.data += weight * data.as_secs_f64();
            times.bubble += weight * (end - spent.start - busy).as_secs_f64();
        }
        times.sites = (run.elapsed() - end).as_secs_f64() / self.job.sync_every as f64;
        Ok(times)
    }

    /// This is a rough count for so many micro-batches, over all workers.
    fn calls(&self, micro_batches: usize) -> usize {
        let Layout { gpus, pipeline, .. } = self.layout;
        let traffic = self.traffic.of_stage(0);
        let chunks = self.chunks.len();
        let blocks = if self.joins_layers { chunks } else { self.job.model.layers };
        let pass =
            Pass { direction: Direction::Backward, chunk: 0, is_first: false, is_last: false };
        let sharded = 3 * traffic.before_layer(pass).count() * (blocks + chunks);
        let joins = traffic.joins.len() * if self.fold.is_some() { 2 } else { 4 };
        let pipelines = self.fold.as_ref().map_or(gpus / pipeline, Fold::kinds);
        (pipelines * (4 * (chunks - 1) + blocks * (2 + joins) + sharded))
            .saturating_mul(micro_batches)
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
