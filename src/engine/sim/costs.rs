//! The time of each collective, by the formulas of Thakur, Rabenseifner and Gropp (2005).

use crate::protocol::{Pattern, Traffic};
use crate::settings::AllreduceAlgorithm::{self, *};

/// A latency and a bandwidth. Times are in nanoseconds.
#[derive(Clone, Copy)]
pub(super) struct Wire {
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

impl Wire {
    pub fn transfer(self, bytes: u64) -> f64 {
        bytes as f64 * 1e9 / self.bytes_per_second
    }

    pub fn collective(
        self,
        traffic: Traffic,
        workers: usize,
        algorithm: AllreduceAlgorithm,
    ) -> f64 {
        let terms =
            Terms { workers, latency: self.latency, transfer: self.transfer(traffic.bytes) };
        match traffic.pattern {
            Pattern::Meeting => terms.levels() * terms.latency,
            Pattern::Allreduce => terms.allreduce(algorithm),
            Pattern::Gather => terms.levels() * terms.latency + terms.others_share(workers),
            Pattern::Alltoall => terms.others() * terms.latency + terms.transfer,
            Pattern::Broadcast => {
                let steps = terms.levels() + terms.others();
                let scatter_and_gather = steps * terms.latency + 2.0 * terms.others_share(workers);
                scatter_and_gather.min(terms.levels() * terms.message())
            }
        }
    }
}

impl Terms {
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
                let all = [Star, Tree, Ring, RecursiveDoubling, Rabenseifner];
                all.into_iter().map(|one| self.allreduce(one)).fold(f64::INFINITY, f64::min)
            }
        }
    }
}
