//! A worker's dealings with the other actors: operations become envelopes, and the envelopes that
//! come back become replies. Under a replay all of this outlives a crash, so that no other actor notices.

use rustc_hash::{FxHashMap, FxHashSet};

use super::call_table::{CallTable, Progress};
use super::calls::Context;
use super::inbox::Inbox;
use super::lanes::Lanes;
use super::losses::Losses;
use super::tables::Tables;
use crate::collective::Roles;
use crate::observe::Event;
use crate::payload::Form;
use crate::protocol::{
    CallId, Contribution, Effect, Join, Loss, MeetingId, Membership, Operation, Reply, SentMessage,
    Signature, Timer, ToCoordinator, Verb, When, WorkerId, WorkerSnapshot,
};

#[derive(Default)]
pub(super) struct Requests {
    pub tables: Tables,
    pub lanes: Lanes,
    pub inbox: Box<Inbox>,
    /// The lane to each worker that this one has sent to.
    pub receivers: FxHashMap<WorkerId, usize>,
    /// The collectives that the worker has joined, in all worlds.
    pub collectives: u64,
    splits: u32,
    /// Under `Recovery::Regroup`.
    pub losses: Option<Box<Losses>>,
}

impl Requests {
    #[inline]
    pub fn submit(&mut self, call: CallId, operation: Operation<'_>, cx: &mut Context<'_>) {
        let (tables, lanes) = (&mut self.tables.opened, &mut self.lanes);
        match operation {
            Operation::Collective(member, own) => self.join(call, member, own, false, cx),
            Operation::LoadAlone(member) => {
                self.join(call, member, Contribution::Nothing, true, cx)
            }
            Operation::Add { table, delta, rate, wait } => {
                let site = signature(call, cx).site.clone();
                tables[table].add(call, delta, (rate, wait, site), lanes, cx);
            }
            Operation::Read { table, query } => tables[table].read(call, table, query, lanes, cx),
            Operation::Peek { table } => tables[table].peek(call, cx),
            Operation::Flush { table } => tables[table].flush(call, lanes, cx),
            Operation::Finish { table } => tables[table].finish(call, lanes, cx),
            Operation::Send { to, generation, message } => {
                self.send(call, (to, generation), message, cx)
            }
            Operation::Receive(receive) => self.receive(call, receive, cx),
            Operation::Work { cost, job } => {
                let site = signature(call, cx).site.clone();
                cx.expect(call, Progress::Work(site));
                cx.out.push(Effect::Work { caller: cx.caller(call), cost, job });
            }
            Operation::Sleep(time) => {
                cx.expect(call, Progress::Sleep);
                cx.out.push(Effect::SetTimer(Timer::Alarm(cx.worker, call), When::After(time)));
            }
        }
    }

    #[inline]
    fn join(
        &mut self,
        call: CallId,
        member: &Membership,
        mut contribution: Contribution,
        is_alone: bool,
        cx: &mut Context<'_>,
    ) {
        if let Contribution::Table { spec, .. } = &contribution
            && let Some(place) = self.tables.find(member.world.id, &spec.name)
        {
            return self.reopen(call, place, cx);
        }
        let signature = signature(call, cx).clone();
        let (verb, rank) = (signature.verb, member.rank);
        // These two are not matched with the world's other collectives.
        let number = if is_alone || verb == Verb::Regroup { 0 } else { member.next_meeting() };
        self.collectives += 1;
        let may_fail = self.losses.is_some() && cx.settings.has_crashes();
        let mut progress = Progress::Meeting { number, verb, lent: None };
        match &mut contribution {
            // A serde value has not left the trainer.
            Contribution::Buffer(data) if may_fail && !matches!(signature.form, Form::Value(_)) => {
                progress = Progress::Meeting { number, verb, lent: Some(Box::new(data.clone())) };
            }
            Contribution::Table { spec, .. } => {
                let id = MeetingId { world: member.world.id, number };
                let table = self.tables.enter(Some(call), id, spec.clone(), self.lanes.add_lane());
                progress = Progress::Opening { number, table, others: Vec::new() };
            }
            Contribution::Clocks(clocks) if may_fail => {
                clocks.extend(self.tables.clocks().map(|table| (table.id, table.clock)));
            }
            Contribution::Choice { split, .. } => {
                self.splits += 1;
                *split = self.splits;
            }
            _ => {}
        }
        cx.expect(call, progress);
        if Roles::of(&signature, member.world.size(), cx.scale).sends(rank) {
            cx.note(Event::Sent(contribution.bytes(cx.scale)));
        }
        let world = member.world.clone();
        let join = Box::new(Join { world, number, rank, call, signature, contribution });
        let message =
            if is_alone { ToCoordinator::LoadAlone(join) } else { ToCoordinator::Join(join) };
        let is_fence = verb.is_fence() && !is_alone;
        self.lanes.fences.send(Effect::to_coordinator(message), is_fence, cx.out);
    }

