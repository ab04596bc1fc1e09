//! A worker from its trainer's first poll to the end of the run.

use super::State;
use crate::diagnosis::{Activity, Status};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{Series, WorkerStats};
use crate::settings::Nanos;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Running,
    /// The trainer has returned, and some of what it sent has not arrived.
    Returned,
    Retired,
}

/// What a worker leaves when the run is over.
#[derive(Debug)]
pub(crate) struct Summary {
    pub status: Status,
    pub stats: WorkerStats,
    pub series: Series,
    /// When it retired.
    pub end: Nanos,
}

impl State {
    /// Whether what the trainer does still has an effect.
    pub fn is_live(&self) -> bool {
        self.phase == Phase::Running && !self.transport().has_stopped()
    }

    /// Whether the trainer may be polled.
    pub fn may_run(&self) -> bool {
        !self.is_yielding && self.is_live()
    }

    /// The worker has its thread again, after the others had a chance at it.
    pub fn begin_turn(&mut self) {
        self.calls_this_turn = 0;
    }

    /// Counts the time up to now, which was spent `in_trainer` or in waiting for a wake-up.
    pub fn account(&mut self, in_trainer: bool) -> Nanos {
        let now = self.now();
        if self.phase != Phase::Retired {
            let is_computing = in_trainer || !self.costs.is_empty();
            self.meter.advance(now, is_computing, self.slots.has_unfinished_call());
        }
        now
    }

    pub fn on_return(&mut self, result: Result<()>) {
        if let Some(error) = result.err().or(self.loss.take()) {
            return self.fail(error);
        }
        self.phase = Phase::Returned;
        self.link.close();
        self.retire_if_settled();
    }

    pub fn on_panic(&self, message: &str) {
        let place = match &self.last_call {
            Some((verb, site)) => format!("after {} at {site}", verb.name()),
            None => "before its first call".to_owned(),
        };
        self.fail(Error::new(ErrorKind::Panic, format!("the trainer panicked {place}: {message}")));
    }

    pub(super) fn retire_if_settled(&mut self) {
        if self.phase == Phase::Returned && self.link.is_settled() {
            self.account(false);
            self.phase = Phase::Retired;
            self.transport().retire(self.rank());
        }
    }

    /// Whether nothing but another actor can make this worker go on.
    pub fn depends_on_others(&self) -> bool {
        self.phase != Phase::Running || self.slots.awaits_a_call()
    }

    fn activity(&self) -> Activity {
        match (self.phase, self.link.blocked_table()) {
            (Phase::Running, _) if self.slots.awaits_a_call() => {
                Activity::Waiting(self.slots.awaited_calls())
            }
            (Phase::Running, _) => Activity::Outside(self.last_call.clone()),
            (_, Some(table)) => Activity::Draining(table),
            (_, None) => Activity::Returned { collectives: self.link.meetings.joined() },
        }
    }

    pub fn summary(&mut self) -> Summary {
        let wire = &self.link.wire;
        let (bytes_sent, bytes_received) = (wire.bytes_sent, wire.bytes_received);
        Summary {
            status: Status { activity: self.activity(), clocks: self.link.tables.clocks() },
            stats: WorkerStats { bytes_sent, bytes_received, ..self.meter.stats() },
            series: std::mem::take(&mut self.recorder).into_series(),
            end: self.meter.counted_until(),
        }
    }
}
