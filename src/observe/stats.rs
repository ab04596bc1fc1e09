//! Where a worker's time went, and how much it sent.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::settings::Nanos;

/// One worker's totals over a run, from [`Run::workers`](crate::Run::workers).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerStats {
    /// Time in `spend` and `compute`; outside the simulator, also in the trainer's own code.
    pub computing: Duration,
    /// Time with a call unfinished and nothing computing.
    pub waiting: Duration,
    /// Payload handed to calls, whatever the algorithm that moved it. Here and in `bytes_received`,
    /// [`payload_scale`](crate::Cluster::payload_scale) applies.
    pub bytes_sent: u64,
    /// Payload got back from calls.
    pub bytes_received: u64,
    /// How often the worker crashed and was started again.
    pub restarts: u32,
}

/// Sorts a worker's time into computing, waiting and neither.
#[derive(Default)]
pub(crate) struct Meter {
    counted_until: Nanos,
    computing: Nanos,
    waiting: Nanos,
}

impl Meter {
    /// Counts the time since the last call, during which the worker was in the state given.
    pub fn advance(&mut self, now: Nanos, computing: bool, in_call: bool) {
        let passed = now.saturating_sub(self.counted_until);
        self.counted_until += passed;
        if computing {
            self.computing += passed;
        } else if in_call {
            self.waiting += passed;
        }
    }

    pub fn counted_until(&self) -> Nanos {
        self.counted_until
    }

    pub fn stats(&self) -> WorkerStats {
        WorkerStats {
            computing: Duration::from_nanos(self.computing),
            waiting: Duration::from_nanos(self.waiting),
            ..WorkerStats::default()
        }
    }
}
