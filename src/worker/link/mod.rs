//! A worker's dealings with the other actors: it turns requests into envelopes, holds back those
//! that must wait, and turns the envelopes that come back into replies.

mod inbox;
mod lanes;
mod meetings;
mod request;
mod tables;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use self::inbox::Inbox;
pub(super) use self::inbox::Receive;
use self::lanes::Lanes;
use self::meetings::Meetings;
pub(super) use self::request::{Ask, Attendance, Change, Parts, Request, TableRequest};
use self::tables::Tables;
use crate::diagnosis::Note;
use crate::payload::Data;
use crate::protocol::{
    CallId, Caller, Envelope, Letter, MeetingId, Part, Port, Reply, Route, Signature,
    ToCoordinator, ToWorker, Transport, WorkerSnapshot,
};
use crate::settings::Scale;

pub(super) struct Link {
    pub wire: Wire,
    pub tables: Tables,
    pub meetings: Meetings,
    pub inbox: Box<Inbox>,
    lanes: Lanes,
    /// The lane to each worker that this one has sent to.
    receivers: FxHashMap<usize, usize>,
}

/// The two ends that the link's parts write to: the transport, and the trainer's replies.
pub(super) struct Wire {
    pub rank: usize,
    scale: Scale,
    pub transport: Arc<dyn Transport>,
    /// Calls that have ended, in the order in which they did.
    pub ended: SmallVec<[(CallId, Reply); 1]>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

impl Wire {
    fn caller(&self, call: CallId) -> Caller {
        Caller { rank: self.rank, call }
    }

    fn send(&self, envelope: Envelope, bytes: u64) {
        self.transport.post(envelope, Route::Network { from: Port::Worker(self.rank), bytes });
    }

    pub fn end(&mut self, call: CallId, reply: Reply) {
        self.ended.push((call, reply));
    }

    fn count_sent(&mut self, bytes: u64) {
        self.bytes_sent = self.bytes_sent.saturating_add(bytes);
    }

    fn count_received(&mut self, bytes: u64) {
        self.bytes_received = self.bytes_received.saturating_add(bytes);
    }
}

impl Link {
    pub fn new(rank: usize, scale: Scale, transport: Arc<dyn Transport>) -> Link {
        let wire = Wire {
            rank,
            scale,
            transport,
            ended: SmallVec::new(),
            bytes_sent: 0,
            bytes_received: 0,
        };
        let (tables, meetings, inbox, lanes, receivers) = Default::default();
        Link { wire, tables, meetings, inbox, lanes, receivers }
    }

    /// Starts a call, and says what it will wait for.
    pub fn submit(&mut self, call: CallId, signature: &mut Signature, request: Request) -> Note {
        let Link { wire, tables, meetings, inbox, lanes, receivers } = self;
        let (attendance, part) = match request {
            Request::Meet(attendance, part) => (attendance, part),
            Request::MeetAs(attendance, form, data) => {
                signature.form = form;
                (attendance, Part::Data(data))
            }
            Request::Split(attendance, color) => {
                (attendance, Part::Color { color, split: meetings.next_split() })
            }
            Request::Open(_, spec, _) if tables.reopen(call, signature.world, &spec.name, wire) => {
                return Note::None;
            }
            Request::Open(attendance, spec, init) => {
                tables.begin_open(call, meetings.next(signature.world), spec, lanes);
                (attendance, init.map_or(Part::Nothing, Part::Data))
            }
            Request::Table(table, request) => {
                return tables.submit(call, table, request, lanes, wire);
            }
            Request::Send(to, letter) => {
                let (lane, size) = (
                    *receivers.entry(to).or_insert_with(|| lanes.add_lane()),
                    letter.packet.size(),
                );
                let bytes = wire.scale.of(size);
                wire.count_sent(bytes);
                let envelope = Envelope::Worker(to, ToWorker::Letter(wire.caller(call), letter));
                lanes.write(lane, call, smallvec![(envelope, bytes)], Some(size), false, wire);
                return Note::None;
            }
            Request::Receive(receive, _) => {
                if inbox.request(call, receive) {
                    wire.end(call, Reply::Held);
                }
                return Note::None;
            }
            Request::Answered(reply) => {
                wire.end(call, reply);
                return Note::None;
            }
        };
        Note::Meeting(meetings.join(call, signature, attendance, part, lanes, wire))
    }

    pub fn on_letter(&mut self, sender: Caller, letter: Letter) {
        self.deliver(letter);
        let receipt = ToWorker::Receipt { call: sender.call, arrived: true, applied: true };
        self.wire.transport.tell(sender.rank, receipt);
    }

    fn deliver(&mut self, letter: Letter) {
        if let Some(call) = self.inbox.deliver(letter) {
            self.wire.end(call, Reply::Held);
        }
    }

    /// The message that a receive holds.
    pub fn take_letter(&mut self, call: CallId) -> Reply {
        let letter = self.inbox.take(call).expect("the receive holds a message");
        self.wire.count_received(self.wire.scale.of(letter.packet.size()));
        Reply::Letter(Box::new(letter))
    }

    pub fn cancel_receive(&mut self, call: CallId) {
        if let Some(other) = self.inbox.cancel(call) {
            self.wire.end(other, Reply::Held);
        }
    }

    /// Sends the coordinator what a checkpoint on disk needs of this worker.
    pub fn snapshot(&self) {
        let snapshot = WorkerSnapshot {
            clocks: self.tables.snapshot(),
            letters: Some(self.inbox.letters().cloned().collect()),
        };
        self.wire
            .transport
            .tell_coordinator(ToCoordinator::OfWorker(self.wire.rank, Box::new(snapshot)));
    }

    pub fn restore(&mut self, snapshot: WorkerSnapshot, answer_to: MeetingId) {
        snapshot.clocks.into_iter().for_each(|(table, clock)| self.tables.restore(table, clock));
        if let Some(letters) = snapshot.letters {
            self.inbox.discard_free();
            letters.into_iter().for_each(|letter| self.deliver(letter));
        }
        self.wire.transport.tell_coordinator(ToCoordinator::Ready(answer_to));
    }

    /// A collective has ended.
    pub fn on_reply(&mut self, call: CallId, reply: Reply, bytes: u64) {
        self.wire.count_received(bytes);
        if let Some(reply) = self.tables.end_open(call, reply, &mut self.lanes, &mut self.wire) {
            self.wire.end(call, reply);
        }
    }

    pub fn on_answer(&mut self, call: CallId, part: usize, data: Option<Data>) {
        self.lanes.on_answer(call, part, data, &mut self.wire);
    }

    pub fn on_receipt(&mut self, call: CallId, arrived: bool, applied: bool) {
        self.lanes.on_receipt(call, arrived, applied, &mut self.wire);
        self.meetings.release(&self.lanes, &self.wire);
    }

    /// The trainer has returned: it finishes with every table.
    pub fn close(&mut self) {
        self.tables.close(&mut self.lanes, &mut self.wire);
    }

    /// Whether everything that the worker has sent has arrived.
    pub fn is_settled(&self) -> bool {
        self.lanes.oldest_unarrived().is_none()
    }

    /// The name of a table whose window holds adds back.
    pub fn blocked_table(&self) -> Option<Arc<str>> {
        self.tables.blocked(&self.lanes)
    }
}
