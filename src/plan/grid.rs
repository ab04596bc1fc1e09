//! Where each GPU stands in a layout, and which GPUs form a group.

use crate::{Result, Worker};

/// The extent of each axis, or one GPU's place on each. Ranks count through the axes in this order,
/// so the groups with the most traffic are the closest together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Grid {
    /// GPUs that split each matrix.
    pub tensor: usize,
    /// Data-parallel replicas that split one copy of the training state.
    pub shards: usize,
    /// Copies of that state in one site.
    pub copies: usize,
    pub stages: usize,
    pub sites: usize,
}

/// The GPUs that differ only in their place on these axes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Group {
    Tensor,
    Shards,
    Copies,
    CopiesAndSites,
    Sites,
    WholeSite,
}

impl Grid {
    pub fn gpus(self) -> usize {
        self.stage_size() * self.stages * self.sites
    }

    /// The distance in rank from one stage to the next.
    pub fn stage_size(self) -> usize {
        self.tensor * self.shards * self.copies
    }

    pub fn place(self, mut rank: usize) -> Grid {
        let [tensor, shards, copies, stages, sites] = self.axes().map(|extent| {
            let index = rank % extent;
            rank /= extent;
            index
        });
        Grid { tensor, shards, copies, stages, sites }
    }

    /// The number of the data-parallel replica that `rank` is part of.
    pub fn replica(self, rank: usize) -> usize {
        let place = self.place(rank);
        (place.sites * self.copies + place.copies) * self.shards + place.shards
    }

    pub fn size(self, group: Group) -> usize {
        group.axes().iter().map(|&axis| self.axes()[axis]).product()
    }

    /// This worker's group of that kind. Every worker must call it.
    pub async fn join(self, w: &Worker, group: Group) -> Result<Worker> {
        let place = self.place(w.rank()).axes();
        let others = (0..place.len()).filter(|axis| !group.axes().contains(axis));
        w.split(others.fold(0, |color, axis| color * self.axes()[axis] + place[axis])).await
    }

    fn axes(self) -> [usize; 5] {
        [self.tensor, self.shards, self.copies, self.stages, self.sites]
    }
}

impl Group {
    /// The indices in [`Grid::axes`] that it spans.
    fn axes(self) -> &'static [usize] {
        match self {
            Group::Tensor => &[0],
            Group::Shards => &[1],
            Group::Copies => &[2],
            Group::CopiesAndSites => &[2, 4],
            Group::Sites => &[4],
            Group::WholeSite => &[0, 1, 2, 3],
        }
    }
}
