//! The transfers of a layout: who makes them, how large they are, and how long each takes alone.

use std::collections::HashMap;

use super::grid::{Grid, Group};
use super::layout::{Layout, Recompute};
use super::schedule::{Direction, Pass};
use super::workload::{BF16, Machines, Workload};
use crate::{Cluster, Op, Result, Worker};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum GroupOp {
    Allgather,
    ReduceScatter,
    Allreduce,
}

impl GroupOp {
    /// Makes the call. One byte stands for the payload, whose whole has `bytes`.
    pub async fn call(self, group: &Worker, bytes: f64) -> Result<()> {
        match self {
            Self::Allgather => {
                group.scaled(bytes / group.world_size() as f64).allgather(0u8).await.map(drop)
            }
            Self::ReduceScatter => {
                group.scaled(bytes).reduce_scatter(vec![0u8], Op::Sum).await.map(drop)
            }
            Self::Allreduce => group.scaled(bytes).allreduce(&mut 0u8, Op::Sum).await,
        }
    }
}

#[derive(Clone, Copy)]
pub struct GroupCall {
    pub collective: GroupOp,
    pub group: Group,
    pub bytes: f64,
    /// Its time when all groups of its kind make it at once, and there is no other traffic.
    pub seconds: f64,
}

/// A transfer is left out if its group has only one member.
pub struct LayoutTraffic {
    layout: Layout,
    /// What joins the parts of attention's result, or of the feed-forward layer's.
    pub tensor: Vec<GroupCall>,
    /// These three are for one layer, with an even share of the embeddings.
    gather: Option<GroupCall>,
    scatter: Option<GroupCall>,
    allreduce: Option<GroupCall>,
    /// The averaging of all of a GPU's weights, if sites do not sum their gradients.
    pub sync: Option<GroupCall>,
    /// What a GPU sends to the next stage.
    pub message_bytes: f64,
    pub message_seconds: f64,
}

impl LayoutTraffic {
    pub fn of(layout: &Layout, probe: &mut Probe) -> Result<Self> {
        use GroupOp::{Allgather, Allreduce, ReduceScatter};
        let grid = layout.grid;
        let job @ Workload { model, .. } = probe.job;
        let activations = BF16 * layout.tokens(job) * model.hidden as f64;
        let weights = BF16 * model.parameters() as f64 / grid.tensor as f64;
        let layer = weights / model.layers as f64;
        let joins: &[_] = match layout.recompute {
            Recompute::Selective => &[Allgather, ReduceScatter],
            _ => &[Allreduce],
        };
        let (copies, sync) = if job.sync_every == 1 {
            (Group::CopiesAndSites, None)
        } else {
            let held = weights / (grid.stages * grid.shards) as f64;
            (Group::Copies, probe.transfer(grid, Allreduce, Group::Sites, held)?)
        };
        let join = |&collective| probe.transfer(grid, collective, Group::Tensor, activations);
        let message_bytes = activations / grid.tensor as f64;
        Ok(Self {
            layout: *layout,
            tensor: joins.iter().map(join).filter_map(Result::transpose).collect::<Result<_>>()?,
            gather: probe.transfer(grid, Allgather, Group::Shards, layer)?,
            scatter: probe.transfer(grid, ReduceScatter, Group::Shards, layer)?,
            allreduce: probe.transfer(grid, Allreduce, copies, layer / grid.shards as f64)?,
            sync,
            message_bytes,
            message_seconds: probe.message(grid, message_bytes)?,
        })
    }

