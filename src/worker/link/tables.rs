//! The tables that a worker has opened, its clock on each, and the requests that carry the clock.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::lanes::{Envelopes, Lanes};
use super::{Ask, Change, Parts, TableRequest, Wire};
use crate::diagnosis::Note;
use crate::error::Error;
use crate::protocol::{
    Add, CallId, Caller, Clock, Delta, Envelope, MeetingId, Query, Read, Reply, Route, ShardId,
    ToShard, WorldId,
};
use crate::settings::{Consistency, TableSpec};

#[derive(Default)]
pub(in crate::worker) struct Tables {
    tables: SmallVec<[Opened; 1]>,
    by_name: FxHashMap<(WorldId, Arc<str>), usize>,
    /// By the call that is opening a table: the table, and later calls that wait for it too.
    opening: FxHashMap<CallId, (usize, Vec<CallId>)>,
    is_closed: bool,
}

struct Opened {
    id: MeetingId,
    spec: Arc<TableSpec>,
    lane: usize,
    /// The call that opens it, until that has succeeded.
    opened_by: Option<CallId>,
    clock: Clock,
    /// Whether adds of an earlier run may still wait for their round.
    is_restored: bool,
}

impl Tables {
    pub fn named(&self, world: WorldId, name: &Arc<str>) -> Option<Arc<TableSpec>> {
        self.by_name.get(&(world, name.clone())).map(|&index| self.tables[index].spec.clone())
    }

    pub fn clocks(&self) -> Vec<(WorldId, Arc<str>, u64)> {
        let clocked = self.tables.iter().filter(|table| table.spec.keeps_clocks());
        clocked
            .map(|table| (table.id.world, table.spec.name.clone(), table.clock.reading()))
            .collect()
    }

    pub(super) fn snapshot(&self) -> Vec<(MeetingId, Clock)> {
        self.tables.iter().map(|table| (table.id, table.clock)).collect()
    }

    pub(super) fn restore(&mut self, id: MeetingId, clock: Clock) {
        if let Some(table) = self.tables.iter_mut().rfind(|table| table.id == id) {
            (table.clock, table.is_restored) = (clock, true);
        }
    }

    pub(super) fn blocked(&self, lanes: &Lanes) -> Option<Arc<str>> {
        self.tables.iter().find(|table| lanes.is_blocked(table.lane)).map(|t| t.spec.name.clone())
    }

    /// Answers `call` with the table of this name, if there is one.
    pub(super) fn reopen(
        &mut self,
        call: CallId,
        world: WorldId,
        name: &Arc<str>,
        wire: &mut Wire,
    ) -> bool {
        let Some(&index) = self.by_name.get(&(world, name.clone())) else { return false };
        match self.tables[index].opened_by.and_then(|first| self.opening.get_mut(&first)) {
            Some((_, others)) => others.push(call),
            None => wire.end(call, Reply::Table(index)),
        }
        true
    }

    pub(super) fn begin_open(
        &mut self,
        call: CallId,
        id: MeetingId,
        spec: Arc<TableSpec>,
        lanes: &mut Lanes,
    ) {
        self.by_name.insert((id.world, spec.name.clone()), self.tables.len());
        self.opening.insert(call, (self.tables.len(), Vec::new()));
        let lane = lanes.add_lane();
        self.tables.push(Opened {
            id,
            spec,
            lane,
            opened_by: Some(call),
            clock: Clock::default(),
            is_restored: false,
        });
    }

    /// Takes the reply if `call` is an `open`, and otherwise gives it back.
    pub(super) fn end_open(
        &mut self,
        call: CallId,
        reply: Reply,
        lanes: &mut Lanes,
        wire: &mut Wire,
    ) -> Option<Reply> {
        let Some((index, others)) = self.opening.remove(&call) else { return Some(reply) };
        let table = &mut self.tables[index];
        let reply = if let Reply::Refused(_) = reply {
            self.by_name.remove(&(table.id.world, table.spec.name.clone()));
            reply
        } else {
            table.opened_by = None;
            if self.is_closed {
                table.leave(lanes, wire);
            }
            Reply::Table(index)
        };
        [call].into_iter().chain(others).for_each(|call| wire.end(call, reply.clone()));
        None
    }

    pub(super) fn close(&mut self, lanes: &mut Lanes, wire: &mut Wire) {
        self.is_closed = true;
        for table in self.tables.iter_mut().filter(|table| table.opened_by.is_none()) {
            table.leave(lanes, wire);
        }
    }

    pub(super) fn submit(
        &mut self,
        call: CallId,
        table: usize,
        request: TableRequest,
        lanes: &mut Lanes,
        wire: &mut Wire,
    ) -> Note {
        let table = &mut self.tables[table];
        let caller = wire.caller(call);
        match request {
            TableRequest::Add(_) if table.clock.is_finished => {
                let why = "this worker has called finish on the table, and can add no more";
                wire.end(call, Reply::Refused(Error::invalid(why)));
            }
            TableRequest::Add(change) => {
                table.add(caller, change, lanes, wire);
                return Note::Clock(table.effect_needs());
            }
            TableRequest::Read(asks) => {
                return table.read(caller, asks, table.read_needs(), lanes, wire);
            }
            TableRequest::Peek(asks) => table.peek(caller, asks, lanes, wire),
            TableRequest::Flush if lanes.is_idle(table.lane) && !table.is_restored => {
                wire.end(call, Reply::Done)
            }
            TableRequest::Flush => {
                let asks =
                    table.every_shard(|| Ask { query: Query::Nothing, answer_size: 0, work: 0 });
                return table.read(caller, asks, table.effect_needs(), lanes, wire);
            }
            TableRequest::Finish => {
                let envelopes = table.finish(Some(caller), wire.rank);
                lanes.write(table.lane, call, envelopes, None, false, wire);
            }
        }
        Note::None
    }
}

