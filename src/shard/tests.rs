//! A shard's rules without an engine: a message goes in, and the effects are looked at.

use super::Shard;
use crate::error::ErrorKind;
use crate::payload::Data;
use crate::protocol::Receipt::{self, *};
use crate::protocol::{
    Add, AnswerSize, CallId, Caller, Delta, Effect, Envelope, MeetingId, NewShard, Query, Read,
    Rules, ShardId, Site, ToShard, ToWorker, Wait, WorkerId, World, WorldId,
};
use crate::settings::{Consistency, TableSpec};

/// What a shard has told a worker, or the engine.
#[derive(Debug, PartialEq)]
enum Told {
    Receipt(u32, Receipt),
    Value(u32, i64),
    Failure(ErrorKind),
}

/// The one shard of a counter, with two workers.
fn counter(consistency: Consistency) -> Shard {
    let id = ShardId { table: MeetingId { world: WorldId::WHOLE, number: 0 }, index: 0 };
    let spec = TableSpec::counter(consistency);
    Shard::new(
        id,
        NewShard {
            spec,
            world: World::whole(2),
            absent: Some(Vec::new()),
            values: None,
            keeps_timeline: false,
            checks_finite: false,
        },
    )
    .unwrap()
}

fn caller(worker: u32) -> Caller {
    Caller { worker: WorkerId(worker), call: CallId { number: 1, slot: 0 } }
}

fn add_at_rate(worker: u32, clock: u64, value: i64, rate: f64) -> ToShard {
    let (caller, delta) = (caller(worker), Delta::Whole(Data::from_slice(&[value])));
    let (site, wait) = (Site::caller(), Wait::UntilApplied);
    ToShard::Add(Box::new(Add { caller, clock, delta, rate, site, wait, work: 0 }))
}

fn add(worker: u32, clock: u64, value: i64) -> ToShard {
    add_at_rate(worker, clock, value, 1.0)
}

fn read(worker: u32, needs: u64) -> ToShard {
    let (caller, query) = (caller(worker), Query::Whole);
    ToShard::Read(Box::new(Read {
        caller,
        part: 0,
        needs,
        query,
        answer_size: AnswerSize::Free,
        work: 0,
    }))
}

fn tell(shard: &mut Shard, message: ToShard) -> Vec<Told> {
    let mut out = Vec::new();
    shard.handle(0, message, &mut out);
    let told = |effect| match effect {
        Effect::Send(Envelope::Worker(to, ToWorker::Receipt(_, receipt)), _) => {
            Told::Receipt(to.0, receipt)
        }
        Effect::Send(Envelope::Worker(to, ToWorker::Answer { data, .. }), _) => {
            Told::Value(to.0, data.unwrap().cells()[0])
        }
        Effect::Fail(error) => Told::Failure(error.kind()),
        _ => panic!("a shard has no other effects here"),
    };
    out.into_iter().map(told).collect()
}

#[test]
fn an_async_add_takes_effect_on_arrival() {
    let shard = &mut counter(Consistency::Async);
    assert_eq!(tell(shard, add(1, 0, 5)), [Told::Receipt(1, ArrivedAndApplied)]);
    assert_eq!(tell(shard, read(0, 0)), [Told::Value(0, 5)]);
}

#[test]
fn a_bsp_round_takes_effect_with_its_last_add() {
    let shard = &mut counter(Consistency::Bsp);
    assert_eq!(tell(shard, add(1, 0, 5)), [Told::Receipt(1, Arrived)]);
    assert_eq!(tell(shard, read(1, 1)), []);
    assert_eq!(tell(shard, read(0, 0)), [Told::Value(0, 0)]);
    let receipts =
        [(0, Arrived), (0, Applied), (1, Applied)].map(|(to, how)| Told::Receipt(to, how));
    let told = tell(shard, add(0, 0, 2));
    assert_eq!((&told[..3], &told[3..]), (&receipts[..], &[Told::Value(1, 7)][..]));
}

#[test]
fn a_read_sees_no_later_round_though_one_finish_completes_several() {
    let shard = &mut counter(Consistency::Bsp);
    for message in [add(1, 0, 5), read(1, 1), add(1, 1, 30), read(1, 2)] {
        tell(shard, message);
    }
    let mut told =
        tell(shard, ToShard::Finish { clock: 0, caller: caller(0), wants_receipt: false });
    told.retain(|told| matches!(told, Told::Value(..)));
    assert_eq!(told, [Told::Value(1, 5), Told::Value(1, 35)]);
}

#[test]
fn an_ssp_read_waits_for_the_slowest_clock() {
    let shard = &mut counter(Consistency::Ssp(1));
    tell(shard, add(0, 0, 1));
    tell(shard, add(0, 1, 10));
    assert_eq!(tell(shard, read(0, 1)), []);
    let told = tell(shard, add(1, 0, 100));
    assert_eq!(told, [Told::Receipt(1, ArrivedAndApplied), Told::Value(0, 111)]);
}

#[test]
fn a_round_with_two_rates_fails_the_run() {
    let shard = &mut counter(Consistency::Bsp);
    tell(shard, add_at_rate(0, 0, 1, 0.5));
    let told = tell(shard, add_at_rate(1, 0, 1, 0.25));
    assert_eq!(told.last(), Some(&Told::Failure(ErrorKind::Mismatch)));
}

#[test]
fn a_round_waits_for_the_adds_that_a_lost_worker_had_sent_and_no_others() {
    let shard = &mut counter(Consistency::Bsp);
    tell(shard, ToShard::Lost { worker: WorkerId(1), clock: 1 });
    for message in [add(0, 0, 1), add(0, 1, 10), read(0, 2)] {
        assert!(tell(shard, message).iter().all(|told| *told == Told::Receipt(0, Arrived)));
    }
    assert_eq!(tell(shard, add(1, 0, 100)).last(), Some(&Told::Value(0, 111)));
}

#[test]
fn a_late_add_takes_effect_with_the_next_round() {
    let shard = &mut counter(Consistency::Bsp);
    for message in [ToShard::Lost { worker: WorkerId(1), clock: 0 }, add(0, 0, 1), add(1, 0, 100)] {
        tell(shard, message);
    }
    assert_eq!(tell(shard, read(0, 1)), [Told::Value(0, 1)]);
    tell(shard, add(0, 1, 10));
    assert_eq!(tell(shard, read(0, 2)), [Told::Value(0, 111)]);
}
