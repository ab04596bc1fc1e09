//! The simulated clock, and the events that are due now and later.

use std::collections::VecDeque;
use std::sync::mpsc;

use slab::Slab;

use super::ports::Flight;
use crate::engine::timer_queue::{TimerKey, TimerQueue};
use crate::protocol::{Caller, Envelope, Outbox, Timer, ToWorker, WorkerId};
use crate::settings::Nanos;

/// Gives the message of a `compute`'s panic, or `None`, once it has really ended.
pub(super) type JobEnd = mpsc::Receiver<Option<String>>;

/// Each member of a collective with its reply, in rank order.
pub(super) type Replies = Vec<(WorkerId, ToWorker)>;

/// An envelope's place in the queue. Envelopes are large and events are moved often, so an event has only this.
#[derive(Clone, Copy)]
pub(super) struct EnvelopeId(usize);

pub(super) enum SimEvent {
    /// A message starts to leave its sender's port.
    Departure(EnvelopeId, Flight),
    Arrival(EnvelopeId),
    /// A worker's incarnation ends, by plan or at random.
    Crash {
        worker: WorkerId,
        incarnation: u32,
        is_planned: bool,
    },
    /// The members of a collective get their replies.
    Conclusion(Replies),
    /// The data has moved of the collective with this number, which a loss could have aborted.
    Moved(u64),
    /// Those of a message that the coordinator has handled ahead of its turn.
    Effects(Outbox),
    Timer(Timer),
    Worked(Caller, Option<JobEnd>),
}

#[derive(Default)]
pub(super) struct EventQueue {
    pub now: Nanos,
    /// The events of this instant, in order.
    pub due: VecDeque<SimEvent>,
    pub later: TimerQueue<SimEvent>,
    envelopes: Slab<Envelope>,
}

impl EventQueue {
    pub fn starting_at(now: Nanos) -> Self {
        Self { now, ..Self::default() }
    }

    #[inline]
    pub fn plan(&mut self, at: Nanos, event: SimEvent) -> Option<TimerKey> {
        if at > self.now {
            return Some(self.later.add(at, event));
        }
        self.due.push_back(event);
        None
    }

    #[inline]
    pub fn pack(&mut self, envelope: Envelope) -> EnvelopeId {
        EnvelopeId(self.envelopes.insert(envelope))
    }

    #[inline]
    pub fn envelope(&self, packed: EnvelopeId) -> &Envelope {
        &self.envelopes[packed.0]
    }

    #[inline]
    pub fn unpack(&mut self, packed: EnvelopeId) -> Envelope {
        self.envelopes.remove(packed.0)
    }

    pub fn deliver_first(&mut self, envelope: Envelope) {
        let packed = self.pack(envelope);
        self.due.push_front(SimEvent::Arrival(packed));
    }

    #[inline]
    pub fn next_due(&mut self) -> Option<SimEvent> {
        self.due.pop_front()
    }
}
