//! The transfers of a layout: who makes them, how large they are, and how long each takes alone.

use super::grid::{Group, Spread, gcd};
use super::layout::{Layout, Recompute};
use super::probe::{Probe, Timing};
use super::schedule::{Direction, Pass};
use super::workload::{BF16, Machines, Workload};
use crate::network::Pattern::{self, Allgather, Allreduce, Alltoall, ReduceScatter};
use crate::{Op, Result, Worker};

#[derive(Clone, Copy)]
pub struct GroupCall {
    pattern: Pattern,
    pub group: Group,
    bytes: f64,
    pub timing: Timing,
}

impl GroupCall {
    /// Makes the call, with the bytes of so many. Single bytes stand for the payload.
    pub async fn make(&self, group: &Worker, times: usize) -> Result<()> {
        let whole = group.scaled(times as f64 * self.bytes);
        let part = group.scaled(times as f64 * self.bytes / group.world_size() as f64);
        match self.pattern {
            Allgather => part.allgather(0u8).await.map(drop),
            ReduceScatter => whole.reduce_scatter(vec![0u8], Op::Sum).await.map(drop),
            Alltoall => part.alltoall(vec![0u8; group.world_size()]).await.map(drop),
            _ => whole.allreduce(&mut 0u8, Op::Sum).await,
        }
    }
}

/// The kinds of parallelism that split a layer's work.
#[derive(Clone, Copy)]
pub enum Split {
    Tensor,
    Context,
    Expert,
}

/// A call that a layer's next product waits for. It has only the bytes that are not hidden.
pub struct Join {
    pub split: Split,
    pub call: GroupCall,
    /// How often a layer makes it in each `Direction`.
    pub times: [usize; 2],
}

/// The calls of one stage. A call is left out if its group has only one member.
#[derive(Default)]
pub struct StageTraffic {
    pub joins: Vec<Join>,
    /// These three are for a mean layer, with an even share of the embeddings.
    gathers: Vec<GroupCall>,
    scatters: Vec<GroupCall>,
    allreduces: Vec<GroupCall>,
    /// The averaging of all of a GPU's weights, if sites do not sum their gradients.
    pub syncs: Vec<GroupCall>,
    /// Whether each pass gathers the weights anew.
    splits_weights: bool,
}

pub struct LayoutTraffic {
    /// Stages differ in how they lie on the nodes. After these they repeat.
    stages: Vec<StageTraffic>,
    /// What a GPU sends to the next stage.
    pub message_bytes: f64,
    /// From each stage to the next, and from the last to the first. It is empty for one stage.
    pub messages: Vec<Timing>,
}

impl LayoutTraffic {
    pub fn of(job: &Workload, machines: &Machines, layout: &Layout, probe: &mut Probe) -> Self {
        let Layout { grid, pipeline, tensor, .. } = *layout;
        let unlike = (machines.node() / gcd(machines.node(), grid.stage_size)).min(pipeline);
        let stages = (0..unlike).map(|stage| StageTraffic::of(job, layout, stage, probe)).collect();
        let message_bytes = BF16 * layout.tokens(job) * job.model.hidden as f64 / tensor as f64;
        let message = |stage| probe.message(grid, [stage, (stage + 1) % pipeline], message_bytes);
        let messages = (0..if pipeline > 1 { pipeline } else { 0 }).map(message).collect();
        Self { stages, message_bytes, messages }
    }

    pub fn of_stage(&self, stage: usize) -> &StageTraffic {
        &self.stages[stage % self.stages.len()]
    }
}

impl StageTraffic {
    fn of(job: &Workload, layout: &Layout, stage: usize, probe: &mut Probe) -> Self {
        let mut call = |pattern, group: Group, bytes| {
            (group.members() > 1).then(|| {
                let timing = probe.collective(layout.grid, stage, (pattern, group), bytes);
                GroupCall { pattern, group, bytes, timing }
            })
        };
        let mut traffic =
            Self { splits_weights: layout.splits_weights(job.pace()), ..Self::default() };
        for (split, pattern, group, bytes, times) in joins(job, layout) {
            let join = call(pattern, group, bytes).map(|call| Join { split, call, times });
            traffic.joins.extend(join);
        }

        let Layout { grid, pipeline, .. } = *layout;
        let all = job.model.all_parameters();
        for (parameters, spread) in [(all.common, grid.common), (all.routed, grid.routed)] {
            if parameters == 0 {
                continue;
            }
            let Spread { parts, shards } = spread;
            let weights = BF16 * parameters as f64 / parts as f64;
            let layer = weights / job.model.layers as f64;
            let sharing = Group::in_site(parts, shards, "shards");
            traffic.gathers.extend(call(Allgather, sharing, layer));
            traffic.scatters.extend(call(ReduceScatter, sharing, layer));

            let stride = sharing.span();
            let mut copies = Group::in_site(stride, grid.stage_size / stride, "gradients");
            if job.sync_every == 1 {
                copies.sites = grid.sites;
            } else {
                let sites = Group { sites: grid.sites, ..Group::in_site(1, 1, "weights") };
                traffic.syncs.extend(call(Allreduce, sites, weights / (pipeline * shards) as f64));
            }
            traffic.allreduces.extend(call(Allreduce, copies, layer / shards as f64));
        }
        traffic
    }

