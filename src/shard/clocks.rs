//! The clocks of a table's workers. The lowest is kept without a list of them; only where workers may be
//! lost and rejoin does each have its own.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::protocol::{Caller, FINISHED, WorkerId};

/// How many workers stand at each clock. Those that have finished are not counted.
#[derive(Debug, Default)]
pub(super) struct Clocks(BTreeMap<u64, usize>);

impl Clocks {
    pub fn new(workers: usize) -> Clocks {
        Clocks(BTreeMap::from([(0, workers)]))
    }

    pub fn at(clocks: &[u64]) -> Clocks {
        let mut counts = Clocks::default();
        for &clock in clocks {
            counts.advance(FINISHED, clock);
        }
        counts
    }

    /// Moves one worker from the clock `from` to `to`. Either may be `FINISHED`.
    pub fn advance(&mut self, from: u64, to: u64) {
        if to != FINISHED {
            *self.0.entry(to).or_default() += 1;
        }
        match self.0.get_mut(&from) {
            Some(count) if *count > 1 => *count -= 1,
            Some(_) => drop(self.0.remove(&from)),
            None => assert!(from == FINISHED, "no worker stands at the clock {from}"),
        }
    }

    pub fn lowest(&self) -> u64 {
        self.0.first_key_value().map_or(FINISHED, |(&clock, _)| clock)
    }
}

/// The clock of each member. Its methods take the shard's `Clocks`, to keep those counts in step.
pub(super) struct MemberClocks(FxHashMap<WorkerId, Member>);

#[derive(Clone, Copy, Default)]
struct Member {
    clock: u64,
    /// While the worker is lost, this is the clock from which it counts as finished.
    leaves_at: Option<u64>,
    /// Its calls up to this number were made before it last rejoined.
    last_earlier_call: u64,
}

impl Member {
    fn move_to(&mut self, clock: u64, clocks: &mut Clocks) {
        let clock = if self.leaves_at.is_some_and(|last| clock >= last) { FINISHED } else { clock };
        clocks.advance(std::mem::replace(&mut self.clock, clock), clock);
    }
}

impl MemberClocks {
    pub fn new(workers: impl Iterator<Item = WorkerId>) -> MemberClocks {
        MemberClocks(workers.map(|worker| (worker, Member::default())).collect())
    }

    /// An add or a `finish` moves the caller's clock to `clock`, unless it is *late*: the worker has
    /// counted as finished since it was made. Says whether it did.
    pub fn advance(&mut self, caller: Caller, clock: u64, clocks: &mut Clocks) -> bool {
        let member = self.0.get_mut(&caller.worker).expect("only members have the table");
        let is_in_turn = member.clock != FINISHED && caller.call.number > member.last_earlier_call;
        if is_in_turn {
            member.move_to(clock, clocks);
        }
        is_in_turn
    }

    pub fn lose(&mut self, worker: WorkerId, last_clock: u64, clocks: &mut Clocks) {
        if let Some(member) = self.0.get_mut(&worker) {
            member.leaves_at = Some(last_clock);
            member.move_to(member.clock, clocks);
        }
    }

    pub fn rejoin(&mut self, worker: WorkerId, clock: u64, last_call: u64, clocks: &mut Clocks) {
        if let Some(member) = self.0.get_mut(&worker) {
            member.leaves_at = None;
            member.last_earlier_call = last_call;
            member.move_to(clock, clocks);
        }
    }

    /// Sets the clocks to those of a checkpoint. A worker that is lost stays lost.
    pub fn restore(&mut self, stored: impl Iterator<Item = (WorkerId, u64)>, clocks: &mut Clocks) {
        for (worker, clock) in stored {
            if let Some(member) = self.0.get_mut(&worker)
                && member.leaves_at.is_none()
            {
                member.move_to(clock, clocks);
            }
        }
    }

    pub fn is_lost(&self, worker: WorkerId) -> bool {
        self.0.get(&worker).is_some_and(|member| member.leaves_at.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_clock_is_that_of_a_plain_list() {
        let mut clocks = Clocks::new(3);
        let mut list = [0; 3];
        for (worker, finishes) in [0, 0, 1, 2, 2, 2, -2, 0, -1, 2, -3].map(|n: i32| (n, n < 0)) {
            let worker = if finishes { -worker - 1 } else { worker } as usize;
            let to = if finishes { FINISHED } else { list[worker] + 1 };
            clocks.advance(list[worker], to);
            list[worker] = to;
            assert_eq!(Some(&clocks.lowest()), list.iter().min());
        }
        assert_eq!(clocks.lowest(), FINISHED);
    }
}
