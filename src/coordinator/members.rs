//! Who still takes part in the run: who has finished, who is lost, and who waits to regroup.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use crate::protocol::{Join, WorkerId, World};

pub(super) struct Members {
    /// The last regrouped world, or at first everybody.
    newest: World,
    standings: Vec<Standing>,
    /// The workers that are `Active`, and how many of those wait in a `regroup`.
    active: usize,
    active_waiting: usize,
    /// Each worker's calls of `regroup`, oldest first. None is empty.
    waiting: BTreeMap<WorkerId, VecDeque<Join>>,
    losses: FxHashMap<WorkerId, LastLoss>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    /// A living member of the newest world.
    Active,
    /// It is lost, and has not rejoined.
    Outside,
    Finished,
}

#[derive(Clone, Copy)]
struct LastLoss {
    generation: u32,
    last_call: u64,
}

/// A `regroup` to which all have come.
pub(super) struct Regrouping {
    /// In rank order, as joins of the new world.
    pub joins: Vec<Join>,
    /// The ranks of those who rejoin, each with its last call before its crash.
    pub admitted: Vec<(usize, u64)>,
}

impl Members {
    pub fn new(workers: usize) -> Members {
        let (newest, standings) = (World::whole(workers), vec![Standing::Active; workers]);
        let (waiting, losses) = Default::default();
        Members { newest, standings, active: workers, active_waiting: 0, waiting, losses }
    }

    pub fn has_lost_any(&self) -> bool {
        !self.losses.is_empty()
    }

    /// A member that is lost to `world`, if it has one.
    pub fn lost_to(&self, world: &World) -> Option<WorkerId> {
        let is_lost = |member: &WorkerId| {
            self.losses.get(member).is_some_and(|loss| world.generation <= loss.generation)
        };
        world.members().find(is_lost)
    }

    pub fn finish(&mut self, worker: WorkerId) {
        self.leave(worker, Standing::Finished);
    }

    /// Returns the last generation that it is lost to.
    pub fn lose(&mut self, worker: WorkerId, last_call: u64) -> u32 {
        self.leave(worker, Standing::Outside);
        self.losses.insert(worker, LastLoss { generation: self.newest.generation, last_call });
        self.newest.generation
    }

    fn leave(&mut self, worker: WorkerId, standing: Standing) {
        let was_waiting = self.waiting.remove(&worker).is_some();
        if std::mem::replace(&mut self.standings[worker.index()], standing) == Standing::Active {
            self.active -= 1;
            self.active_waiting -= usize::from(was_waiting);
        }
    }

    pub fn wait(&mut self, join: Join) {
        let worker = join.caller().worker;
        // A cut may have held the call of an incarnation that has crashed since.
        if self.losses.get(&worker).is_none_or(|loss| join.call.number > loss.last_call) {
            let joins = self.waiting.entry(worker).or_default();
            self.active_waiting +=
                usize::from(joins.is_empty() && self.standings[worker.index()] == Standing::Active);
            joins.push_back(join);
        }
    }

    /// Forms the next world, if all active workers are waiting for it.
    pub fn regroup(&mut self) -> Option<Regrouping> {
        if self.active == 0 || self.active_waiting < self.active {
            return None;
        }
        let members = Vec::from_iter(self.waiting.keys().copied());
        self.newest = World::regrouped(self.newest.generation + 1, &members);
        let (mut joins, mut admitted) = (Vec::with_capacity(members.len()), Vec::new());
        self.waiting.retain(|worker, own| {
            let (world, rank) = (self.newest.clone(), joins.len());
            joins.extend(own.pop_front().map(|join| Join { world, rank, ..join }));
            if std::mem::replace(&mut self.standings[worker.index()], Standing::Active)
                != Standing::Active
            {
                admitted.push((rank, self.losses.get(worker).map_or(0, |loss| loss.last_call)));
            }
            !own.is_empty()
        });
        (self.active, self.active_waiting) = (members.len(), self.waiting.len());
        Some(Regrouping { joins, admitted })
    }

    /// Whether the newest world has no living member left that has not finished.
    pub fn is_over(&self) -> bool {
        self.active == 0
    }

    /// Whether every member of the newest world has been lost.
    pub fn is_lost_whole(&self) -> bool {
        let has_lost = |member| {
            self.losses.get(&member).is_some_and(|loss| loss.generation == self.newest.generation)
        };
        self.newest.members().all(has_lost)
    }

    /// Takes out those that have not rejoined.
    pub fn dismiss(&mut self) -> Vec<WorkerId> {
        let outside =
            (0..self.standings.len()).filter(|&id| self.standings[id] == Standing::Outside);
        let outside = Vec::from_iter(outside.map(WorkerId::new));
        for &worker in &outside {
            self.finish(worker);
        }
        outside
    }
}
