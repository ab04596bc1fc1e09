//! The messages that have come to a worker, and the receives that wait for them.
//!
//! A message stays here until the trainer takes it, so that a dropped receive takes nothing. At any
//! time each receive, oldest first, holds the oldest message that it could take and that no older
//! receive holds.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::protocol::{CallId, Caller, Filter, PeerMessage};

/// A message's place in the order of arrival.
type Arrival = u64;

#[derive(Default)]
pub(super) struct Inbox {
    arrived: Arrival,
    messages: BTreeMap<Arrival, Arrived>,
    /// What all of them count as.
    bytes: u128,
    /// The synchronous sends that may end, and have not been told yet.
    pub released_sends: Vec<Caller>,
    /// Each message that no receive holds, under both filters that would take it.
    free: BTreeSet<(Filter, Arrival)>,
    /// None is empty.
    queues: BTreeMap<Filter, Receives>,
}

pub(super) struct Arrived {
    pub message: Box<PeerMessage>,
    /// What it counts as.
    pub bytes: u64,
    /// A synchronous send, until a receive holds the message for the first time.
    pub sender: Option<Caller>,
}

/// The receives with one filter, oldest first. The n-th holds the n-th message, and those past the
/// last message wait. So dropping one passes the messages along without touching the others.
#[derive(Default)]
struct Receives {
    receives: VecDeque<CallId>,
    held: VecDeque<Arrival>,
}

fn filters(Arrived { message, .. }: &Arrived) -> [Filter; 2] {
    [Some(message.from), None].map(|from| Filter { world: message.world, tag: message.tag, from })
}

impl Inbox {
    /// Returns the receive that now holds `message`, if one was waiting.
    pub fn deliver(&mut self, message: Arrived) -> Option<(CallId, Filter)> {
        self.arrived += 1;
        self.bytes += u128::from(message.bytes);
        self.messages.insert(self.arrived, message);
        self.offer(self.arrived)
    }

    /// The oldest receive that holds nothing and could take this message.
    fn first_waiting(&self, arrival: Arrival) -> Option<(CallId, Filter)> {
        let first = |filter: Filter| {
            let queue = self.queues.get(&filter)?;
            Some((*queue.receives.get(queue.held.len())?, filter))
        };
        filters(&self.messages[&arrival]).into_iter().filter_map(first).min()
    }

    fn offer(&mut self, arrival: Arrival) -> Option<(CallId, Filter)> {
        let (taker, filters) = (self.first_waiting(arrival), filters(&self.messages[&arrival]));
        match taker {
            Some((_, filter)) => self.hold(filter, arrival),
            None => self.free.extend(filters.map(|filter| (filter, arrival))),
        }
        taker
    }

    fn hold(&mut self, filter: Filter, arrival: Arrival) {
        self.queue(filter).held.push_back(arrival);
        self.released_sends
            .extend(self.messages.get_mut(&arrival).and_then(|held| held.sender.take()));
    }

    fn take_out(&mut self, arrival: Arrival) -> Option<Box<PeerMessage>> {
        let Arrived { message, bytes, sender } = self.messages.remove(&arrival)?;
        self.bytes -= u128::from(bytes);
        self.released_sends.extend(sender);
        Some(message)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.try_into().unwrap_or(u64::MAX)
    }

    fn queue(&mut self, filter: Filter) -> &mut Receives {
        self.queues.entry(filter).or_default()
    }

    /// Adds the newest receive. Says whether a message was there for it.
    pub fn receive(&mut self, call: CallId, filter: Filter) -> bool {
        let free = self.free.range((filter, 0)..=(filter, Arrival::MAX)).next().map(|free| free.1);
        self.queue(filter).receives.push_back(call);
        let Some(arrival) = free else { return false };
        self.hold(filter, arrival);
        for filter in filters(&self.messages[&arrival]) {
            self.free.remove(&(filter, arrival));
        }
        true
    }

    /// Takes a receive out of its queue. If it held a message, one leaves the queue too, from the
    /// position that `pick` makes of the receive's own and the last.
    fn remove(
        &mut self,
        call: CallId,
        filter: Filter,
        pick: fn(usize, usize) -> usize,
    ) -> Option<Arrival> {
        let queue = self.queues.get_mut(&filter)?;
        let position = queue.receives.binary_search(&call).ok()?;
        queue.receives.remove(position);
        let last = queue.held.len().checked_sub(1).filter(|&last| position <= last);
        let arrival = last.and_then(|last| queue.held.remove(pick(position, last)));
        if queue.receives.is_empty() {
            self.queues.remove(&filter);
        }
        arrival
    }

    /// Ends a receive that holds a message.
    pub fn take(&mut self, call: CallId, filter: Filter) -> Box<PeerMessage> {
        let arrival = self.remove(call, filter, |own, _| own);
        arrival.and_then(|arrival| self.take_out(arrival)).expect("it holds a message")
    }

