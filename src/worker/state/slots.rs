//! The calls and delays that the trainer has started and not yet finished.

use std::collections::VecDeque;
use std::task::Waker;

use crate::diagnosis::Note;
use crate::protocol::{CallId, Reply, Signature, Site, Timer};
use crate::worker::call_map::CallMap;

pub(super) struct Slot {
    pub signature: Signature,
    pub note: Note,
    pub timer: Option<Timer>,
    pub reply: Option<Reply>,
    /// Whether the trainer may take the reply. Replies are released one at a time, so that the
    /// order in which it sees them does not depend on how many came while it was busy.
    pub is_released: bool,
    pub waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Slots {
    slots: CallMap<Slot>,
    /// Replies that have come and are not released yet, oldest first.
    arrivals: VecDeque<CallId>,
    calls: usize,
}

impl Slots {
    pub fn open(&mut self, id: CallId, signature: Signature) -> &mut Slot {
        self.calls += usize::from(signature.verb.is_call());
        let note = Note::None;
        let slot =
            Slot { signature, note, timer: None, reply: None, is_released: false, waker: None };
        self.slots.insert(id, slot)
    }

    pub fn get(&mut self, id: CallId) -> Option<&mut Slot> {
        self.slots.get(id)
    }

    pub fn close(&mut self, id: CallId) -> Option<Slot> {
        let slot = self.slots.remove(id)?;
        self.calls -= usize::from(slot.signature.verb.is_call());
        Some(slot)
    }

    /// The slot has its reply, which is to be released in its turn.
    pub fn queue(&mut self, id: CallId) {
        self.arrivals.push_back(id);
    }

    /// Releases the oldest reply, if there is one, and wakes whoever awaits it.
    pub fn release_next(&mut self) -> Option<CallId> {
        let id = self.arrivals.pop_front()?;
        if let Some(slot) = self.slots.get(id) {
            slot.is_released = true;
            slot.waker.take().into_iter().for_each(Waker::wake);
        }
        Some(id)
    }

    /// Queues every reply that is there, in the order of the calls.
    pub fn release_all(&mut self) {
        let mut answered: Vec<_> =
            self.slots.iter().filter(|(_, slot)| slot.reply.is_some()).map(|(id, _)| id).collect();
        answered.sort_unstable();
        self.arrivals.extend(answered);
    }

    /// Says whether anything awaited the slot.
    pub fn wake(&mut self, id: CallId) -> bool {
        self.get(id).and_then(|slot| slot.waker.take()).map(Waker::wake).is_some()
    }

    /// Closes all slots, and returns their timers.
    pub fn clear(&mut self) -> Vec<Timer> {
        std::mem::take(self).slots.iter().filter_map(|(_, slot)| slot.timer).collect()
    }

    pub fn unanswered(&self) -> impl Iterator<Item = CallId> {
        self.slots.iter().filter(|(_, slot)| slot.reply.is_none()).map(|(id, _)| id)
    }

    /// Where each unfinished call or delay was started, in no particular order.
    pub fn sites(&self) -> impl Iterator<Item = Site> {
        self.slots.iter().map(|(_, slot)| slot.signature.site.clone())
    }

    /// The calls and delays that the trainer awaits, oldest first.
    pub fn awaited_ids(&self) -> Vec<CallId> {
        let awaited = self.slots.iter().filter(|(_, slot)| slot.waker.is_some());
        let mut ids: Vec<_> = awaited.map(|(id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    pub fn oldest_call(&self) -> Option<Signature> {
        let calls = self.slots.iter().filter(|(_, slot)| slot.signature.verb.is_call());
        calls.min_by_key(|(id, _)| *id).map(|(_, slot)| slot.signature.clone())
    }

    pub fn has_unfinished_call(&self) -> bool {
        self.calls > 0
    }

    pub fn awaits_a_call(&self) -> bool {
        self.slots.iter().any(|(_, slot)| slot.waker.is_some() && slot.signature.verb.is_call())
    }

    pub fn awaited(&mut self) -> Vec<(Signature, Note)> {
        let ids = self.awaited_ids().into_iter();
        ids.filter_map(|id| self.get(id).map(|slot| (slot.signature.clone(), slot.note))).collect()
    }
}
