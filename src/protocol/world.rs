//! A group of workers with collectives, messages and tables of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;

use super::ids::{WorkerId, WorldId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct World {
    pub id: WorldId,
    /// How often the run had regrouped when this world, or the one that it is a part of, was formed.
    /// A worker that is lost in some generation is lost to all worlds up to that one.
    pub generation: u32,
    members: MemberList,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
enum MemberList {
    /// Evenly spaced, as in most worlds. This keeps a world small, since every join carries it.
    Strided {
        first: u32,
        step: u32,
        len: u32,
    },
    Listed(Arc<[WorkerId]>),
}

impl World {
    /// All workers of the run.
    pub fn whole(workers: usize) -> World {
        let members = MemberList::Strided { first: 0, step: 1, len: WorkerId::new(workers).0 };
        World { id: WorldId::WHOLE, generation: 0, members }
    }

    /// `members` is in rank order.
    pub fn new(id: WorldId, members: &[WorkerId]) -> World {
        let step = |pair: &[WorkerId]| pair[1].0.checked_sub(pair[0].0);
        let mut steps = members.windows(2).map(step);
        let members = match (members.first(), steps.next().unwrap_or(Some(1))) {
            (Some(first), Some(step)) if steps.all(|other| other == Some(step)) => {
                MemberList::Strided { first: first.0, step, len: members.len() as u32 }
            }
            _ => MemberList::Listed(members.into()),
        };
        World { id, generation: 0, members }
    }

    /// These ranks of it, in this order. Until they have met, they go by its id.
    pub fn part(&self, ranks: &[usize]) -> World {
        let members = Vec::from_iter(ranks.iter().map(|&rank| self.member(rank)));
        World { generation: self.generation, ..World::new(self.id, &members) }
    }

    /// Each member's place in the world of its colour. `choices` has, in rank order, the colour and
    /// which of the member's splits this is.
    pub fn split(&self, choices: impl Iterator<Item = (usize, u32)>) -> Vec<Arc<Membership>> {
        let mut groups = FxHashMap::default();
        let places = Vec::from_iter(choices.enumerate().map(|(rank, (color, split))| {
            let id = WorldId { leader: self.member(rank).0, split };
            let (_, ranks) = groups.entry(color).or_insert((id, Vec::new()));
            ranks.push(rank);
            (color, ranks.len() - 1)
        }));
        let worlds =
            groups.into_iter().map(|(color, (id, ranks))| (color, self.part(&ranks).with_id(id)));
        let worlds = FxHashMap::from_iter(worlds);
        let member = |(color, rank)| Membership::new(worlds[&color].clone(), rank);
        places.into_iter().map(member).collect()
    }

    pub fn regrouped(generation: u32, members: &[WorkerId]) -> World {
        World { generation, ..World::new(WorldId::regrouped(generation), members) }
    }

    pub fn with_id(&self, id: WorldId) -> World {
        World { id, ..self.clone() }
    }

    pub fn size(&self) -> usize {
        match &self.members {
            MemberList::Strided { len, .. } => *len as usize,
            MemberList::Listed(members) => members.len(),
        }
    }

    pub fn member(&self, rank: usize) -> WorkerId {
        debug_assert!(rank < self.size(), "the world has no rank {rank}");
        match &self.members {
            MemberList::Strided { first, step, .. } => WorkerId(first + step * rank as u32),
            MemberList::Listed(members) => members[rank],
        }
    }

    pub fn holds(&self, worker: WorkerId) -> bool {
        self.members().any(|member| member == worker)
    }

    /// In rank order.
    pub fn members(&self) -> impl ExactSizeIterator<Item = WorkerId> + Clone {
        (0..self.size()).map(|rank| self.member(rank))
    }
}

/// One worker's place in a world. Only handles and unfinished calls refer to it, so a world that
/// the trainer has dropped takes no memory anywhere.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Membership {
    pub world: World,
    pub rank: usize,
    /// The collectives that the worker has joined in this world. Only that worker touches it.
    joined: AtomicU64,
}

impl Membership {
    pub fn new(world: World, rank: usize) -> Arc<Membership> {
        Arc::new(Membership { world, rank, joined: AtomicU64::new(0) })
    }

    /// Numbers the worker's next collective.
    pub fn next_meeting(&self) -> u64 {
        let number = self.joined.load(Ordering::Relaxed);
        self.joined.store(number + 1, Ordering::Relaxed);
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_world_gives_back_the_members_that_it_was_made_of() {
        for members in [&[][..], &[4], &[1, 4, 7], &[1, 4, 8], &[7, 4, 1]] {
            let members = Vec::from_iter(members.iter().copied().map(WorkerId));
            assert!(World::new(WorldId::WHOLE, &members).members().eq(members));
        }
    }
}
