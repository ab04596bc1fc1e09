//! The tables that a worker has opened, its clock on each, and the requests that carry the clock.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::call_table::{Assembly, PendingRead, Progress, Refresh, Write};
use super::calls::Context;
use super::lanes::Lanes;
use super::split::{self, ByShard};
use crate::error::Error;
use crate::observe::Event;
use crate::payload::Data;
use crate::protocol::{
    Add, AnswerSize, CallId, Caller, Clock, Delta, Effect, Envelope, Outbox, Query, Read, Reply,
    Route, ShardId, Site, TableId, ToShard, Wait, WorkerId, WorldId,
};
use crate::settings::{Consistency, TableSpec};

#[derive(Default)]
pub(super) struct Tables {
    pub opened: SmallVec<[OpenTable; 1]>,
    by_name: FxHashMap<(WorldId, Arc<str>), usize>,
    by_id: FxHashMap<TableId, usize>,
    /// Whether the trainer has returned.
    is_closed: bool,
}

pub(super) struct OpenTable {
    pub id: TableId,
    pub spec: Arc<TableSpec>,
    pub lane: usize,
    pub clock: Clock,
    /// The call that opens it, until that has succeeded.
    pub opening: Option<CallId>,
    /// Whether adds of an earlier run may still wait for their round.
    is_restored: bool,
    /// Whether the shards count the worker as lost. It is on a table with clocks from a crash until it rejoins.
    is_outside: bool,
    /// The round of the replay's log in which the trainer last made a `refresh`, if it has made one.
    refreshed_in: Option<u64>,
    /// Under replay, all rows as of the last `refresh`, since a restarted trainer has lost its copy.
    pub mirror: Option<Box<Data>>,
}

impl Tables {
    /// The place in `opened` of the table with this name.
    pub fn find(&self, world: WorldId, name: &Arc<str>) -> Option<usize> {
        self.by_name.get(&(world.of_tables(), name.clone())).copied()
    }

    /// `opening` is this worker's call, if it is there to open it. Returns the new table's place.
    pub fn enter(
        &mut self,
        opening: Option<CallId>,
        id: TableId,
        spec: Arc<TableSpec>,
        lane: usize,
    ) -> usize {
        let place = self.opened.len();
        let is_outside = opening.is_none() && spec.keeps_clocks();
        self.by_name.insert((id.world.of_tables(), spec.name.clone()), place);
        self.by_id.insert(id, place);
        self.opened.push(OpenTable {
            id,
            spec,
            lane,
            opening,
            is_outside,
            clock: Clock::default(),
            is_restored: false,
            refreshed_in: None,
            mirror: None,
        });
        place
    }

    /// Takes the coordinator's reply to an `open`, and returns the trainer's.
    pub fn end_open(
        &mut self,
        place: usize,
        reply: Reply,
        lanes: &mut Lanes,
        cx: &mut Context<'_>,
    ) -> Reply {
        if let Reply::Refused(_) | Reply::Lost(..) = reply {
            self.forget(place);
            return reply;
        }
        let table = &mut self.opened[place];
        table.opening = None;
        if self.is_closed {
            table.leave(lanes, cx);
        }
        Reply::Table(place)
    }

    /// Frees the name of a table that was never opened. Its place stays taken.
    fn forget(&mut self, place: usize) {
        let OpenTable { id, spec, .. } = &self.opened[place];
        let name = (id.world.of_tables(), spec.name.clone());
        // The coordinator may have told of a real table with that name or id since.
        if self.by_name.get(&name) == Some(&place) {
            self.by_name.remove(&name);
        }
        if self.by_id.get(id) == Some(&place) {
            self.by_id.remove(id);
        }
    }

    /// A worker that was not there when a table was opened has no clock to restore.
    pub fn restore(&mut self, id: TableId, clock: Clock) {
        if let Some(&place) = self.by_id.get(&id) {
            (self.opened[place].clock, self.opened[place].is_restored) = (clock, true);
        }
    }

    /// The coordinator says that this shared table exists.
    pub fn learn_of(
        &mut self,
        id: TableId,
        spec: Arc<TableSpec>,
        lanes: &mut Lanes,
    ) -> &mut OpenTable {
        let known = self.by_id.get(&id).copied();
        let place = known.unwrap_or_else(|| self.enter(None, id, spec, lanes.add_lane()));
        self.opened[place].opening = None;
        &mut self.opened[place]
    }

    /// The clocks that the shards count.
    pub fn clocks(&self) -> impl Iterator<Item = &OpenTable> {
        self.opened.iter().filter(|table| table.spec.keeps_clocks() && !table.is_outside)
    }

