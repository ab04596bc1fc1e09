//! The replay log: what a trainer started and saw, in order, and where its next life has got to.
//!
//! It has two parts: the set-up, which ends when the trainer takes its first `load_checkpoint`,
//! and the present round. While it is replayed, a reply can be taken only when all that came before
//! it has happened again. Even the wake-ups are repeated, since a combinator such as
//! `FuturesUnordered` polls in their order.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::diagnosis::Note;
use crate::protocol::{CallId, Detail, Reply, Signature, Site, WorldId};

#[derive(Default)]
pub(super) struct Log {
    /// In the order of their ids.
    entries: Vec<Entry>,
    events: Vec<Event>,
    /// The numbers of entries and events in the set-up, once it has ended.
    set_up: Option<(usize, usize)>,
    /// The next event to repeat, while the log is replayed.
    cursor: Option<usize>,
    /// The logged calls that this life has not made yet.
    unmade: VecDeque<usize>,
    /// Likewise the delays, by whether they are the round's and by site.
    unstarted: FxHashMap<(bool, Site), VecDeque<usize>>,
    /// The site of each delay that was unfinished at the last checkpoint.
    carried: Vec<Site>,
    /// Whether this life is past its set-up.
    is_in_round: bool,
}

pub(super) struct Entry {
    pub id: CallId,
    pub signature: Signature,
    pub note: Note,
    pub reply: Option<Reply>,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    /// The trainer has not taken its end. In a replay it does not end before the log runs out.
    Unseen,
    Seen,
    /// Its start or its end is not in the log, so it ends whenever it is ready.
    Unordered,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    Made(CallId),
    Woken(CallId),
    Seen(CallId),
}

impl Log {
    pub fn entry(&mut self, id: CallId) -> Option<&mut Entry> {
        let index = self.entries.binary_search_by_key(&id, |entry| entry.id).ok()?;
        Some(&mut self.entries[index])
    }

    pub fn is_replaying(&self) -> bool {
        self.cursor.is_some()
    }

    /// Whether the replay decides when this ends.
    pub fn orders(&mut self, id: CallId) -> bool {
        self.is_replaying() && self.entry(id).is_some_and(|entry| entry.fate != Fate::Unordered)
    }

    /// The next event to repeat.
    pub fn head(&self) -> Option<Event> {
        self.cursor.map(|cursor| self.events[cursor])
    }

    /// Passes the head.
    pub fn advance(&mut self) {
        self.seek(self.cursor.map_or(self.events.len(), |cursor| cursor + 1));
    }

    /// Moves to the first event from `start` on that is not a call that has been made.
    fn seek(&mut self, start: usize) {
        let next = self.unmade.front().map(|&index| self.entries[index].id);
        let is_open = |event| !matches!(event, Event::Made(id) if Some(id) != next);
        self.cursor = (start..self.events.len()).find(|&index| is_open(self.events[index]));
    }

    /// The entry that a call repeats; `Err` has the call that should have come instead.
    pub fn match_call(&mut self, call: &Signature) -> Result<Option<&Entry>, &Signature> {
        let Some(&index) = self.unmade.front() else { return Ok(None) };
        if self.entries[index].signature != *call {
            return Err(&self.entries[index].signature);
        }
        self.unmade.pop_front();
        self.seek(self.cursor.unwrap_or(self.events.len()));
        Ok(Some(&self.entries[index]))
    }

    /// The entry that a delay repeats: the n-th start at a site matches the n-th.
    pub fn match_delay(&mut self, site: &Site) -> Option<&Entry> {
        let index = self.unstarted.get_mut(&(self.is_in_round, site.clone()))?.pop_front()?;
        Some(&self.entries[index])
    }

