//! A cluster folded onto a few workers: one for each stage of each kind of replica.
//!
//! Replicas differ only by their stragglers. A worker of the fold waits for as long as a call takes
//! when its whole stage makes it. Stages still compete for links, so the call also loads a small
//! network, which has the first and the last node of each stage, and the uplink.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::probe::Timing;
use super::{Layout, Machines};
use crate::{Cluster, Link, Network, Op, Result, Sim, Worker};

/// The bytes a second of each link of the small network.
const RATE: f64 = 1e9;

pub struct Fold {
    /// The slowest comes first. Only its calls load the links.
    kinds: Vec<Kind>,
    stages: Vec<Seats>,
    /// The workers in each node of the small network. Most only stand for its links.
    node: usize,
    /// The workers in its first site. Any second one only has the other end of the uplink.
    site: usize,
    workers: usize,
}

/// Replicas that are alike.
struct Kind {
    replicas: usize,
    /// There is one for each stage.
    slowdowns: Vec<Slowdown>,
}

/// That of the GPUs of one replica in one stage. They wait for the slowest in every layer.
#[derive(Clone, Copy, PartialEq)]
pub struct Slowdown {
    pub most: f64,
    pub mean: f64,
}

/// A stage's ranks in the small network.
struct Seats {
    /// That of the first kind. The others follow.
    first: usize,
    /// A transfer between these loads the ports of the stage's nodes.
    ports: [usize; 2],
    /// One between these loads the uplink.
    uplink: [usize; 2],
}

/// What a worker of the fold stands for.
#[derive(Clone, Copy)]
pub struct Role {
    pub stage: usize,
    pub kind: usize,
    pub replicas: usize,
    pub slowdown: Slowdown,
}

impl Fold {
    pub fn new(machines: &Machines, layout: &Layout) -> Self {
        let kinds = kinds(machines, layout);
        let real_node = machines.network.workers_per_node().unwrap_or(1);
        let stage_size = layout.grid.stage_size;
        let ends =
            |stage: usize| [0, stage_size - 1].map(|at| (stage * stage_size + at) / real_node);
        let nodes = Vec::from_iter(BTreeSet::from_iter((0..layout.pipeline).flat_map(ends)));
        let node = kinds.len() * real_node.div_ceil(stage_size).min(layout.pipeline);

        // With sites, each stage has a spare node for its ports, and one at each end of the uplink.
        let spares = if machines.sites > 1 { layout.pipeline } else { 0 };
        let spare = |set: usize, stage: usize| (nodes.len() + set * spares + stage) * node;
        let mut next = Vec::from_iter((0..nodes.len()).map(|index| index * node));
        let mut stages = Vec::new();
        for stage in 0..layout.pipeline {
            let [own, last] = ends(stage).map(|real| nodes.partition_point(|&other| other < real));
            let first = next[own];
            next[own] += kinds.len();
            let other = if last > own { last * node } else { spare(0, stage) };
            stages.push(Seats {
                first,
                ports: [first, other],
                uplink: [spare(1, stage), spare(2, stage)],
            });
        }
        Self { kinds, stages, node, site: spare(2, 0), workers: spare(3, 0) }
    }

    pub fn cluster(&self) -> Cluster<Sim> {
        let link = |rate| Link::new(Duration::ZERO, rate);
        let network = Network::nodes(self.node, link(f64::INFINITY), link(RATE));
        let mut cluster =
            Cluster::simulated(self.workers).network(network.sites(self.site, link(RATE)));
        for (stage, seats) in self.stages.iter().enumerate() {
            for (rank, kind) in (seats.first..).zip(&self.kinds) {
                cluster = cluster.straggler(rank, kind.slowdowns[stage].most);
            }
        }
        cluster
    }

    pub fn kinds(&self) -> usize {
        self.kinds.len()
    }

    pub fn rank(&self, stage: usize, kind: usize) -> usize {
        self.stages[stage].first + kind
    }

    /// It is `None` for a worker that only stands for a link.
    pub fn role(&self, rank: usize) -> Option<Role> {
        let stage = self.stages.partition_point(|seats| seats.first <= rank) - 1;
        let kind = rank - self.stages[stage].first;
        let Kind { replicas, slowdowns } = self.kinds.get(kind)?;
        Some(Role { stage, kind, replicas: *replicas, slowdown: slowdowns[stage] })
    }

    /// The bytes of a message in the small network.
    pub fn message_bytes(role: Role, timing: Timing) -> f64 {
        if role.kind == 0 { RATE * timing.ports } else { 0.0 }
    }

    /// Waits for so many calls of a stage. `alone` is a world of this one worker.
    pub async fn wait(
        &self,
        alone: &Worker,
        role: Role,
        timing: Timing,
        times: usize,
    ) -> Result<()> {
        let least = alone.sleep(Duration::from_secs_f64(times as f64 * timing.total));
        if role.kind == 0 && self.stages.len() > 1 {
            let Seats { ports, uplink, .. } = self.stages[role.stage];
            let mut buffers = [0u8; 2];
            let mut loads = Vec::new();
            for ((ends, seconds), buffer) in
                [(ports, timing.ports), (uplink, timing.uplink)].into_iter().zip(&mut buffers)
            {
                if seconds > 0.0 {
                    // An allreduce between two moves its bytes once each way.
                    let timed =
                        alone.timed_as(ends.into(), (times as f64 * seconds * RATE) as u64)?;
                    loads.push(timed.allreduce(buffer, Op::Sum));
                }
            }
            for load in loads {
                load.await?;
            }
        }
        least.await;
        Ok(())
    }
}

fn kinds(machines: &Machines, layout: &Layout) -> Vec<Kind> {
    let grid = layout.grid;
    let usual = vec![Slowdown { most: 1.0, mean: 1.0 }; grid.stages];
    let mut unusual = BTreeMap::<usize, BTreeMap<usize, Vec<f64>>>::new();
    for (rank, slowdown) in BTreeMap::from_iter(machines.stragglers.iter().copied()) {
        let stages = unusual.entry(grid.replica_of(rank)).or_default();
        stages.entry(grid.stage_of(rank)).or_default().push(slowdown);
    }
    let mut kinds = vec![Kind { replicas: layout.data - unusual.len(), slowdowns: usual.clone() }];
    for stages in unusual.into_values() {
        let mut slowdowns = usual.clone();
        for (stage, mut gpus) in stages {
            gpus.resize(grid.replica_size, 1.0);
            let mean = gpus.iter().sum::<f64>() / gpus.len() as f64;
            slowdowns[stage] = Slowdown { most: gpus.into_iter().fold(0.0, f64::max), mean };
        }
        match kinds.iter_mut().find(|kind| kind.slowdowns == slowdowns) {
            Some(kind) => kind.replicas += 1,
            None => kinds.push(Kind { replicas: 1, slowdowns }),
        }
    }
    kinds.retain(|kind| kind.replicas > 0);
    let slowest = |kind: &Kind| kind.slowdowns.iter().map(|stage| stage.most).fold(0.0, f64::max);
    kinds.sort_by(|a, b| slowest(b).total_cmp(&slowest(a)));
    kinds
}