    /// The groups that have traffic, some of them twice. They are the same for every stage.
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        let joins = self.joins.iter().map(|join| &join.call);
        joins.chain(&self.gathers).chain(&self.allreduces).chain(&self.syncs).map(|call| call.group)
    }

    /// The seconds of a layer's joins in one pass.
    pub fn join_seconds(&self, direction: Direction) -> f64 {
        let seconds = |join: &Join| join.times[direction as usize] as f64 * join.call.timing.total;
        self.joins.iter().map(seconds).sum()
    }

    /// What must bring a layer's weights before the pass reaches it. With a sharded optimizer alone,
    /// that is the result of the last step's update.
    pub fn before_layer(&self, pass: Pass) -> impl Iterator<Item = &GroupCall> {
        let is_first = pass.direction == Direction::Forward && pass.is_first;
        only_if(self.splits_weights || is_first, &self.gathers).iter()
    }

    /// What sums a layer's gradients once the pass has left it. A GPU that has room for whole
    /// gradients collects them until the last micro-batch.
    pub fn after_layer(&self, pass: Pass) -> impl Iterator<Item = &GroupCall> {
        let is_backward = pass.direction == Direction::Backward;
        let is_last = is_backward && pass.is_last;
        let scatters = only_if(is_last || is_backward && self.splits_weights, &self.scatters);
        scatters.iter().chain(only_if(is_last, &self.allreduces))
    }

    /// The computing of a pass through two or more layers that has no traffic to hide: the first
    /// layer has no gradients to send yet, and the last has no weights to fetch.
    pub fn hiding_nothing(&self, pass: Pass, layer_seconds: f64) -> f64 {
        let before = seconds(self.before_layer(pass));
        let after = seconds(self.after_layer(pass));
        (layer_seconds - before).max(0.0) + (layer_seconds - after).max(0.0)
    }
}

/// The time of these calls, one after the other.
pub fn seconds<'a>(calls: impl IntoIterator<Item = &'a GroupCall>) -> f64 {
    calls.into_iter().map(|call| call.timing.total).sum()
}

fn only_if(holds: bool, calls: &[GroupCall]) -> &[GroupCall] {
    if holds { calls } else { &[] }
}

/// What each `Join` of a layer is made from, with its bytes.
fn joins(job: &Workload, layout: &Layout) -> Vec<(Split, Pattern, Group, f64, [usize; 2])> {
    let Layout { tensor, context, expert, .. } = *layout;
    let model = &job.model;
    let tokens = layout.tokens(job);
    let exposed = 1.0 - job.pace().hidden_share;
    let again = usize::from(layout.recompute == Recompute::Full);
    let twice = [2, 2 + 2 * again];
    let mut joins = Vec::new();

    // Attention and the feed-forward layer each end in a sum over the GPUs that split them.
    let group = Group::in_site(1, tensor, "activations");
    let bytes = exposed * BF16 * tokens * model.hidden as f64;
    let sums: &[_] =
        if layout.sequence_parallel { &[Allgather, ReduceScatter] } else { &[Allreduce] };
    joins.extend(sums.iter().map(|&pattern| (Split::Tensor, pattern, group, bytes, twice)));

    // Attention needs the keys and values of the whole sequence each way, and their gradients return.
    let group = Group::in_site(tensor, context, "keys and values");
    let bytes = BF16 * tokens * (context * model.kv_width()) as f64 / tensor as f64;
    joins.push((Split::Context, Allgather, group, bytes, [1, 1 + again]));
    joins.push((Split::Context, ReduceScatter, group, bytes, [0, 1]));

    // Tokens go to their experts, and come back.
    let group = Group::in_site(layout.expert_tensor(), expert, "routed tokens");
    let bytes = exposed * BF16 * layout.own_tokens(job) * model.routed_width();
    joins.push((Split::Expert, Alltoall, group, bytes, twice));
    joins
}
