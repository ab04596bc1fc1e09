//! A worker from its trainer's first poll to the end of the run.

use super::State;
use crate::diagnosis::{Activity, Status, Strayed};
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{Series, Span, WorkerStats};
use crate::protocol::Letter;
use crate::settings::{Crash, Nanos};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Running,
    /// It has crashed, and waits to be started again.
    Down,
    /// The trainer has returned, and some of what it sent has not arrived.
    Returned,
    Retired,
}

/// What a worker leaves when the run is over.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Summary {
    pub status: Status,
    pub stats: WorkerStats,
    pub series: Series,
    /// When it retired.
    pub end: Nanos,
    pub spans: Vec<Span>,
    /// The calls of its first life.
    pub calls: u64,
    /// Its planned crashes that never fired.
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub unfired: Vec<Crash>,
}

impl State {
    /// Whether what the trainer of this life does still has an effect.
    pub fn is_alive(&self, life: u32) -> bool {
        life == self.life && self.phase == Phase::Running && !self.transport().has_stopped()
    }

    /// Whether the trainer may be polled.
    pub fn may_run(&self) -> bool {
        !self.is_yielding && self.is_alive(self.life)
    }

    /// The worker has its thread again, after the others had a chance at it.
    pub fn begin_turn(&mut self) {
        self.calls_this_turn = 0;
    }

    /// Counts the time up to now, which was spent `in_trainer` or in waiting for a wake-up.
    pub(super) fn account(&mut self, in_trainer: bool) -> Nanos {
        let now = self.now();
        if self.phase != Phase::Retired {
            let is_computing = in_trainer || !self.costs.is_empty();
            self.meter.advance(now, is_computing, self.slots.has_unfinished_call());
        }
        now
    }

    /// The trainer is about to be polled. Returns the time.
    pub fn begin_poll(&mut self) -> Nanos {
        self.is_polling = true;
        self.account(false)
    }

    pub fn end_poll(&mut self) {
        self.is_polling = false;
        self.account(true);
    }

    pub fn on_return(&mut self, life: u32, result: Result<()>) {
        if !self.is_alive(life) {
            return;
        }
        if let Some(error) = result.err().or(self.loss.take()) {
            return self.fail(error);
        }
        if self.fail_replay(Strayed::Returned) {
            return;
        }
        if self.log.is_some() && self.crashes.at_return(self.recovery.born, self.now()) {
            return self.crash();
        }
        self.log = None;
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
        if self.phase == Phase::Returned && self.link.is_settled() && self.checkpoint.is_none() {
            self.account(false);
            self.phase = Phase::Retired;
            self.transport().retire(self.rank());
        }
    }

    /// Whether nothing but another actor can make this worker go on.
    pub fn depends_on_others(&self) -> bool {
        self.phase != Phase::Running || self.slots.awaits_a_call()
    }

    fn activity(&mut self) -> Activity {
        let awaited = self.slots.awaited();
        match (self.phase, self.link.blocked_table()) {
            (Phase::Down, _) => Activity::Down,
            (Phase::Running, _) if !awaited.is_empty() => Activity::Waiting(awaited),
            (Phase::Running, _) => Activity::Outside(self.last_call.clone()),
            (_, Some(table)) => Activity::Draining(table),
            (_, None) => Activity::Returned { collectives: self.link.meetings.joined() },
        }
    }

    pub fn summary(&mut self) -> Summary {
        self.account(false);
        let activity = self.activity();
        let wire = &self.link.wire;
        let (bytes_sent, bytes_received) = (wire.bytes_sent, wire.bytes_received);
        let describe = |letter: &Letter| {
            format!("from rank {} with tag {}, sent at {}", letter.from, letter.tag, letter.site)
        };
        let letters = || self.link.inbox.letters();
        let unreceived = letters().next().map(|oldest| (letters().count(), describe(oldest)));
        Summary {
            spans: self
                .timeline
                .take()
                .map_or_else(Vec::new, |timeline| timeline.into_spans(self.meter.counted_until())),
            calls: self.crashes.calls(),
            unfired: self.crashes.pending().to_vec(),
            status: Status { activity, clocks: self.link.tables.clocks(), unreceived },
            stats: WorkerStats {
                bytes_sent,
                bytes_received,
                restarts: self.life,
                ..self.meter.stats()
            },
            series: std::mem::take(&mut self.recorder).into_series(),
            end: self.meter.counted_until(),
        }
    }
}