impl Opened {
    /// The clock that all workers must reach before a read is answered.
    fn read_needs(&self) -> u64 {
        match self.spec.consistency {
            Consistency::Async => 0,
            Consistency::Ssp(slack) if !self.clock.is_finished => {
                self.clock.adds.saturating_sub(slack)
            }
            Consistency::Ssp(_) | Consistency::Bsp => self.clock.reading(),
        }
    }

    /// The clock that all workers must reach before this one's adds have taken effect.
    fn effect_needs(&self) -> u64 {
        if self.spec.consistency == Consistency::Bsp { self.clock.adds } else { 0 }
    }

    fn add(&mut self, caller: Caller, change: Change, lanes: &mut Lanes, wire: &mut Wire) {
        let Change { mut parts, rate, site, awaited } = change;
        if self.spec.keeps_clocks() && parts.len() < self.spec.shard_count() {
            let mut all = self.every_shard(|| Delta::Nothing);
            parts.into_iter().for_each(|(shard, delta)| all[shard].1 = delta);
            parts = all;
        }
        let (size, clock) = (parts.iter().map(|part| part.1.size()).sum(), self.clock.adds);
        self.clock.adds += 1;
        wire.count_sent(wire.scale.of(size));
        let envelopes = self.address(parts, caller.rank, |_, delta| {
            let bytes = wire.scale.of_part(delta.size(), size);
            let work = match delta {
                Delta::EveryRow(_) | Delta::EveryColumn(_) => {
                    self.spec.rows_of(0).len() * self.spec.row_size()
                }
                _ => delta.size(),
            };
            (
                ToShard::Add(Add { caller, clock, delta, rate, site: site.clone(), awaited, work }),
                bytes,
            )
        });
        lanes.write(self.lane, caller.call, envelopes, Some(size), awaited, wire);
    }

    fn read(
        &self,
        caller: Caller,
        asks: Parts<Ask>,
        needs: u64,
        lanes: &mut Lanes,
        wire: &mut Wire,
    ) -> Note {
        let asked: usize = asks.iter().map(|ask| ask.1.query.size()).sum();
        let answered: usize = asks.iter().map(|ask| ask.1.answer_size).sum();
        wire.count_sent(wire.scale.of(asked));
        lanes.expect_answers(caller.call, asks.len(), wire.scale.of(answered));
        let envelopes =
            self.address(asks, caller.rank, |part, Ask { query, answer_size, work }| {
                let (bytes, answer_bytes) = (
                    wire.scale.of_part(query.size(), asked),
                    Some(wire.scale.of_part(answer_size, answered)),
                );
                (ToShard::Read(Read { caller, part, needs, query, answer_bytes, work }), bytes)
            });
        lanes.post(self.lane, envelopes, wire);
        Note::Clock(needs)
    }

    fn peek(&self, caller: Caller, asks: Parts<Ask>, lanes: &mut Lanes, wire: &Wire) {
        lanes.expect_answers(caller.call, asks.len(), 0);
        let envelopes = self.address(asks, caller.rank, |part, Ask { query, work, .. }| {
            (ToShard::Read(Read { caller, part, needs: 0, query, answer_bytes: None, work }), 0)
        });
        envelopes
            .into_iter()
            .for_each(|(envelope, _)| wire.transport.post(envelope, Route::Direct));
    }

    /// Sets the clock to infinity, and returns the envelopes that tell the shards, if any must be.
    fn finish(&mut self, caller: Option<Caller>, rank: usize) -> Envelopes {
        if std::mem::replace(&mut self.clock.is_finished, true) || !self.spec.keeps_clocks() {
            return Envelopes::new();
        }
        let clock = self.clock.adds;
        self.address(self.every_shard(|| ()), rank, |_, ()| (ToShard::Finish { clock, caller }, 0))
    }

    /// Finishes on behalf of a trainer that has returned.
    fn leave(&mut self, lanes: &mut Lanes, wire: &mut Wire) {
        let envelopes = self.finish(None, wire.rank);
        lanes.post(self.lane, envelopes, wire);
    }

    fn every_shard<T>(&self, part: impl Fn() -> T) -> Parts<T> {
        (0..self.spec.shard_count()).map(|shard| (shard, part())).collect()
    }

    /// Workers start with different shards, so that they do not all queue at the first.
    fn address<T>(
        &self,
        parts: Parts<T>,
        rank: usize,
        message: impl Fn(usize, T) -> (ToShard, u64),
    ) -> Envelopes {
        let start = parts.partition_point(|part| part.0 < rank % self.spec.shard_count());
        let envelope = |(part, (index, item))| {
            let (message, bytes) = message(part, item);
            (Envelope::Shard(ShardId { table: self.id, index }, message), bytes)
        };
        let mut envelopes: Envelopes = parts.into_iter().enumerate().map(envelope).collect();
        envelopes.rotate_left(start);
        envelopes
    }
}
