//! The rules of one shard: the order in which adds take effect and reads are answered.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::clocks::{Clocks, MemberClocks};
use super::contents::Contents;
use crate::diagnosis;
use crate::error::Result;
use crate::observe::{ShardTrack, Timeline};
use crate::payload::Data;
use crate::protocol::{
    Add, Address, AnswerSize, CallId, Caller, Effect, Envelope, FINISHED, NewShard, Outbox,
    PendingAdd, Read, Receipt, Route, RowsSnapshot, Rules, ShardId, Site, ToCoordinator, ToShard,
    ToWorker, Wait, WorkerId, World,
};
use crate::settings::{Consistency, Nanos, TableSpec};

/// One contiguous range of a table's rows, or of its keys' hashes.
pub(crate) struct Shard {
    id: ShardId,
    spec: Arc<TableSpec>,
    contents: Contents,
    world: World,
    clocks: Clocks,
    members: Option<MemberClocks>,
    /// The `Bsp` adds of lost workers that missed their round. Each takes effect alone, with the next
    /// round, so that all who read at one clock still see the same.
    late: Vec<Add>,
    /// The `Bsp` adds that have not taken effect, by their round, from 1.
    rounds: BTreeMap<u64, Vec<Add>>,
    /// Reads by the clock that they need, each list in order of arrival.
    waiting: BTreeMap<u64, Vec<Read>>,
    /// Each member's rank in the table's world, if that is not in the order of their ids.
    ranks: FxHashMap<WorkerId, usize>,
    timeline: Option<Box<Timeline>>,
    /// The time of the message being handled.
    now: Nanos,
}

impl Shard {
    /// `None` if the allocator refuses.
    pub fn new(
        id: ShardId,
        NewShard { spec, world, absent, values, keeps_timeline, checks_finite }: NewShard,
    ) -> Option<Shard> {
        let contents = Contents::new(spec.clone(), id.index, values, checks_finite)?;
        let mut clocks =
            if spec.keeps_clocks() { Clocks::new(world.size()) } else { Clocks::default() };
        let members = absent.filter(|_| spec.keeps_clocks()).map(|absent| {
            let mut members = MemberClocks::new(world.members());
            for worker in absent {
                members.lose(worker, 0, &mut clocks);
            }
            members
        });
        let is_shuffled = spec.consistency == Consistency::Bsp && !world.members().is_sorted();
        let ranks =
            if is_shuffled { world.members().zip(0..).collect() } else { FxHashMap::default() };
        let (rounds, waiting, now) = Default::default();
        Some(Shard {
            id,
            spec,
            contents,
            world,
            clocks,
            members,
            late: Vec::new(),
            rounds,
            waiting,
            ranks,
            timeline: keeps_timeline.then(Box::default),
            now,
        })
    }

    /// Takes out the shard's spans, if it keeps them.
    pub fn track(&mut self, now: Nanos) -> Option<ShardTrack> {
        let spans = self.timeline.take()?.into_spans(now);
        let name = format!("shard {} of table {:?}", self.id.index, self.spec.name);
        Some(ShardTrack { name, spans })
    }

    fn note_arrival(&mut self, caller: Caller, site: Option<&Site>) {
        if let Some(timeline) = &mut self.timeline {
            timeline.open_request(caller, self.now, site);
        }
    }

    fn note_served(&mut self, caller: Caller) {
        if let Some(timeline) = &mut self.timeline {
            timeline.close(caller, self.now);
        }
    }

    /// Its cells, and in a key table their rows' keys.
    pub fn into_values(self) -> (TableSpec, (Data, Data)) {
        (TableSpec::clone(&self.spec), self.contents.entries())
    }

    fn snapshot(&self) -> RowsSnapshot {
        let pending = |add: &Add| PendingAdd {
            round: add.clock + 1,
            rank: add.caller.worker.index(),
            rate: add.rate,
            delta: add.delta.clone(),
        };
        let mut pending: Vec<_> = self.rounds.values().flatten().map(pending).collect();
        pending.sort_unstable_by_key(|add| (add.round, add.rank));
        self.contents.snapshot(pending)
    }