    /// The worker has crashed, and the others go on. Returns its clocks, counting the adds that have left.
    pub fn on_loss(&mut self, lanes: &Lanes) -> Vec<(TableId, u64)> {
        let left = |table: &OpenTable| table.clock.adds - lanes.waiting(table.lane).count() as u64;
        let clocks = self.clocks().map(|table| (table.id, left(table))).collect();
        for place in 0..self.opened.len() {
            let table = &mut self.opened[place];
            table.clock.is_finished = false;
            table.refreshed_in = None;
            table.is_outside = table.spec.keeps_clocks();
            if table.opening.is_some() {
                self.forget(place);
            }
        }
        clocks
    }

    /// The trainer has returned, so it finishes with every table.
    pub fn close(&mut self, lanes: &mut Lanes, cx: &mut Context<'_>) {
        self.is_closed = true;
        for table in self.opened.iter_mut().filter(|table| table.opening.is_none()) {
            table.leave(lanes, cx);
        }
    }
}

impl OpenTable {
    pub fn rejoin(&mut self, adds: u64) {
        (self.clock, self.is_outside) = (Clock { adds, is_finished: false }, false);
    }

    /// The clock that all workers must reach before a read is answered.
    fn read_needs(&self) -> u64 {
        match self.spec.consistency {
            _ if self.is_outside => 0,
            Consistency::Async => 0,
            Consistency::Ssp(slack) if !self.clock.is_finished => {
                self.clock.adds.saturating_sub(slack)
            }
            Consistency::Ssp(_) | Consistency::Bsp => self.clock.reading(),
        }
    }

    /// The clock that all workers must reach before this one's adds have taken effect.
    fn effect_needs(&self) -> u64 {
        let has_rounds = self.spec.consistency == Consistency::Bsp && !self.is_outside;
        if has_rounds { self.clock.adds } else { 0 }
    }

    pub fn add(
        &mut self,
        call: CallId,
        delta: Delta,
        (rate, wait, site): (f64, Wait, Site),
        lanes: &mut Lanes,
        cx: &mut Context<'_>,
    ) {
        if self.is_outside {
            return cx.reply(call, Reply::Lost(cx.worker, None));
        }
        if self.clock.is_finished {
            let why = "this worker has called finish on the table, and can add no more";
            return cx.reply(call, Reply::Refused(Error::invalid(why)));
        }
        let (caller, scale, clock) = (cx.caller(call), cx.scale, self.clock.adds);
        self.clock.adds += 1;
        let parts = split::delta(&self.spec, delta);
        let size = parts.iter().map(|(_, delta)| delta.size()).sum();
        cx.note(Event::Sent(scale.of(size)));
        let needs = Some(self.effect_needs());
        let write = Write { lane: self.lane, size: Some(size), wait, needs, ..Write::default() };
        lanes.write(call, write, cx, |out| {
            self.address(parts, caller.worker, out, |_, shard, delta| {
                let own = delta.size();
                let work = match delta {
                    Delta::EveryRow(_) | Delta::EveryColumn(_) => {
                        self.spec.rows_of(shard).len() * self.spec.row_size()
                    }
                    _ => own,
                };
                let add = Add { caller, clock, delta, rate, site: site.clone(), wait, work };
                (ToShard::Add(Box::new(add)), Route::Data(scale.of(own)))
            });
        });
    }

    /// `place` is the table's own.
    pub fn read(
        &mut self,
        call: CallId,
        place: usize,
        mut query: Query,
        lanes: &mut Lanes,
        cx: &mut Context<'_>,
    ) {
        let mut refreshed = None;
        if let Query::Changed { has_earlier } = &mut query {
            let last = self.refreshed_in.replace(cx.calls.round());
            *has_earlier = last.is_some();
            refreshed =
                Some(Refresh { table: place, is_first_of_round: last != self.refreshed_in });
        }
        let open = query.is_open().then_some(Assembly::Open(cx.scale, refreshed));
        self.read_at(self.read_needs(), call, (query, open), lanes, cx);
    }

    /// An empty read is answered only after the worker's earlier adds have taken effect.
    pub fn flush(&self, call: CallId, lanes: &mut Lanes, cx: &mut Context<'_>) {
        if lanes.is_idle(self.lane) && !self.is_restored {
            return cx.reply(call, Reply::Done);
        }
        self.read_at(self.effect_needs(), call, (Query::Nothing, None), lanes, cx);
    }

