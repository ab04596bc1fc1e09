//! A worker's dealings with the other actors: operations become envelopes, and the envelopes that
//! come back become replies. All of this outlives a crash, so the other actors never notice one.

use rustc_hash::FxHashMap;

use super::call_table::Progress;
use super::context::Context;
use super::inbox::{Arrived, Inbox};
use super::lanes::{Lanes, NewWrite};
use super::tables::Tables;
use crate::observe::Event;
use crate::protocol::{
    CallId, Caller, Collective, Effect, Envelope, Filter, Join, MeetingId, Membership, Operation,
    PeerMessage, Receipt, Reply, Route, Signature, Timer, ToCoordinator, ToWorker, Wait, When,
    WorkerId, WorkerSnapshot,
};
use crate::settings::{Nanos, Scale};

#[derive(Default)]
pub(super) struct Requests {
    pub tables: Tables,
    pub lanes: Lanes,
    pub inbox: Box<Inbox>,
    /// The lane to each worker that this one has sent to.
    receivers: FxHashMap<WorkerId, usize>,
    /// The collectives that the worker has joined, in all worlds.
    pub collectives: u64,
    splits: u32,
}

impl Requests {
    #[inline]
    pub fn submit(&mut self, call: CallId, operation: Operation<'_>, cx: &mut Context<'_>) {
        let (tables, lanes) = (&mut self.tables.opened, &mut self.lanes);
        match operation {
            Operation::Collective(member, collective) => self.join(call, member, collective, cx),
            Operation::Add { table, delta, rate, wait } => {
                let site = signature(call, cx).site.clone();
                tables[table].add(call, delta, (rate, wait, site), lanes, cx);
            }
            Operation::Read { table, query } => tables[table].read(call, query, lanes, cx),
            Operation::Peek { table } => tables[table].peek(call, cx),
            Operation::Flush { table } => tables[table].flush(call, lanes, cx),
            Operation::Finish { table } => tables[table].finish(call, lanes, cx),
            Operation::Send { to, message } => self.send(call, to, message, cx),
            Operation::Receive { filter, deadline } => self.receive(call, filter, deadline, cx),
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
        mut collective: Collective,
        cx: &mut Context<'_>,
    ) {
        if let Collective::Open { spec, .. } = &collective
            && let Some(place) = self.tables.find(member.world.id, &spec.name)
        {
            return self.reopen(call, place, cx);
        }
        let meeting = member.next_meeting();
        let (number, rank) = (meeting.number, member.rank);
        self.collectives += 1;
        let mut progress = Progress::Meeting { number };
        match &mut collective {
            Collective::Open { spec, .. } => {
                let table =
                    self.tables.begin_open(call, meeting, spec.clone(), self.lanes.add_lane());
                progress = Progress::Opening { number, table, others: Vec::new() };
            }
            Collective::Split { split, .. } | Collective::Group { split } => {
                self.splits += 1;
                *split = self.splits;
            }
            _ => {}
        }
        cx.expect(call, progress);
        cx.note(Event::Sent(bytes_sent(&collective, rank, cx.scale)));
        let (world, signature) = (member.world.clone(), signature(call, cx).clone());
        self.lanes.fences.send(Join { world, number, rank, call, signature, collective }, cx.out);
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
    pub fn on_reply(&mut self, call: CallId, reply: Reply, cx: &mut Context<'_>) {
        let Progress::Opening { table, others, .. } = cx.calls.table.complete(call) else {
            return cx.reply(call, reply);
        };
        let reply = self.tables.end_open(table, reply, &mut self.lanes, cx);
        [call].into_iter().chain(others).for_each(|call| cx.reply(call, reply.clone()));
    }

    fn send(
        &mut self,
        call: CallId,
        to: WorkerId,
        message: Box<PeerMessage>,
        cx: &mut Context<'_>,
    ) {
        let lane = *self.receivers.entry(to).or_insert_with(|| self.lanes.add_lane());
        let bytes = message.bytes(cx.scale);
        cx.note(Event::Sent(bytes));
        // A window would let an unreceived message block a later one that a receive waits for.
        let (wait, size) = match cx.settings.synchronous_sends {
            true => (Wait::UntilApplied, None),
            false => (Wait::UntilSent, Some(message.packet.size())),
        };
        let envelope = Envelope::Worker(to, ToWorker::Message(cx.caller(call), wait, message));
        let write = NewWrite { lane, size, wait, needs: None };
        self.lanes
            .write(call, write, cx, |out| out.push(Effect::Send(envelope, Route::Data(bytes))));
    }

    fn receive(
        &mut self,
        call: CallId,
        filter: Filter,
        deadline: Option<Nanos>,
        cx: &mut Context<'_>,
    ) {
        if self.inbox.receive(call, filter) {
            self.release_sends(cx);
            return cx.reply(call, Reply::Matched(filter));
        }
        cx.expect(call, Progress::Receive { filter, has_deadline: deadline.is_some() });
        let alarm = Timer::Alarm(cx.worker, call);
        cx.out.extend(deadline.map(|time| Effect::SetTimer(alarm, When::At(time))));
    }

    pub fn on_message(
        &mut self,
        sender: Caller,
        wait: Wait,
        message: Box<PeerMessage>,
        cx: &mut Context<'_>,
    ) {
        let waits = wait == Wait::UntilApplied;
        let receipt = if waits { Receipt::Arrived } else { Receipt::ArrivedAndApplied };
        cx.out.push(Effect::to_worker(sender.worker, ToWorker::Receipt(sender.call, receipt)));
        self.deliver(message, waits.then_some(sender), cx);
    }

    fn deliver(&mut self, message: Box<PeerMessage>, sender: Option<Caller>, cx: &mut Context<'_>) {
        let bytes = message.bytes(cx.scale);
        let matched = self.inbox.deliver(Arrived { message, bytes, sender });
        cx.note(Event::Unreceived(self.inbox.bytes()));
        self.on_match(matched, cx);
    }

    /// Answers the receive, if there is one, for which the inbox has just found a message.
    fn on_match(&mut self, matched: Option<(CallId, Filter)>, cx: &mut Context<'_>) {
        if let Some((call, filter)) = matched {
            stop_waiting(call, cx);
            cx.reply(call, Reply::Matched(filter));
        }
        self.release_sends(cx);
    }

    fn release_sends(&mut self, cx: &mut Context<'_>) {
        for Caller { worker, call } in self.inbox.released_sends.drain(..) {
            cx.out.push(Effect::to_worker(worker, ToWorker::Receipt(call, Receipt::Applied)));
        }
    }

    /// A sleep has ended, or a receive's deadline has come. Either may have been dropped meanwhile.
    pub fn on_alarm(&mut self, call: CallId, cx: &mut Context<'_>) {
        match cx.calls.table.complete(call) {
            Progress::Sleep => cx.reply(call, Reply::Done),
            Progress::Receive { filter, .. } => {
                self.inbox.cancel(call, filter);
                cx.reply(call, Reply::Message(None));
            }
            other => debug_assert!(matches!(other, Progress::Nothing), "it had set no alarm"),
        }
    }

    /// The trainer has dropped a call, whose `reply` may have come. That withdraws a sleep or a
    /// receive; anything else still takes effect.
    pub fn on_drop(&mut self, call: CallId, reply: Option<&Reply>, cx: &mut Context<'_>) {
        let filter = match (reply, cx.calls.table.progress(call)) {
            (Some(Reply::Matched(filter)), _) => Some(*filter),
            (_, Some(Progress::Receive { filter, .. })) => Some(*filter),
            (_, Some(Progress::Sleep)) => None,
            _ => return,
        };
        stop_waiting(call, cx);
        let matched = filter.and_then(|filter| self.inbox.cancel(call, filter));
        self.on_match(matched, cx);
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
        snapshot.clocks.into_iter().for_each(|(table, clock)| self.tables.restore(table, clock));
        if let Some(messages) = snapshot.messages {
            self.inbox.discard_free();
            self.release_sends(cx);
            messages.into_iter().for_each(|message| self.deliver(Box::new(message), None, cx));
        }
        cx.out.push(Effect::to_coordinator(ToCoordinator::Ready(answer_to)));
    }
}

#[inline]
fn signature<'a>(call: CallId, cx: &'a mut Context<'_>) -> &'a Signature {
    &cx.calls.table.claim(call).expect("the call is being made").signature
}

/// Neither a buffer that a broadcast is to fill nor a table's initial value counts as traffic.
#[inline]
fn bytes_sent(collective: &Collective, rank: usize, scale: Scale) -> u64 {
    match collective {
        Collective::Broadcast { root, .. } if *root != rank => 0,
        Collective::Open { .. } => 0,
        Collective::Alltoall(parts) | Collective::Scatter { parts, .. } => {
            scale.of_each(parts.sizes())
        }
        _ => scale.of(collective.size()),
    }
}

fn stop_waiting(call: CallId, cx: &mut Context<'_>) {
    if let Progress::Sleep | Progress::Receive { has_deadline: true, .. } =
        cx.calls.table.complete(call)
    {
        cx.out.push(Effect::CancelTimer(Timer::Alarm(cx.worker, call)));
    }
}