    fn restore(&mut self, snapshot: RowsSnapshot, clocks: &[u64], out: &mut Outbox) {
        // The set-up's own adds are thrown away, and nobody must wait for them.
        let unapplied = std::mem::take(&mut self.rounds).into_values().flatten();
        for add in unapplied.chain(std::mem::take(&mut self.late)) {
            self.acknowledge(add, Receipt::Applied, out);
        }
        self.contents.restore(&snapshot.keys, snapshot.values, snapshot.state);
        if let Some(members) = &mut self.members {
            members.restore(self.world.members().zip(clocks.iter().copied()), &mut self.clocks);
        } else if self.spec.keeps_clocks() {
            self.clocks = Clocks::at(clocks);
        }
        for PendingAdd { round, rank, rate, delta } in snapshot.pending {
            let (caller, site) =
                (Caller { worker: WorkerId::new(rank), call: CallId::NONE }, Site::earlier_run());
            let add =
                Add { caller, clock: round - 1, delta, rate, site, wait: Wait::UntilSent, work: 0 };
            self.rounds.entry(round).or_default().push(add);
        }
    }

    fn try_handle(&mut self, message: ToShard, out: &mut Outbox) -> Result<()> {
        match message {
            ToShard::Add(add) => {
                self.note_arrival(add.caller, Some(&add.site));
                self.add(*add, out)?;
            }
            ToShard::Read(read) => {
                self.note_arrival(read.caller, None);
                if read.needs <= self.clocks.lowest() {
                    self.answer(*read, out);
                } else {
                    self.waiting.entry(read.needs).or_default().push(*read);
                }
            }
            ToShard::Snapshot => {
                // A checkpoint has no place for the adds of workers that are not in it.
                self.take_lost_out_of_rounds();
                self.apply_late(out)?;
                let snapshot = ToCoordinator::ShardSnapshot(self.id, Box::new(self.snapshot()));
                out.push(Effect::to_coordinator(snapshot));
            }
            ToShard::Restore { snapshot, clocks, answer_to } => {
                self.restore(*snapshot, &clocks, out);
                out.push(Effect::to_coordinator(ToCoordinator::Ready(answer_to)));
            }
            ToShard::Finish { clock, caller, wants_receipt } => {
                self.move_clock(caller, clock, FINISHED);
                if wants_receipt {
                    send_receipt(caller, Receipt::ArrivedAndApplied, Route::Control, out);
                }
            }
            ToShard::Lost { worker, clock } => {
                if let Some(members) = &mut self.members {
                    members.lose(worker, clock, &mut self.clocks);
                }
            }
            ToShard::Rejoined { worker, clock, last_call } => {
                self.take_lost_out_of_rounds();
                if let Some(members) = &mut self.members {
                    members.rejoin(worker, clock, last_call, &mut self.clocks);
                }
            }
        }
        if self.spec.keeps_clocks() { self.advance(out) } else { Ok(()) }
    }

    /// Says whether the request is in its turn, as all are but some of a lost worker's.
    fn move_clock(&mut self, caller: Caller, from: u64, to: u64) -> bool {
        if let Some(members) = &mut self.members {
            return members.advance(caller, to, &mut self.clocks);
        }
        self.clocks.advance(from, to);
        true
    }

    fn take_lost_out_of_rounds(&mut self) {
        let Some(members) = &self.members else { return };
        self.rounds.retain(|_, adds| {
            self.late.extend(adds.extract_if(.., |add| members.is_lost(add.caller.worker)));
            !adds.is_empty()
        });
    }

    fn apply_late(&mut self, out: &mut Outbox) -> Result<()> {
        for add in std::mem::take(&mut self.late) {
            self.apply(std::slice::from_ref(&add))?;
            self.acknowledge(add, Receipt::Applied, out);
        }
        Ok(())
    }

    fn add(&mut self, add: Add, out: &mut Outbox) -> Result<()> {
        let round = add.clock + 1;
        let is_in_turn = self.spec.keeps_clocks() && self.move_clock(add.caller, add.clock, round);
        if self.spec.consistency == Consistency::Bsp {
            send_receipt(add.caller, Receipt::Arrived, Route::Control, out);
            if is_in_turn { self.rounds.entry(round).or_default() } else { &mut self.late }
                .push(add);
        } else {
            self.apply(std::slice::from_ref(&add))?;
            self.acknowledge(add, Receipt::ArrivedAndApplied, out);
        }
        Ok(())
    }

