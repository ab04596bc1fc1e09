//! A worker's dealings with the other actors: it turns requests into envelopes, holds back those
//! that must wait, and turns the envelopes that come back into replies.

mod lanes;
mod meetings;
mod tables;

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use self::lanes::Lanes;
use self::meetings::Meetings;
use self::tables::Tables;
use crate::diagnosis::Note;
use crate::payload::Data;
use crate::protocol::{
    CallId, Caller, Delta, Envelope, Part, Port, Query, Reply, Route, Signature, Site, Transport,
};
use crate::settings::TableSpec;

/// What a call asks for, with its data.
pub(super) enum Request {
    Meet(Part),
    /// With the initial value, on rank 0.
    Open(Arc<TableSpec>, Option<Data>),
    Table(usize, TableRequest),
}

pub(super) enum TableRequest {
    Add(Change),
    Read(Parts<Ask>),
    Peek(Parts<Ask>),
    Flush,
    Finish,
}

/// One item for each shard concerned, in rising order of shards.
pub(super) type Parts<T> = SmallVec<[(usize, T); 1]>;

/// An add, split over the shards that own its rows.
pub(super) struct Change {
    pub parts: Parts<Delta>,
    pub rate: f64,
    pub site: Site,
    pub awaited: bool,
}

/// One shard's part of a read.
pub(super) struct Ask {
    pub query: Query,
    pub answer_size: usize,
    pub work: usize,
}

pub(super) struct Link {
    pub wire: Wire,
    pub tables: Tables,
    pub meetings: Meetings,
    lanes: Lanes,
}

/// The two ends that the link's parts write to: the transport, and the trainer's replies.
pub(super) struct Wire {
    pub rank: usize,
    pub transport: Arc<dyn Transport>,
    /// Calls that have ended, in the order in which they did.
    pub ended: VecDeque<(CallId, Reply)>,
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

    fn end(&mut self, call: CallId, reply: Reply) {
        self.ended.push_back((call, reply));
    }

    fn count_sent(&mut self, bytes: u64) {
        self.bytes_sent = self.bytes_sent.saturating_add(bytes);
    }

    fn count_received(&mut self, bytes: u64) {
        self.bytes_received = self.bytes_received.saturating_add(bytes);
    }
}

impl Link {
    pub fn new(rank: usize, workers: usize, transport: Arc<dyn Transport>) -> Link {
        let wire =
            Wire { rank, transport, ended: VecDeque::new(), bytes_sent: 0, bytes_received: 0 };
        Link {
            wire,
            tables: Tables::default(),
            meetings: Meetings::new(workers),
            lanes: Lanes::default(),
        }
    }

    /// Starts a call, and says what it will wait for.
    pub fn submit(&mut self, call: CallId, signature: &Signature, request: Request) -> Note {
        let Link { wire, tables, meetings, lanes } = self;
        match request {
            Request::Meet(part) => {
                wire.count_sent(meetings.sent_size(signature, &part, wire.rank) as u64);
                Note::Meeting(meetings.join(call, signature, part, lanes, wire).number)
            }
            Request::Open(spec, _) if tables.reopen(call, &spec.name, wire) => Note::None,
            Request::Open(spec, init) => {
                let part = init.map_or(Part::Nothing, Part::Data);
                let id = meetings.join(call, signature, part, lanes, wire);
                tables.begin_open(call, id, spec, lanes);
                Note::Meeting(id.number)
            }
            Request::Table(table, request) => tables.submit(call, table, request, lanes, wire),
        }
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
