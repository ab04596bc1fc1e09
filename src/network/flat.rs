//! The time of each collective on a flat network, by the formulas of Thakur, Rabenseifner and
//! Gropp (2005).

use super::link::Link;
use super::traffic::AllreduceAlgorithm::{self, *};
use super::traffic::{Pattern, Traffic, Transfer};

const ALGORITHMS: [AllreduceAlgorithm; 5] = [Star, Tree, Ring, RecursiveDoubling, Rabenseifner];

/// A latency and a bandwidth. Times are in nanoseconds.
#[derive(Clone, Copy)]
pub(crate) struct Wire {
    pub latency: f64,
    pub bytes_per_second: f64,
}

/// The terms of the formulas.
struct Terms {
    workers: usize,
    latency: f64,
    /// The time that the whole payload takes through one port.
    transfer: f64,
}

/// A time of `steps` latencies and `passes` transfers of the whole payload.
#[derive(Clone, Copy)]
pub(super) struct Formula {
    pub steps: f64,
    pub passes: f64,
}

impl Wire {
    pub(super) fn of(link: &Link) -> Wire {
        Wire { latency: link.nanos(), bytes_per_second: link.bytes_per_second }
    }

    pub fn transfer(self, bytes: f64) -> f64 {
        bytes * 1e9 / self.bytes_per_second
    }

    pub fn collective(
        self,
        traffic: Traffic,
        workers: usize,
        algorithm: AllreduceAlgorithm,
    ) -> f64 {
        let transfer = self.transfer(traffic.bytes as f64);
        let terms = Terms { workers, latency: self.latency, transfer };
        let times = ways(traffic.pattern, algorithm).map(|way| terms.time(traffic.pattern, way));
        times.fold(f64::INFINITY, f64::min)
    }

    /// The formula of the quickest way.
    pub(super) fn formula(self, transfer: Transfer, workers: usize) -> Formula {
        // A worker's own part of an alltoall does not travel.
        let share = match transfer.pattern {
            Pattern::Alltoall => (workers - 1) as f64 / workers as f64,
            _ => 1.0,
        };
        // Each time is linear in the latency and in the transfer.
        let formulas = ways(transfer.pattern, transfer.algorithm).map(|way| Formula {
            steps: Terms { workers, latency: 1.0, transfer: 0.0 }.time(transfer.pattern, way),
            passes: Terms { workers, latency: 0.0, transfer: share }.time(transfer.pattern, way),
        });
        let time = |formula: &Formula| {
            formula.steps * self.latency + self.transfer(formula.passes * transfer.bytes)
        };
        formulas.min_by(|a, b| time(a).total_cmp(&time(b))).expect("there is always a way")
    }
}

/// The algorithms to choose from. A broadcast goes down a tree, or is scattered and then gathered
/// round a ring. The other patterns have one way each, which any one name stands for.
fn ways(pattern: Pattern, chosen: AllreduceAlgorithm) -> impl Iterator<Item = AllreduceAlgorithm> {
    ALGORITHMS.into_iter().filter(move |&way| match pattern {
        Pattern::Allreduce => chosen == Best || chosen == way,
        Pattern::Broadcast => way == Tree || way == Ring,
        _ => way == Tree,
    })
}

impl Terms {
    fn time(&self, pattern: Pattern, way: AllreduceAlgorithm) -> f64 {
        match pattern {
            Pattern::Meeting => self.levels() * self.latency,
            Pattern::Message => self.message(),
            Pattern::Allreduce => self.allreduce(way),
            Pattern::Allgather | Pattern::ReduceScatter => {
                self.levels() * self.latency + self.others_share(self.workers)
            }
            Pattern::Alltoall => self.others() * self.latency + self.transfer,
            Pattern::Broadcast if way == Tree => self.levels() * self.message(),
            Pattern::Broadcast => {
                (self.levels() + self.others()) * self.latency
                    + 2.0 * self.others_share(self.workers)
            }
        }
    }

    fn others(&self) -> f64 {
        (self.workers - 1) as f64
    }

    /// The height of a binomial tree over the workers.
    fn levels(&self) -> f64 {
        f64::from(self.workers.next_power_of_two().ilog2())
    }

    fn message(&self) -> f64 {
        self.latency + self.transfer
    }

    /// The transfer of all but one of so many equal parts.
    fn others_share(&self, parts: usize) -> f64 {
        (parts - 1) as f64 / parts as f64 * self.transfer
    }

    fn allreduce(&self, algorithm: AllreduceAlgorithm) -> f64 {
        let doublings = self.workers.ilog2();
        // Workers past the largest power of two hand their data in first and get the result last.
        let surplus = if self.workers.is_power_of_two() { 0.0 } else { 2.0 * self.message() };
        match algorithm {
            Star => 2.0 * (self.latency + self.workers as f64 * self.transfer),
            Tree => 2.0 * self.levels() * self.message(),
            Ring => 2.0 * (self.others() * self.latency + self.others_share(self.workers)),
            RecursiveDoubling => f64::from(doublings) * self.message() + surplus,
            Rabenseifner => {
                2.0 * (f64::from(doublings) * self.latency + self.others_share(1 << doublings))
                    + surplus
            }
            Best => {
                ALGORITHMS.map(|one| self.allreduce(one)).into_iter().fold(f64::INFINITY, f64::min)
            }
        }
    }
}
