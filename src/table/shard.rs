//! The rules of one shard: the order in which adds take effect and reads are answered.

use std::collections::BTreeMap;

use super::clocks::Clocks;
use super::store::Store;
use crate::diagnosis;
use crate::observe::{ShardTrack, SpanKind, Timeline};
use crate::payload::Data;
use crate::protocol::{
    Add, Caller, Envelope, FINISHED, NO_CALL, NewShard, PendingAdd, Port, Read, Route,
    RowsSnapshot, Rules, ShardId, Site, ToCoordinator, ToShard, ToWorker, Transport,
};
use crate::settings::{Consistency, Nanos, TableSpec};

/// One contiguous range of a table's rows.
pub(crate) struct Shard {
    id: ShardId,
    spec: TableSpec,
    store: Store,
    clocks: Clocks,
    /// The `Bsp` adds that have not taken effect, by their round, from 1.
    rounds: BTreeMap<u64, Vec<Add>>,
    /// Reads by the clock that they need, each list in order of arrival.
    waiting: BTreeMap<u64, Vec<Read>>,
    timeline: Option<Box<Timeline>>,
}

impl Shard {
    /// Allocates the shard, if it can be. The message tells the coordinator which.
    pub fn create(id: ShardId, new: NewShard) -> (Option<Shard>, ToCoordinator) {
        let NewShard { spec, workers, values, keeps_timeline } = new;
        let store = Store::new(&spec, id.index, values);
        let created = if store.is_some() {
            ToCoordinator::Ready(id.table)
        } else {
            ToCoordinator::NotAllocated(id.table)
        };
        let clocks = if spec.keeps_clocks() { Clocks::new(workers) } else { Clocks::default() };
        let (rounds, waiting) = Default::default();
        let timeline = keeps_timeline.then(Box::default);
        let shard = store.map(|store| Shard { id, spec, store, clocks, rounds, waiting, timeline });
        (shard, created)
    }

    /// Takes out the shard's spans, if it keeps them.
    pub fn track(&mut self, now: Nanos) -> Option<ShardTrack> {
        let spans = self.timeline.take()?.into_spans(now);
        Some(ShardTrack {
            name: format!("shard {} of table {:?}", self.id.index, self.spec.name),
            spans,
        })
    }

    fn note_arrival(&mut self, message: &ToShard, transport: &dyn Transport) {
        let Some(timeline) = &mut self.timeline else { return };
        let (caller, name, site) = match message {
            ToShard::Add(add) => (add.caller, "add", add.site.to_string()),
            ToShard::Read(read) => (read.caller, "read", String::new()),
            _ => return,
        };
        timeline.open(
            caller,
            transport.now(),
            SpanKind::Call,
            format!("{name} from rank {}", caller.rank),
            site,
        );
    }

    fn note_end(&mut self, caller: Caller, transport: &dyn Transport) {
        self.timeline.iter_mut().for_each(|timeline| timeline.close(caller, transport.now()));
    }

    pub fn into_values(self) -> (TableSpec, Data) {
        (self.spec, self.store.into_values())
    }

    fn snapshot(&self) -> RowsSnapshot {
        let pending = |add: &Add| PendingAdd {
            round: add.clock + 1,
            rank: add.caller.rank,
            rate: add.rate,
            delta: add.delta.clone(),
        };
        let mut pending: Vec<_> = self.rounds.values().flatten().map(pending).collect();
        pending.sort_unstable_by_key(|add| (add.round, add.rank));
        self.store.snapshot(pending)
    }

    fn restore(&mut self, snapshot: RowsSnapshot, clocks: &[u64], transport: &dyn Transport) {
        // The set-up's own adds are thrown away, and nobody must wait for them.
        for add in std::mem::take(&mut self.rounds).into_values().flatten() {
            self.acknowledge(add, false, transport);
        }
        self.store.restore(snapshot.values, snapshot.state, self.spec.shard_count() == 1);
        if self.spec.keeps_clocks() {
            self.clocks = Clocks::at(clocks);
        }
        for PendingAdd { round, rank, rate, delta } in snapshot.pending {
            let (caller, site) = (Caller { rank, call: NO_CALL }, Site::EARLIER_RUN);
            let add = Add { caller, clock: round - 1, delta, rate, site, awaited: false, work: 0 };
            self.rounds.entry(round).or_default().push(add);
        }
    }