    /// A restarted trainer starts again what it carried over the checkpoint, such as a prefetch. If
    /// the round starts delays at that site too, each has been matched one entry too late. This
    /// takes `id` out of the order and moves the site's later entries along, the last to the
    /// `spare` id. Says whether `id` could be such a delay.
    pub fn make_room_for_carried(&mut self, id: CallId, spare: CallId) -> bool {
        let Some((first, _)) = self.set_up else { return false };
        let round = &self.entries[first..];
        let is_it = |entry: &&Entry| entry.id == id && entry.fate != Fate::Unordered;
        let Some(signature) = round.iter().find(is_it).map(|entry| entry.signature.clone()) else {
            return false;
        };
        let site = signature.site.clone();
        let Some(place) = self.carried.iter().position(|carried| *carried == site) else {
            return false;
        };
        self.carried.swap_remove(place);
        self.unstarted.entry((true, site.clone())).or_default().push_back(self.entries.len());
        let last =
            Entry { id: spare, signature, note: Note::None, reply: None, fate: Fate::Unseen };
        self.entries.push(last);

        let (mut ids, mut outcome) = (Vec::new(), (None, Fate::Unordered));
        for entry in self.entries.iter_mut().filter(|e| e.id >= id && e.signature.site == site) {
            ids.push(entry.id);
            std::mem::swap(&mut entry.reply, &mut outcome.0);
            std::mem::swap(&mut entry.fate, &mut outcome.1);
        }
        for event in &mut self.events {
            if let Event::Woken(id) | Event::Seen(id) = event
                && let Ok(index) = ids.binary_search(id)
            {
                *id = ids[index + 1];
            }
        }
        true
    }

    /// Logs a call or a delay that matches no entry.
    pub fn start(&mut self, id: CallId, signature: &Signature) {
        let is_call = signature.verb.is_call();
        if is_call {
            self.events.push(Event::Made(id));
        } else if self.set_up.is_some() && !self.is_in_round {
            return;
        }
        let fate = if self.is_replaying() && !is_call { Fate::Unordered } else { Fate::Unseen };
        self.entries.push(Entry {
            id,
            signature: signature.clone(),
            note: Note::None,
            reply: None,
            fate,
        });
    }

    pub fn woken(&mut self, id: CallId) {
        if !self.is_replaying() && self.entry(id).is_some_and(|entry| entry.fate == Fate::Unseen) {
            self.events.push(Event::Woken(id));
        }
    }

    /// The trainer has taken this reply.
    pub fn seen(&mut self, id: CallId) {
        if self.head() == Some(Event::Seen(id)) {
            self.advance();
        } else if let Some(entry) = self.entry(id).filter(|entry| entry.fate == Fate::Unseen) {
            entry.fate = Fate::Seen;
            self.events.push(Event::Seen(id));
        }
    }

    /// The trainer has taken its first `load_checkpoint`.
    pub fn end_set_up(&mut self) {
        self.set_up.get_or_insert((self.entries.len(), self.events.len()));
        self.is_in_round = true;
    }

    /// The trainer has taken a `checkpoint`, so the round will never be replayed. The delays at the
    /// `carried` sites go on into the next.
    pub fn end_round(&mut self, carried: impl Iterator<Item = Site>) {
        let Some((entries, events)) = self.set_up else { return };
        self.carried = carried.collect();
        self.entries.truncate(entries);
        for event in self.events.split_off(events) {
            if let Event::Seen(id) = event
                && let Some(entry) = self.entry(id)
            {
                entry.fate = Fate::Unordered;
            }
        }
        self.unstarted.clear();
    }

    /// A new life begins.
    pub fn rewind(&mut self) {
        self.is_in_round = false;
        self.unmade.clear();
        self.unstarted.clear();
        for (index, Entry { signature, .. }) in self.entries.iter().enumerate() {
            if signature.verb.is_call() {
                self.unmade.push_back(index);
            } else {
                let is_in_round = self.set_up.is_some_and(|(entries, _)| index >= entries);
                self.unstarted
                    .entry((is_in_round, signature.site.clone()))
                    .or_default()
                    .push_back(index);
            }
        }
        self.seek(0);
    }

    /// Whether the next call to repeat is the one that first opened this table.
    pub fn next_opens(&self, world: WorldId, name: &str) -> bool {
        self.unmade.front().is_some_and(|&index| {
            let call = &self.entries[index].signature;
            call.world == world
                && matches!(&call.detail, Detail::Settings(spec) if &*spec.name == name)
        })
    }

    /// The next thing that the trainer did in its earlier life and has not done again.
    pub fn outstanding(&mut self) -> Option<(Event, Signature)> {
        let mut rest = self.events[self.cursor?..].iter();
        let next = self.unmade.front().map(|&index| self.entries[index].id);
        let (event, id) = rest.find_map(|&event| match event {
            Event::Made(id) if Some(id) == next => Some((event, id)),
            Event::Seen(id) => Some((event, id)),
            _ => None,
        })?;
        Some((event, self.entry(id)?.signature.clone()))
    }
}
