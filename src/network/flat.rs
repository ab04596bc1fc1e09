//! The time of each collective on a flat network, by the formulas of Thakur, Rabenseifner and
//! Gropp (2005).

use super::link::Wire;
use super::traffic::AllreduceAlgorithm::{self, *};
use super::traffic::{Pattern, Traffic, Transfer};

const ALGORITHMS: [AllreduceAlgorithm; 5] = [Star, Tree, Ring, RecursiveDoubling, Rabenseifner];

/// A time of `steps` latencies and `passes` transfers of the whole payload.
#[derive(Clone, Copy)]
pub(super) struct Formula {
    pub steps: f64,
    pub passes: f64,
}

impl Wire {
    pub fn collective(
        self,
        traffic: Traffic,
        workers: usize,
        algorithm: AllreduceAlgorithm,
    ) -> f64 {
        let transfer = Transfer::of(traffic, workers, algorithm);
        self.time(self.formula(transfer, workers), transfer.bytes)
    }

    fn time(self, formula: Formula, bytes: f64) -> f64 {
        formula.steps * self.latency + self.transfer(formula.passes * bytes)
    }

    /// The formula of the quickest way.
    pub(super) fn formula(self, transfer: Transfer, workers: usize) -> Formula {
        let time = |formula| self.time(formula, transfer.bytes);
        let quicker = |a, b| if time(b) < time(a) { b } else { a };
        let levels = f64::from(workers.next_power_of_two().ilog2());
        let others = (workers - 1) as f64;
        let doublings = workers.ilog2();
        // Workers past the largest power of two hand their data in first and get the result last.
        let surplus = if workers.is_power_of_two() { 0.0 } else { 2.0 };
        let pairwise = f64::from(doublings) + surplus;
        let (steps, passes) = match (transfer.pattern, transfer.algorithm) {
            (Pattern::Meeting, _) => (levels, 0.0),
            (Pattern::Message, _) => (1.0, 1.0),
            (Pattern::Allgather | Pattern::ReduceScatter, _) => (levels, all_but_one(workers)),
            // A worker's own part does not travel.
            (Pattern::Alltoall, _) => (others, all_but_one(workers)),
            // A broadcast goes down a binomial tree, or is scattered and then gathered round a ring.
            (Pattern::Broadcast, _) => {
                let ring = Formula { steps: levels + others, passes: 2.0 * all_but_one(workers) };
                return quicker(Formula { steps: levels, passes: levels }, ring);
            }
            (Pattern::Allreduce, Star) => (2.0, 2.0 * workers as f64),
            (Pattern::Allreduce, Tree) => (2.0 * levels, 2.0 * levels),
            (Pattern::Allreduce, Ring) => (2.0 * others, 2.0 * all_but_one(workers)),
            (Pattern::Allreduce, RecursiveDoubling) => (pairwise, pairwise),
            (Pattern::Allreduce, Rabenseifner) => {
                (f64::from(doublings) + pairwise, 2.0 * all_but_one(1 << doublings) + surplus)
            }
            (Pattern::Allreduce, Best) => {
                let each = ALGORITHMS
                    .map(|algorithm| self.formula(Transfer { algorithm, ..transfer }, workers));
                return each.into_iter().fold(each[0], quicker);
            }
        };
        Formula { steps, passes }
    }
}

/// The share of all but one of so many equal parts.
fn all_but_one(parts: usize) -> f64 {
    (parts - 1) as f64 / parts as f64
}
