//! A group of workers with collectives, messages and tables of its own.

use std::sync::Arc;

/// Names a world the same way in every run of a trainer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct WorldId {
    /// The rank, in the whole run, of its first member.
    pub leader: u32,
    /// Which of that member's splits made it, from 1.
    pub split: u32,
}

impl WorldId {
    pub const WHOLE: WorldId = WorldId { leader: 0, split: 0 };
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum World {
    /// All workers of the run.
    Whole(usize),
    /// With its members' ranks in the whole run, in rising order.
    Split(WorldId, Arc<[usize]>),
}

impl World {
    pub fn id(&self) -> WorldId {
        match self {
            World::Whole(_) => WorldId::WHOLE,
            World::Split(id, _) => *id,
        }
    }

    pub fn size(&self) -> usize {
        match self {
            World::Whole(size) => *size,
            World::Split(_, members) => members.len(),
        }
    }

    /// The rank in the whole run of the member with this `rank` here.
    pub fn member(&self, rank: usize) -> usize {
        match self {
            World::Whole(_) => rank,
            World::Split(_, members) => members[rank],
        }
    }

    /// The inverse of `member`.
    pub fn rank_of(&self, member: usize) -> usize {
        match self {
            World::Whole(_) => member,
            World::Split(_, members) => members.partition_point(|&other| other < member),
        }
    }
}
