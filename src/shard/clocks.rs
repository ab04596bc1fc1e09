//! The lowest clock among a table's workers, kept without a list of them.

use std::collections::BTreeMap;

use crate::protocol::FINISHED;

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
