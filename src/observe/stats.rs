//! Where a worker's time went, and how much it sent.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::event::Event;
use crate::protocol::Verb;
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
    /// The most bytes of messages that had arrived and were not yet received, at any one time. They
    /// count as in `bytes_received`.
    #[serde(default)]
    pub peak_unreceived_bytes: u64,
}

/// Counts a worker's bytes, and sorts its time into computing, waiting and neither.
#[derive(Default)]
pub(crate) struct Meter {
    counted_until: Nanos,
    computing: Nanos,
    waiting: Nanos,
    /// Its two times are filled in at the end.
    totals: WorkerStats,
    unfinished_calls: u32,
    unfinished_costs: u32,
    is_polling: bool,
    is_retired: bool,
}

impl Meter {
    #[inline(always)]
    pub fn note(&mut self, now: Nanos, event: Event<'_>) {
        let WorkerStats { bytes_sent: sent, bytes_received: received, .. } = &mut self.totals;
        match event {
            Event::Sent(bytes) => return *sent = sent.saturating_add(bytes),
            Event::Received(bytes) => return *received = received.saturating_add(bytes),
            Event::Unreceived(bytes) => {
                let peak = &mut self.totals.peak_unreceived_bytes;
                return *peak = bytes.max(*peak);
            }
            Event::Submitted(..) => return,
            _ => self.advance(now),
        }
        match event {
            Event::Started(_, call) if call.verb.is_call() => self.unfinished_calls += 1,
            Event::Started(_, delay) if delay.verb != Verb::Sleep => self.unfinished_costs += 1,
            Event::Closed(_, verb) if verb.is_call() => self.unfinished_calls -= 1,
            Event::Worked(_) => self.unfinished_costs -= 1,
            Event::Polling(is_polling) => self.is_polling = is_polling,
            Event::Crashed | Event::Stopped => {
                (self.unfinished_calls, self.unfinished_costs, self.is_retired) = (0, 0, false);
                self.totals.restarts += 1;
            }
            Event::Retired => self.is_retired = true,
            _ => {}
        }
    }

    /// Counts the time since the last event, during which the worker's state has not changed.
    #[inline]
    fn advance(&mut self, now: Nanos) {
        if now > self.counted_until && !self.is_retired {
            let passed = now - std::mem::replace(&mut self.counted_until, now);
            if self.is_polling || self.unfinished_costs > 0 {
                self.computing += passed;
            } else if self.unfinished_calls > 0 {
                self.waiting += passed;
            }
        }
    }

    /// The totals, and the time up to which they count.
    pub fn finish(&mut self, now: Nanos) -> (WorkerStats, Nanos) {
        self.advance(now);
        self.totals.computing = Duration::from_nanos(self.computing);
        self.totals.waiting = Duration::from_nanos(self.waiting);
        (self.totals.clone(), self.counted_until)
    }
}
