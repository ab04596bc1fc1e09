//! A worker's rules without an engine: the test plays the trainer and all other actors.

use std::sync::Arc;
use std::task::Waker;

use super::{Release, WorkerRules};
use crate::error::ErrorKind;
use crate::payload::{Data, Form, Packet};
use crate::protocol::{
    CallId, Contribution, Effect, Envelope, Membership, Operation, Outbox, PeerMessage, Receipt,
    Reply, Signature, Site, ToCoordinator, ToWorker, Verb, WorkerId, World, WorldId,
};
use crate::settings::{Crash, Recovery, Settings};

/// Rank 0 of two.
struct Tested {
    rules: WorkerRules,
    member: Arc<Membership>,
    out: Outbox,
}

impl Tested {
    fn new(crash: Option<Crash>) -> Tested {
        let mut settings =
            Settings { workers: 2, recovery: Recovery::Replay, ..Settings::default() };
        if let Some(crash) = crash {
            settings.plan(crash);
        }
        let (id, mut out) = (WorkerId(0), Vec::new());
        let rules = WorkerRules::new(id, &Arc::new(settings), None, &mut out);
        Tested { rules, member: Membership::new(World::whole(2), 0), out }
    }

    fn call(&mut self, verb: Verb, operation: Operation<'_>) -> CallId {
        let mut operation = Some(operation);
        self.rules.start(Signature::plain(verb), &mut || operation.take().unwrap(), &mut self.out)
    }

    fn barrier(&mut self) -> CallId {
        self.call(Verb::Barrier, Operation::Collective(&self.member.clone(), Contribution::Nothing))
    }

    fn send(&mut self) -> CallId {
        let packet = Packet::One(Form::Nothing, Data::from_slice(&[7u8]));
        let message = PeerMessage {
            world: WorldId::WHOLE,
            from: 0,
            tag: 0,
            packet,
            site: Site::caller(),
            labels: None,
        };
        self.call(
            Verb::Send,
            Operation::Send { to: WorkerId(1), generation: 0, message: Box::new(message) },
        )
    }

    fn handle(&mut self, message: ToWorker) {
        self.rules.handle(message, &mut self.out);
    }

    fn reply(&mut self, call: CallId) {
        self.handle(ToWorker::Reply { call, reply: Reply::Done, bytes: 0 });
    }

    fn acknowledge(&mut self, call: CallId) {
        self.handle(ToWorker::Receipt(call, Receipt::ArrivedAndApplied));
    }

    fn release(&mut self) -> bool {
        matches!(self.rules.release_next(&mut self.out), Release::Released(_))
    }

    /// Whether the trainer gets the reply.
    fn take(&mut self, call: CallId) -> bool {
        self.rules.take(call, Waker::noop(), &mut self.out).is_some()
    }

    /// The joins and the messages that have left since the last look.
    fn sent(&mut self) -> (usize, usize) {
        let out = std::mem::take(&mut self.out);
        let count = |is_one: fn(&Envelope) -> bool| {
            out.iter().filter(|effect| matches!(effect, Effect::Send(to, _) if is_one(to))).count()
        };
        (
            count(|envelope| matches!(envelope, Envelope::Coordinator(ToCoordinator::Join(_)))),
            count(|envelope| matches!(envelope, Envelope::Worker(_, ToWorker::Message { .. }))),
        )
    }
}

#[test]
fn replies_are_released_one_at_a_time_in_the_order_in_which_they_came() {
    let mut worker = Tested::new(None);
    let (first, second) = (worker.barrier(), worker.barrier());
    worker.reply(second);
    worker.reply(first);
    assert!(!worker.take(first) && !worker.take(second));
    assert!(worker.release() && !worker.take(first) && worker.take(second));
    assert!(worker.release() && worker.take(first) && !worker.release());
}

#[test]
fn a_barrier_leaves_only_when_earlier_messages_have_arrived() {
    let mut worker = Tested::new(None);
    let send = worker.send();
    worker.barrier();
    assert_eq!(worker.sent(), (0, 1));
    worker.acknowledge(send);
    assert_eq!(worker.sent(), (1, 0));
}

#[test]
fn a_full_window_holds_messages_back_until_a_receipt_makes_room() {
    let mut worker = Tested::new(None);
    let sends = Vec::from_iter((0..1030).map(|_| worker.send()));
    assert_eq!(worker.sent(), (0, 1024));
    worker.acknowledge(sends[0]);
    assert_eq!(worker.sent(), (0, 1));
}

#[test]
fn a_worker_retires_only_when_all_that_it_sent_has_arrived() {
    let mut worker = Tested::new(None);
    let send = worker.send();
    worker.rules.on_return(Ok(()), &mut worker.out);
    assert!(!matches!(worker.out.last(), Some(Effect::Retired)));
    worker.acknowledge(send);
    assert!(matches!(worker.out.last(), Some(Effect::Retired)));
}

#[test]
fn a_replay_sends_nothing_twice_and_waits_for_a_reply_that_is_still_to_come() {
    let mut worker = Tested::new(Some(Crash::after_call(0, 1)));
    let first = worker.barrier();
    worker.reply(first);
    assert!(worker.release() && worker.take(first));
    let second = worker.barrier();
    assert_eq!((worker.sent(), worker.rules.may_run()), ((2, 0), false));

    worker.handle(ToWorker::Restart);
    let first = worker.barrier();
    assert!(worker.release() && worker.take(first));
    assert_eq!((worker.barrier(), worker.take(second)), (second, false));
    worker.reply(second);
    assert!(worker.release() && worker.take(second));
    assert_eq!(worker.sent(), (0, 0));
}

#[test]
fn another_call_after_a_restart_fails_the_run() {
    let mut worker = Tested::new(Some(Crash::after_call(0, 0)));
    worker.barrier();
    worker.handle(ToWorker::Restart);
    worker.send();
    let Some(Effect::Fail(error)) = worker.out.last() else { panic!("the run goes on") };
    assert_eq!(error.kind(), ErrorKind::Mismatch);
}
