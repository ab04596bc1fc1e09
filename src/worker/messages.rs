//! Sends and receives: a worker's dealings with other workers.

use super::call_table::{Progress, Write};
use super::calls::Context;
use super::inbox::Arrived;
use super::requests::Requests;
use crate::observe::Event;
use crate::protocol::{
    CallId, Caller, Effect, Envelope, Filter, PeerMessage, Receipt, Receive, Reply, Route,
    SentMessage, Timer, ToWorker, Wait, When, WorkerId,
};

impl Requests {
    pub fn send(
        &mut self,
        call: CallId,
        (to, generation): (WorkerId, u32),
        message: Box<PeerMessage>,
        cx: &mut Context<'_>,
    ) {
        if let Some(losses) = &self.losses
            && let Some(lost) = losses.lost_among([Some(cx.worker), Some(to)], generation)
        {
            return cx.reply(call, Reply::Lost(lost, None));
        }
        let lane = *self.receivers.entry(to).or_insert_with(|| self.lanes.add_lane());
        let bytes = message.bytes(cx.scale);
        cx.note(Event::Sent(bytes));
        // A window would let an unreceived message block a later one that a receive waits for.
        let (wait, size) = match cx.settings.synchronous_sends {
            true => (Wait::UntilApplied, None),
            false => (Wait::UntilSent, Some(message.packet.size())),
        };
        let address = Some((to, message.world, message.tag));
        let write = Write { lane, size, wait, message: address, ..Write::default() };
        let message = ToWorker::Message { sender: cx.caller(call), wait, generation, message };
        let send = Effect::Send(Envelope::Worker(to, message), Route::Data(bytes));
        self.lanes.write(call, write, cx, |out| out.push(send));
    }

    pub fn receive(&mut self, call: CallId, receive: Receive, cx: &mut Context<'_>) {
        if self.inbox.receive(call, receive.filter) {
            self.release_sends(cx);
            return cx.reply(call, Reply::Matched(receive.filter));
        }
        cx.expect(call, Progress::Receive(receive));
        let alarm = Timer::Alarm(cx.worker, call);
        cx.out.extend(receive.deadline.map(|time| Effect::SetTimer(alarm, When::At(time))));
        self.fail_if_starved(call, &receive, cx);
    }

    /// The receive holds no message.
    fn fail_if_starved(&mut self, call: CallId, receive: &Receive, cx: &mut Context<'_>) {
        let Some(losses) = &self.losses else { return };
        if let Some(lost) = losses.starves(cx.worker, receive) {
            stop_waiting(call, cx);
            self.inbox.cancel(call, receive.filter);
            cx.reply(call, Reply::Lost(lost, None));
        }
    }

    fn fail_starved_receives(&mut self, cx: &mut Context<'_>) {
        let waiting = cx.calls.table.select(|progress| match progress {
            Progress::Receive(receive) => Some(*receive),
            _ => None,
        });
        for (call, receive) in &waiting {
            self.fail_if_starved(*call, receive, cx);
        }
    }

    pub fn on_message(
        &mut self,
        (sender, wait, generation): (Caller, Wait, u32),
        message: Box<PeerMessage>,
        cx: &mut Context<'_>,
    ) {
        let was_coming = self.losses.as_mut().is_some_and(|losses| losses.on_arrival(sender));
        // One for an incarnation that has crashed gets no receipt. Its sender will hear of the loss.
        if let Some(losses) = &self.losses
            && losses.lost_among([Some(cx.worker), None], generation).is_some()
        {
            return;
        }
        let waits = wait == Wait::UntilApplied;
        let receipt = if waits { Receipt::Arrived } else { Receipt::ArrivedAndApplied };
        cx.out.push(Effect::to_worker(sender.worker, ToWorker::Receipt(sender.call, receipt)));
        self.deliver(message, waits.then_some(sender), cx);
        if was_coming {
            self.fail_starved_receives(cx);
        }
    }

    /// The coordinator says that a worker, perhaps this one, is lost.
    pub fn on_loss(
        &mut self,
        worker: WorkerId,
        generation: u32,
        sent: Vec<SentMessage>,
        cx: &mut Context<'_>,
    ) {
        self.losses.get_or_insert_default().on_loss(worker, generation, sent);
        if let Some(&lane) = self.receivers.get(&worker) {
            self.lanes.abandon(lane, worker, cx);
        }
        self.fail_starved_receives(cx);
    }

    pub fn deliver(
        &mut self,
        message: Box<PeerMessage>,
        sender: Option<Caller>,
        cx: &mut Context<'_>,
    ) {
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

    pub fn release_sends(&mut self, cx: &mut Context<'_>) {
        for Caller { worker, call } in self.inbox.released_sends.drain(..) {
            cx.out.push(Effect::to_worker(worker, ToWorker::Receipt(call, Receipt::Applied)));
        }
    }

    /// A sleep has ended, or a receive's deadline has come. Either may have been dropped meanwhile.
    pub fn on_alarm(&mut self, call: CallId, cx: &mut Context<'_>) {
        match cx.calls.table.complete(call) {
            Progress::Sleep => cx.reply(call, Reply::Done),
            Progress::Receive(Receive { filter, .. }) => {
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
            (_, Some(Progress::Receive(receive))) => Some(receive.filter),
            (_, Some(Progress::Sleep)) => None,
            _ => return,
        };
        stop_waiting(call, cx);
        let matched = filter.and_then(|filter| self.inbox.cancel(call, filter));
        self.on_match(matched, cx);
    }
}

fn stop_waiting(call: CallId, cx: &mut Context<'_>) {
    if let Progress::Sleep | Progress::Receive(Receive { deadline: Some(_), .. }) =
        cx.calls.table.complete(call)
    {
        cx.out.push(Effect::CancelTimer(Timer::Alarm(cx.worker, call)));
    }
}
