//! Where each GPU stands in a layout, and which GPUs form a group.

use trainyard::{Result, Worker};

/// The extent of each axis, or one GPU's place on each. Ranks count through the axes in this order,
/// so the groups with the most traffic are the closest together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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
        self.axes()
            .into_iter()
            .zip(group.spans())
            .map(|(extent, is_spanned)| if is_spanned { extent } else { 1 })
            .product()
    }

    /// This worker's group of that kind. Every worker must call it.
    pub async fn join(self, w: &Worker, group: Group) -> Result<Worker> {
        let axes = self.axes().into_iter().zip(self.place(w.rank()).axes()).zip(group.spans());
        let others = axes.filter(|(_, is_spanned)| !is_spanned);
        w.split(others.fold(0, |color, ((extent, index), _)| color * extent + index)).await
    }

    fn axes(self) -> [usize; 5] {
        [self.tensor, self.shards, self.copies, self.stages, self.sites]
    }
}

impl Group {
    fn spans(self) -> [bool; 5] {
        match self {
            Group::Tensor => [true, false, false, false, false],
            Group::Shards => [false, true, false, false, false],
            Group::Copies => [false, false, true, false, false],
            Group::CopiesAndSites => [false, false, true, false, true],
            Group::Sites => [false, false, false, false, true],
            Group::WholeSite => [true, true, true, true, false],
        }
    }
}