    /// The groups that have traffic.
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        let transfers = [self.tensor.first().copied(), self.gather, self.allreduce, self.sync];
        transfers.into_iter().flatten().map(|transfer| transfer.group)
    }

    /// How often a layer needs the transfers of `tensor` in one pass.
    pub fn joins_per_layer(&self, direction: Direction) -> usize {
        match (direction, self.layout.recompute) {
            (Direction::Backward, Recompute::Full) => 4,
            _ => 2,
        }
    }

    /// What must bring a layer's weights before the pass reaches it. With a sharded optimizer alone,
    /// that is the result of the last step's update.
    pub fn before_layer(&self, pass: Pass) -> Option<GroupCall> {
        let is_first = pass.direction == Direction::Forward && pass.is_first;
        self.gather.filter(|_| self.layout.sharding.splits_weights() || is_first)
    }

    /// What sums a layer's gradients once the pass has left it. A GPU that has room for whole
    /// gradients collects them until the last micro-batch.
    pub fn after_layer(&self, pass: Pass) -> impl Iterator<Item = GroupCall> + use<> {
        let is_backward = pass.direction == Direction::Backward;
        let is_last = is_backward && pass.is_last;
        let scatters = is_last || is_backward && self.layout.sharding.splits_weights();
        self.scatter.filter(|_| scatters).into_iter().chain(self.allreduce.filter(|_| is_last))
    }

    /// The computing of a pass through two or more layers that has no traffic to hide: the first
    /// layer has no gradients to send yet, and the last has no weights to fetch.
    pub fn hiding_nothing(&self, pass: Pass, layer_seconds: f64) -> f64 {
        let before = self.before_layer(pass).map_or(0.0, |transfer| transfer.seconds);
        let after: f64 = self.after_layer(pass).map(|transfer| transfer.seconds).sum();
        (layer_seconds - before).max(0.0) + (layer_seconds - after).max(0.0)
    }
}

/// Times single transfers in the simulator, each once, on no more workers than it takes.
pub struct Probe<'a> {
    pub job: &'a Workload,
    pub machines: &'a Machines,
    /// The seconds that have been measured, by the grid, the call and the bytes.
    known: HashMap<(Grid, Probed, u64), f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Probed {
    Collective(GroupOp, Group),
    /// Each GPU of the first stage sends to the second.
    Message,
}

impl<'a> Probe<'a> {
    pub fn new(job: &'a Workload, machines: &'a Machines) -> Self {
        Self { job, machines, known: HashMap::new() }
    }

    fn transfer(
        &mut self,
        grid: Grid,
        collective: GroupOp,
        group: Group,
        bytes: f64,
    ) -> Result<Option<GroupCall>> {
        if grid.size(group) == 1 {
            return Ok(None);
        }
        let first_stage = Grid { stages: 1, sites: 1, ..grid };
        let grid = match group {
            Group::Tensor => Grid { shards: 1, copies: 1, ..first_stage },
            Group::Shards => Grid { copies: 1, ..first_stage },
            _ if first_stage.size(group) == grid.size(group) => first_stage,
            _ => grid,
        };
        let seconds = self.time(grid, Probed::Collective(collective, group), bytes)?;
        Ok(Some(GroupCall { collective, group, bytes, seconds }))
    }

    fn message(&mut self, grid: Grid, bytes: f64) -> Result<f64> {
        if grid.stages == 1 {
            return Ok(0.0);
        }
        let copies = (grid.shards * grid.copies).min(self.machines.node().div_ceil(grid.tensor));
        self.time(Grid { shards: 1, copies, stages: 2, sites: 1, ..grid }, Probed::Message, bytes)
    }

    fn time(&mut self, grid: Grid, call: Probed, bytes: f64) -> Result<f64> {
        let key = (grid, call, bytes as u64);
        if let Some(&seconds) = self.known.get(&key) {
            return Ok(seconds);
        }
        let cluster = Cluster::simulated(grid.gpus()).network(self.machines.network.clone());
        let run = cluster.run(async |w| {
            let mut start = w.now();
            let stage = grid.stage_size();
            match call {
                Probed::Collective(collective, group) => {
                    let group = grid.join(&w, group).await?;
                    start = w.now();
                    collective.call(&group, bytes).await?;
                }
                Probed::Message if w.rank() < stage => {
                    w.scaled(bytes).send(w.rank() + stage, 0, 0u8).await?
                }
                Probed::Message => w.recv::<u8>(w.rank() - stage, 0).await.map(drop)?,
            }
            Ok((w.now() - start).as_secs_f64())
        })?;
        let seconds = run.into_outputs().into_iter().fold(0.0, f64::max);
        self.known.insert(key, seconds);
        Ok(seconds)
    }
}
