//! The coordinator's rules without an engine: a message goes in, and the effects are looked at.

use super::Coordinator;
use crate::number::Op;
use crate::payload::Data;
use crate::protocol::{
    CallId, Contribution, Detail, Effect, Envelope, Join, MeetingId, Outbox, Pattern, Reply, Rules,
    Signature, Timer, ToCoordinator, ToWorker, Verb, World, WorldId,
};
use crate::settings::{Consistency, Settings, TableSpec};

const WORKERS: usize = 3;

fn coordinator() -> Coordinator {
    Coordinator::new(&Settings { workers: WORKERS, ..Settings::default() }.into())
}

fn tell(coordinator: &mut Coordinator, message: ToCoordinator) -> Outbox {
    let mut out = Vec::new();
    coordinator.handle(0, message, &mut out);
    out
}

fn join(rank: usize, number: u64, verb: Verb, contribution: Contribution) -> ToCoordinator {
    let (world, call) = (World::whole(WORKERS), CallId { number: number + 1, slot: 0 });
    let signature = Signature { detail: Detail::Op(Op::Sum), ..Signature::plain(verb) };
    ToCoordinator::Join(Box::new(Join { world, number, rank, call, signature, contribution }))
}

fn sum(rank: usize, number: u64, value: f32) -> ToCoordinator {
    join(rank, number, Verb::Allreduce, Contribution::Buffer(Data::from_slice(&[value])))
}

/// Each member's result, in rank order.
fn sums(effects: Outbox) -> Vec<f32> {
    let [Effect::Conclude(traffic, replies, _)] = &effects[..] else { panic!("it has not ended") };
    assert_eq!((traffic.pattern, traffic.bytes), (Pattern::Allreduce, 4));
    let result = |(_, message): &(_, ToWorker)| match message {
        ToWorker::Reply { reply: Reply::Data(data), .. } => data.cells()[0],
        other => panic!("{other:?}"),
    };
    replies.iter().map(result).collect()
}

#[test]
fn a_meeting_ends_with_its_last_member_and_sums_in_rank_order() {
    let coordinator = &mut coordinator();
    assert!(tell(coordinator, sum(2, 0, 1.0)).is_empty());
    assert!(tell(coordinator, sum(1, 0, -1e9)).is_empty());
    // In the order of arrival, the 1 would be rounded away.
    assert_eq!(sums(tell(coordinator, sum(0, 0, 1e9))), [1.0; 3]);
}

#[test]
fn meetings_are_matched_by_number() {
    let coordinator = &mut coordinator();
    for message in [sum(0, 0, 1.0), sum(0, 1, 10.0), sum(1, 0, 2.0), sum(1, 1, 20.0)] {
        assert!(tell(coordinator, message).is_empty());
    }
    assert_eq!(sums(tell(coordinator, sum(2, 0, 3.0))), [6.0; 3]);
    assert_eq!(sums(tell(coordinator, sum(2, 1, 30.0))), [60.0; 3]);
}

#[test]
fn a_mismatch_waits_a_while_for_the_others_and_then_fails_the_run() {
    let coordinator = &mut coordinator();
    tell(coordinator, sum(0, 0, 1.0));
    let effects = tell(coordinator, join(1, 0, Verb::Barrier, Contribution::Nothing));
    let [Effect::Suspect(_), Effect::SetTimer(Timer::GiveUp(meeting), _)] = effects[..] else {
        panic!("the mismatch was not noticed")
    };
    let effects = tell(coordinator, ToCoordinator::GiveUp(meeting));
    let Some(Effect::Fail(error)) = effects.last() else { panic!("the run goes on") };
    assert!(error.to_string().contains("rank 2  has not got there yet"), "{error}");
}

#[test]
fn an_open_ends_only_when_its_shard_exists() {
    let coordinator = &mut coordinator();
    let spec = TableSpec::counter(Consistency::Async);
    let open =
        |rank| join(rank, 0, Verb::Open, Contribution::Table { spec: spec.clone(), init: None });
    let effects = Vec::from_iter((0..WORKERS).flat_map(|rank| tell(coordinator, open(rank))));
    assert!(matches!(effects[..], [Effect::Send(Envelope::NewShard(..), _)]));
    let ready = ToCoordinator::Ready(MeetingId { world: WorldId::WHOLE, number: 0 });
    assert!(matches!(tell(coordinator, ready)[..], [Effect::Conclude(..)]));
}