    /// Withdraws a receive, and gives the later ones what they would have got without it. Returns
    /// one that was waiting and now holds a message, if any does.
    pub fn cancel(&mut self, call: CallId, filter: Filter) -> Option<(CallId, Filter)> {
        if !self.has_rival(filter) {
            let freed = self.remove(call, filter, |_, last| last)?;
            return self.offer(freed);
        }
        let (mut freed, mut after) = (self.remove(call, filter, |own, _| own)?, call);
        while let Some((later, filter, position)) = self.next_to_prefer(freed, after)
            && self.first_waiting(freed).is_none_or(|(waiting, _)| later < waiting)
        {
            freed = std::mem::replace(&mut self.queue(filter).held[position], freed);
            after = later;
        }
        self.offer(freed)
    }

    /// Whether a receive with another filter could want a message that this filter takes.
    fn has_rival(&self, filter: Filter) -> bool {
        let with = |from| Filter { from, ..filter };
        match filter.from {
            Some(_) => self.queues.contains_key(&with(None)),
            None => self.queues.range(with(Some(0))..=with(Some(usize::MAX))).next().is_some(),
        }
    }

    /// The first receive `after` that one which could take the `freed` message and holds a newer.
    fn next_to_prefer(&self, freed: Arrival, after: CallId) -> Option<(CallId, Filter, usize)> {
        let first = |filter: Filter| {
            let Receives { receives, held } = self.queues.get(&filter)?;
            let later = receives.partition_point(|&call| call <= after);
            let position = later.max(held.partition_point(|&own| own < freed));
            (position < held.len()).then(|| (receives[position], filter, position))
        };
        filters(&self.messages[&freed]).into_iter().filter_map(first).min()
    }

    /// Withdraws all receives.
    pub fn cancel_all(&mut self) {
        for arrival in std::mem::take(&mut self.queues).into_values().flat_map(|queue| queue.held) {
            self.offer(arrival);
        }
    }

    /// Those that the trainer has not taken, in order of arrival.
    pub fn messages(&self) -> impl ExactSizeIterator<Item = &PeerMessage> {
        self.messages.values().map(|arrived| &*arrived.message)
    }

    /// Throws away the messages that no receive holds.
    pub fn discard_free(&mut self) {
        for (_, arrival) in std::mem::take(&mut self.free) {
            self.take_out(arrival);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::payload::{Data, Form, Packet};
    use crate::protocol::{Site, WorldId};

    /// For each receive, the place in `messages` of the one that it holds, by the definition.
    fn assignment(receives: &[(CallId, Filter)], messages: &[(usize, u8)]) -> Vec<Option<usize>> {
        let mut held = Vec::new();
        for (_, filter) in receives {
            let fits = |&at: &usize| {
                filter.from.is_none_or(|from| from == messages[at].0) && !held.contains(&Some(at))
            };
            held.push((0..messages.len()).find(fits));
        }
        held
    }

    proptest! {
        #[test]
        fn receives_hold_what_a_plain_search_gives_them(steps in prop::collection::vec((0..6, 0..30usize), 0..80)) {
            let (mut inbox, mut receives, mut messages) = (Inbox::default(), Vec::new(), Vec::new());
            let mut matched = BTreeSet::new();
            for (number, (kind, pick)) in (1u8..).zip(steps) {
                let held = assignment(&receives, &messages);
                let (world, at) = (WorldId::WHOLE, pick % receives.len().max(1));
                match kind {
                    0 | 1 => {
                        let packet = Packet::One(Form::Nothing, Data::from_slice(&[number]));
                        let message = PeerMessage { world, from: pick % 2, tag: 0, packet, site: Site::caller(), labels: None };
                        let message = Arrived { message: Box::new(message), bytes: 1, sender: None };
                        messages.push((pick % 2, number));
                        matched.extend(inbox.deliver(message).map(|taker| taker.0));
                    }
                    2 | 3 => {
                        let filter = Filter { world, tag: 0, from: [None, Some(0), Some(1)][pick % 3] };
                        let call = CallId { number: number.into(), slot: 0 };
                        receives.push((call, filter));
                        matched.extend(inbox.receive(call, filter).then_some(call));
                    }
                    _ if receives.is_empty() => {}
                    _ => {
                        let (call, filter) = receives.remove(at);
                        matched.remove(&call);
                        if let Some(own) = held[at].filter(|_| kind == 4) {
                            let Packet::One(_, data) = inbox.take(call, filter).packet else { panic!() };
                            assert_eq!(data.bytes(), [messages.remove(own).1]);
                        } else {
                            matched.extend(inbox.cancel(call, filter).map(|taker| taker.0));
                        }
                    }
                }
                let held = assignment(&receives, &messages);
                let holders = receives.iter().zip(held).filter_map(|(receive, own)| own.map(|_| receive.0));
                assert_eq!(matched, holders.collect());
            }
        }
    }
}
