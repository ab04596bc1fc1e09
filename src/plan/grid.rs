//! Where each GPU stands in a layout, and which GPUs form a group.

use crate::{Result, Worker};

/// Ranks count through tensor parallelism, context parallelism, replicas, stages and sites, in this
/// order, so the groups with the most traffic are the closest together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grid {
    /// The GPUs of one replica in one stage.
    pub replica_size: usize,
    /// The GPUs of one stage in one site.
    pub stage_size: usize,
    pub stages: usize,
    pub sites: usize,
    /// How the parameters outside the routed experts are spread over a stage.
    pub common: Spread,
    /// How those of the routed experts are.
    pub routed: Spread,
}

/// How a stage holds some parameters. What is left of the stage holds copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spread {
    /// The neighbouring GPUs that each compute with another part of them.
    pub parts: usize,
    /// The GPUs that split the training state of one part.
    pub shards: usize,
}

/// The GPUs that make a call together: `size` of them at a distance of `stride`, in each of `sites`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub stride: usize,
    pub size: usize,
    pub sites: usize,
    /// What a trace calls its traffic.
    pub purpose: &'static str,
}

impl Grid {
    pub fn site_size(self) -> usize {
        self.stage_size * self.stages
    }

    pub fn stage_of(self, rank: usize) -> usize {
        rank % self.site_size() / self.stage_size
    }

    /// The number of the data-parallel replica that `rank` is part of.
    pub fn replica_of(self, rank: usize) -> usize {
        (rank / self.site_size() * self.stage_size + rank % self.stage_size) / self.replica_size
    }

    /// This worker's group of that kind. Every worker must call it.
    pub async fn join(self, w: &Worker, group: Group) -> Result<Worker> {
        let rank = if group.sites > 1 { w.rank() % self.site_size() } else { w.rank() };
        let first = rank - rank / group.stride % group.size * group.stride;
        Ok(w.split(first).await?.named(group.purpose))
    }
}

impl Group {
    pub fn in_site(stride: usize, size: usize, purpose: &'static str) -> Self {
        Self { stride, size, sites: 1, purpose }
    }

    pub fn members(self) -> usize {
        self.size * self.sites
    }

    /// The neighbouring ranks that `stride` such groups fill.
    pub fn span(self) -> usize {
        self.stride * self.size
    }
}

/// The greatest common divisor.
pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The least common multiple.
pub fn lcm(a: usize, b: usize) -> usize {
    a / gcd(a, b) * b
}