    fn add(&mut self, add: Add, transport: &dyn Transport) {
        let round = add.clock + 1;
        if self.spec.keeps_clocks() {
            self.clocks.step(add.clock, round);
        }
        if self.spec.consistency == Consistency::Bsp {
            self.receipt(add.caller, (true, false), Route::Direct, transport);
            self.rounds.entry(round).or_default().push(add);
        } else {
            self.store.apply(&[&add.delta], add.rate);
            self.acknowledge(add, true, transport);
        }
    }

    /// Applies each round that is complete and answers each read whose clock is reached.
    fn advance(&mut self, transport: &dyn Transport) {
        let lowest = self.clocks.lowest();
        while let Some(round) = self.rounds.first_entry().filter(|round| *round.key() <= lowest) {
            let (number, mut adds) = round.remove_entry();
            // One `finish` can complete many rounds, and a read must not see those past its own.
            self.answer_up_to(number - 1, transport);
            adds.sort_unstable_by_key(|add| add.caller.rank);
            if adds.iter().any(|add| add.rate != adds[0].rate) {
                return transport.fail(diagnosis::rates_differ(&self.spec.name, number, &adds));
            }
            self.store.apply(&adds.iter().map(|add| &add.delta).collect::<Vec<_>>(), adds[0].rate);
            adds.into_iter().for_each(|add| self.acknowledge(add, false, transport));
        }
        self.answer_up_to(lowest, transport);
    }

    fn answer_up_to(&mut self, clock: u64, transport: &dyn Transport) {
        while let Some(reads) = self.waiting.first_entry().filter(|reads| *reads.key() <= clock) {
            reads.remove().into_iter().for_each(|read| self.answer(read, transport));
        }
    }

    fn answer(&mut self, read: Read, transport: &dyn Transport) {
        let Read { caller, part, query, answer_bytes, .. } = read;
        let answer = ToWorker::Answer { call: caller.call, part, data: self.store.read(&query) };
        self.note_end(caller, transport);
        let route = answer_bytes.map_or(Route::Direct, |bytes| self.over_network(bytes));
        transport.post(Envelope::Worker(caller.rank, answer), route);
    }

    /// Tells the worker that its add has taken effect.
    fn acknowledge(&mut self, add: Add, also_arrival: bool, transport: &dyn Transport) {
        // The worker may want its array back, unshared, as soon as it hears.
        drop(add.delta);
        self.note_end(add.caller, transport);
        let route = if add.awaited { self.over_network(0) } else { Route::Direct };
        self.receipt(add.caller, (also_arrival, true), route, transport);
    }

    fn receipt(&self, to: Caller, stage: (bool, bool), route: Route, transport: &dyn Transport) {
        let receipt = ToWorker::Receipt { call: to.call, arrived: stage.0, applied: stage.1 };
        if to.call != NO_CALL {
            transport.post(Envelope::Worker(to.rank, receipt), route);
        }
    }

    fn over_network(&self, bytes: u64) -> Route {
        Route::Network { from: Port::Server(self.id.index), bytes }
    }
}

impl Rules for Shard {
    type Message = ToShard;

    fn receive(&mut self, message: ToShard, transport: &dyn Transport) {
        self.note_arrival(&message, transport);
        match message {
            ToShard::Create(_) => unreachable!("the engine creates shards"),
            ToShard::Add(add) => self.add(add, transport),
            ToShard::Read(read) if read.needs <= self.clocks.lowest() => {
                self.answer(read, transport)
            }
            ToShard::Read(read) => self.waiting.entry(read.needs).or_default().push(read),
            ToShard::Snapshot => {
                let snapshot = ToCoordinator::OfShard(self.id, Box::new(self.snapshot()));
                transport.tell_coordinator(snapshot);
            }
            ToShard::Restore { snapshot, clocks, answer_to } => {
                self.restore(*snapshot, &clocks, transport);
                transport.tell_coordinator(ToCoordinator::Ready(answer_to));
            }
            ToShard::Finish { clock, caller } => {
                self.clocks.step(clock, FINISHED);
                if let Some(caller) = caller {
                    self.receipt(caller, (true, true), Route::Direct, transport);
                }
            }
        }
        self.advance(transport);
    }

    fn work(message: &ToShard) -> usize {
        match message {
            ToShard::Add(add) => add.work,
            ToShard::Read(read) => read.work,
            _ => 0,
        }
    }
}
