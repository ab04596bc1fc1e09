//! Requests on their way: an ordered lane to each table and receiver, with a window on each.

use std::collections::{BTreeSet, VecDeque};

use smallvec::{SmallVec, smallvec};

use super::Wire;
use crate::payload::Data;
use crate::protocol::{CallId, Envelope, Reply};
use crate::worker::call_map::CallMap;

const WINDOW_ITEMS: usize = 1024;
const WINDOW_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Lanes {
    lanes: SmallVec<[Lane; 1]>,
    writes: CallMap<Write>,
    reads: CallMap<Read>,
    /// The writes, sent or held back, that have not reached all their targets.
    unarrived: BTreeSet<CallId>,
}

#[derive(Default)]
struct Lane {
    /// A write that does not fit the window, and all that came after it.
    held: VecDeque<Outgoing>,
    window_items: usize,
    window_bytes: usize,
}

/// Envelopes, each with the bytes that it counts as on the network.
pub(super) type Envelopes = SmallVec<[(Envelope, u64); 1]>;

struct Outgoing {
    envelopes: Envelopes,
    /// The room that it takes in the window, if it takes any.
    size: Option<usize>,
    /// The call that ends as soon as this has left.
    ends: Option<CallId>,
}

struct Write {
    lane: usize,
    size: Option<usize>,
    awaited: bool,
    unarrived: usize,
    unapplied: usize,
}

struct Read {
    parts: SmallVec<[Option<Data>; 1]>,
    missing: usize,
    bytes: u64,
}

impl Lane {
    fn has_room(&self, size: Option<usize>) -> bool {
        size.is_none_or(|size| {
            self.window_items == 0
                || (self.window_items < WINDOW_ITEMS && self.window_bytes + size <= WINDOW_BYTES)
        })
    }

    fn dispatch(&mut self, outgoing: Outgoing, wire: &mut Wire) {
        if let Some(size) = outgoing.size {
            self.window_items += 1;
            self.window_bytes += size;
        }
        outgoing.envelopes.into_iter().for_each(|(envelope, bytes)| wire.send(envelope, bytes));
        if let Some(call) = outgoing.ends {
            wire.end(call, Reply::Done);
        }
    }

    fn push(&mut self, outgoing: Outgoing, wire: &mut Wire) {
        if self.held.is_empty() && self.has_room(outgoing.size) {
            self.dispatch(outgoing, wire);
        } else {
            self.held.push_back(outgoing);
        }
    }

    fn free(&mut self, size: usize, wire: &mut Wire) {
        self.window_items -= 1;
        self.window_bytes -= size;
        while self.held.front().is_some_and(|next| self.has_room(next.size)) {
            let next = self.held.pop_front().expect("there is a front");
            self.dispatch(next, wire);
        }
    }
}

impl Lanes {
    pub fn add_lane(&mut self) -> usize {
        self.lanes.push(Lane::default());
        self.lanes.len() - 1
    }

    /// Sends envelopes that are answered with receipts. The call ends once they have taken effect
    /// if it is `awaited`, and otherwise once they have left.
    pub fn write(
        &mut self,
        lane: usize,
        call: CallId,
        envelopes: Envelopes,
        size: Option<usize>,
        awaited: bool,
        wire: &mut Wire,
    ) {
        let parts = envelopes.len();
        if parts == 0 {
            return wire.end(call, Reply::Done);
        }
        self.writes.insert(call, Write { lane, size, awaited, unarrived: parts, unapplied: parts });
        self.unarrived.insert(call);
        self.lanes[lane].push(Outgoing { envelopes, size, ends: (!awaited).then_some(call) }, wire);
    }

    /// Sends envelopes in their turn, and expects no receipt.
    pub fn post(&mut self, lane: usize, envelopes: Envelopes, wire: &mut Wire) {
        self.lanes[lane].push(Outgoing { envelopes, size: None, ends: None }, wire);
    }

    /// The call ends when `parts` answers have come, which count as `bytes` received.
    pub fn expect_answers(&mut self, call: CallId, parts: usize, bytes: u64) {
        self.reads.insert(call, Read { parts: smallvec![None; parts], missing: parts, bytes });
    }

    pub fn on_answer(&mut self, call: CallId, part: usize, data: Option<Data>, wire: &mut Wire) {
        let read = self.reads.get(call).expect("only reads are answered");
        read.parts[part] = data;
        read.missing -= 1;
        if read.missing == 0 {
            wire.count_received(read.bytes);
            wire.end(call, Reply::Parts(read.parts.drain(..).flatten().collect()));
            self.reads.remove(call);
        }
    }

    pub fn on_receipt(&mut self, call: CallId, arrived: bool, applied: bool, wire: &mut Wire) {
        let write = self.writes.get(call).expect("only writes get receipts");
        write.unarrived -= usize::from(arrived);
        write.unapplied -= usize::from(applied);
        if arrived && write.unarrived == 0 {
            self.unarrived.remove(&call);
        }
        if write.unapplied == 0 {
            if write.awaited {
                wire.end(call, Reply::Done);
            }
            if let Some(size) = write.size {
                self.lanes[write.lane].free(size, wire);
            }
            self.writes.remove(call);
        }
    }

    pub fn oldest_unarrived(&self) -> Option<CallId> {
        self.unarrived.first().copied()
    }

    /// Whether every write in the lane has taken effect.
    pub fn is_idle(&self, lane: usize) -> bool {
        self.lanes[lane].window_items == 0
    }

    pub fn is_blocked(&self, lane: usize) -> bool {
        !self.lanes[lane].held.is_empty()
    }
}