    fn read_at(
        &self,
        needs: u64,
        call: CallId,
        (query, open): (Query, Option<Assembly>),
        lanes: &mut Lanes,
        cx: &mut Context<'_>,
    ) {
        let (caller, spec) = (cx.caller(call), &*self.spec);
        let scale = cx.scale.if_array(!query.has_scalar_answer());
        let (parts, groups) = split::query(spec, query, self.home_shard(cx.worker));
        let answer_size = |shard, query: &Query| query.answer_size(spec, spec.rows_of(shard).len());
        let asked: usize = parts.iter().map(|(_, query)| query.size()).sum();
        let answered: usize = parts.iter().map(|(shard, query)| answer_size(*shard, query)).sum();
        cx.note(Event::Sent(scale.of(asked)));
        let then = open.or(groups.map(Assembly::Join)).unwrap_or(Assembly::AsTheyAre);
        let read =
            PendingRead { bytes: scale.of(answered), needs, then, ..unanswered(parts.len()) };
        cx.expect(call, Progress::Read(read));
        lanes.send(self.lane, cx, |out| {
            self.address(parts, caller.worker, out, |part, shard, query| {
                let answer_size = match query.is_open() {
                    true => AnswerSize::Scaled(scale),
                    false => AnswerSize::Bytes(scale.of(answer_size(shard, &query))),
                };
                let work = query.work(spec, spec.rows_of(shard).len());
                let route = Route::Data(scale.of(query.size()));
                let read = Box::new(Read { caller, part, needs, query, answer_size, work });
                (ToShard::Read(read), route)
            });
        });
    }

    /// It goes past the lane, so it overtakes the worker's own adds.
    pub fn peek(&self, call: CallId, cx: &mut Context<'_>) {
        let (caller, parts) = (cx.caller(call), split::every_shard(&self.spec, |_| Query::Whole));
        cx.expect(call, Progress::Read(unanswered(parts.len())));
        self.address(parts, caller.worker, cx.out, |part, _, query| {
            let read =
                Read { caller, part, needs: 0, query, answer_size: AnswerSize::Free, work: 0 };
            (ToShard::Read(Box::new(read)), Route::Control)
        });
    }

    pub fn finish(&mut self, call: CallId, lanes: &mut Lanes, cx: &mut Context<'_>) {
        let write = Write { lane: self.lane, ..Write::default() };
        let caller = cx.caller(call);
        lanes.write(call, write, cx, |out| self.stop_clock(caller, true, out));
    }

    /// Finishes on behalf of a trainer that has returned.
    fn leave(&mut self, lanes: &mut Lanes, cx: &mut Context<'_>) {
        let caller = cx.caller(CallId { number: cx.calls.table.last_number, slot: 0 });
        lanes.send(self.lane, cx, |out| self.stop_clock(caller, false, out));
    }

    /// Sets the clock to infinity, and tells the shards if they keep clocks and do not know yet.
    fn stop_clock(&mut self, caller: Caller, wants_receipt: bool, out: &mut Outbox) {
        if !std::mem::replace(&mut self.clock.is_finished, true)
            && self.spec.keeps_clocks()
            && !self.is_outside
        {
            let finish = |_, _, ()| {
                (ToShard::Finish { clock: self.clock.adds, caller, wants_receipt }, Route::Data(0))
            };
            self.address(split::every_shard(&self.spec, |_| ()), caller.worker, out, finish);
        }
    }

    /// Workers start with different shards, so that they do not all queue at the first.
    fn home_shard(&self, worker: WorkerId) -> usize {
        worker.index() % self.spec.shard_count()
    }

    /// Lists an envelope for each part. `message` gets the part's position, its shard and the part.
    #[inline]
    fn address<T>(
        &self,
        parts: ByShard<T>,
        worker: WorkerId,
        out: &mut Outbox,
        message: impl Fn(usize, usize, T) -> (ToShard, Route),
    ) {
        let before_home = match parts.len() {
            0 | 1 => 0,
            _ => parts.partition_point(|(shard, _)| *shard < self.home_shard(worker)),
        };
        let first = out.len();
        for (position, (index, part)) in parts.into_iter().enumerate() {
            let (message, route) = message(position, index, part);
            let shard = ShardId { table: self.id, index };
            out.push(Effect::Send(Envelope::Shard(shard, message), route));
        }
        if before_home > 0 {
            out[first..].rotate_left(before_home);
        }
    }
}

fn unanswered(shards: usize) -> PendingRead {
    let answers = smallvec![Data::from_slice::<u8>(&[]); shards];
    PendingRead { answers, missing: shards as u32, bytes: 0, needs: 0, then: Assembly::AsTheyAre }
}