    /// One step of the updater, on the sum of `adds`.
    fn apply(&mut self, adds: &[Add]) -> Result<()> {
        let deltas: &[_] = match adds {
            [only] => &[&only.delta],
            _ => &Vec::from_iter(adds.iter().map(|add| &add.delta)),
        };
        let applied = self.contents.apply(deltas, adds[0].rate);
        applied.map_err(|what| diagnosis::update_not_finite(&self.spec.name, adds, &what))
    }

    /// Applies each round that is complete and answers each read whose clock is reached.
    fn advance(&mut self, out: &mut Outbox) -> Result<()> {
        let lowest = self.clocks.lowest();
        while let Some(round) = self.rounds.first_entry().filter(|round| *round.key() <= lowest) {
            let (number, mut adds) = round.remove_entry();
            // One `finish` can complete many rounds, and a read must not see those past its own.
            self.answer_up_to(number - 1, out);
            self.apply_late(out)?;
            adds.sort_unstable_by_key(|add| add.caller.worker);
            // Each worker has made at most one.
            debug_assert!(adds.is_sorted_by(|a, b| a.caller.worker < b.caller.worker));
            if adds.iter().any(|add| add.rate != adds[0].rate) {
                return Err(diagnosis::rates_differ(&self.spec.name, number, &adds));
            }
            if !self.ranks.is_empty() {
                adds.sort_unstable_by_key(|add| self.ranks[&add.caller.worker]);
            }
            self.apply(&adds)?;
            for add in adds {
                self.acknowledge(add, Receipt::Applied, out);
            }
        }
        if lowest == FINISHED && !self.late.is_empty() {
            self.answer_up_to(FINISHED - 1, out);
            self.apply_late(out)?;
        }
        self.answer_up_to(lowest, out);
        Ok(())
    }

    fn answer_up_to(&mut self, clock: u64, out: &mut Outbox) {
        while let Some(reads) = self.waiting.first_entry().filter(|reads| *reads.key() <= clock) {
            for read in reads.remove() {
                self.answer(read, out);
            }
        }
    }

    fn answer(&mut self, read: Read, out: &mut Outbox) {
        let Read { caller, part, query, answer_size, .. } = read;
        let (data, ids) = self.contents.read(caller.worker, &query);
        let route = match answer_size {
            AnswerSize::Free => Route::Control,
            AnswerSize::Bytes(bytes) => Route::Data(bytes),
            AnswerSize::Scaled(scale) => {
                Route::Data(scale.of(data.iter().chain(&ids).map(Data::size).sum()))
            }
        };
        let answer = ToWorker::Answer { call: caller.call, part, data, ids: ids.map(Box::new) };
        self.note_served(caller);
        out.push(Effect::Send(Envelope::Worker(caller.worker, answer), route));
    }

    /// Tells the worker that its add has taken effect.
    fn acknowledge(&mut self, add: Add, receipt: Receipt, out: &mut Outbox) {
        self.note_served(add.caller);
        let route = if add.wait == Wait::UntilApplied { Route::Data(0) } else { Route::Control };
        send_receipt(add.caller, receipt, route, out);
    }
}

fn send_receipt(to: Caller, receipt: Receipt, route: Route, out: &mut Outbox) {
    if to.call != CallId::NONE {
        let message = ToWorker::Receipt(to.call, receipt);
        out.push(Effect::Send(Envelope::Worker(to.worker, message), route));
    }
}

impl Rules for Shard {
    type Message = ToShard;

    fn needs_time(&self) -> bool {
        self.timeline.is_some()
    }

    fn address(&self) -> Address {
        Address::Server(self.id.index)
    }

    fn handle(&mut self, now: Nanos, message: ToShard, out: &mut Outbox) {
        self.now = now;
        if let Err(error) = self.try_handle(message, out) {
            out.push(Effect::Fail(error));
        }
    }

    fn work(message: &ToShard) -> usize {
        match message {
            ToShard::Add(add) => add.work,
            ToShard::Read(read) => read.work,
            _ => 0,
        }
    }
}