    /// Opening a table again needs no meeting, but ends no sooner than the first `open`.
    fn reopen(&mut self, call: CallId, place: usize, cx: &mut Context<'_>) {
        match self.tables.opened[place].opening.and_then(|first| cx.calls.table.progress(first)) {
            Some(Progress::Opening { others, .. }) => others.push(call),
            _ => cx.reply(call, Reply::Table(place)),
        }
    }

    /// A collective has ended.
    #[inline]
    pub fn on_reply(&mut self, call: CallId, mut reply: Reply, cx: &mut Context<'_>) {
        match cx.calls.table.complete(call) {
            Progress::Opening { table, others, .. } => {
                let reply = self.tables.end_open(table, reply, &mut self.lanes, cx);
                for call in [call].into_iter().chain(others) {
                    cx.reply(call, reply.clone());
                }
                return;
            }
            Progress::Meeting { lent: Some(lent), .. } => {
                if let Reply::Lost(_, given_back) = &mut reply {
                    *given_back = Some(*lent);
                }
            }
            _ => {}
        }
        cx.reply(call, reply);
    }

    /// This worker has crashed, and the others will go on. Only what has left it still counts.
    pub fn on_own_loss(&mut self, worker: WorkerId, calls: &mut CallTable) {
        let waiting = self.receivers.values().flat_map(|&lane| self.lanes.waiting(lane));
        let unsent = FxHashSet::from_iter(waiting.flatten());
        let mut sends = calls.select(|progress| match progress {
            Progress::Write(write) if write.unarrived > 0 => write.message,
            _ => None,
        });
        sends.retain(|(call, _)| !unsent.contains(call));
        let sent =
            sends.into_iter().map(|(call, (to, world, tag))| SentMessage { call, to, world, tag });
        let clocks = self.tables.on_loss(&self.lanes);
        let loss = Loss { worker, last_call: calls.last_number, clocks, sent: sent.collect() };
        self.losses.get_or_insert_default().on_own_crash(loss);
        self.lanes.clear();
        *self.inbox = Inbox::default();
        calls.clear();
    }

    /// Sends the coordinator what a stored checkpoint needs of this worker.
    pub fn snapshot(&self, cx: &mut Context<'_>) {
        let snapshot = Box::new(WorkerSnapshot {
            clocks: self.tables.opened.iter().map(|table| (table.id, table.clock)).collect(),
            messages: Some(self.inbox.messages().cloned().collect()),
        });
        cx.out.push(Effect::to_coordinator(ToCoordinator::WorkerSnapshot(cx.worker, snapshot)));
    }

    pub fn restore(
        &mut self,
        snapshot: WorkerSnapshot,
        answer_to: MeetingId,
        cx: &mut Context<'_>,
    ) {
        for (table, clock) in snapshot.clocks {
            self.tables.restore(table, clock);
        }
        if let Some(messages) = snapshot.messages {
            self.inbox.discard_free();
            self.release_sends(cx);
            for message in messages {
                self.deliver(Box::new(message), None, cx);
            }
        }
        cx.out.push(Effect::to_coordinator(ToCoordinator::Ready(answer_to)));
    }
}

#[inline]
fn signature<'a>(call: CallId, cx: &'a mut Context<'_>) -> &'a Signature {
    &cx.calls.table.claim(call).expect("the call is being made").signature
}
