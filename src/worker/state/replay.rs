//! Serving a restarted trainer from the log, and noticing when it strays from it.

use super::State;
use super::log::{Event, Fate, Log};
use crate::diagnosis::{self, Strayed};
use crate::protocol::{CallId, NO_CALL, Signature};

impl State {
    pub(super) fn is_replaying(&self) -> bool {
        self.log.as_deref().is_some_and(Log::is_replaying)
    }

    /// Opens the slot of a call that the log holds. Says whether it must be submitted all the same,
    /// as a receive must that the crash withdrew.
    pub(super) fn replay_call(&mut self, signature: &Signature) -> Option<(CallId, bool)> {
        let log = self.log.as_mut()?;
        let (id, note, reply, fate) = match log.match_call(signature) {
            Ok(entry) => {
                entry.map(|entry| (entry.id, entry.note, entry.reply.clone(), entry.fate))?
            }
            Err(expected) => {
                let error = diagnosis::replay(Strayed::Called(signature), (true, expected));
                self.fail(error);
                return Some((NO_CALL, false));
            }
        };
        let is_withdrawn = signature.verb.receives() && fate == Fate::Unseen;
        self.slots.open(id, signature.clone()).note = note;
        if let Some(reply) = reply.filter(|_| !is_withdrawn) {
            self.hand_over(id, reply, true);
        }
        self.resume_if_replayed();
        Some((id, is_withdrawn))
    }

    /// Repeats the next wake-up, or wakes whoever is to take the next reply. Says whether it could.
    pub(super) fn replay_next(&mut self) -> bool {
        let Some(log) = &mut self.log else { return false };
        match log.head() {
            Some(Event::Woken(id)) => {
                let is_seen = log.entry(id).is_some_and(|entry| entry.fate == Fate::Seen);
                if is_seen && self.slots.get(id).is_some_and(|slot| slot.reply.is_none()) {
                    // Its cost is being paid again.
                    return false;
                }
                log.advance();
                self.slots.wake(id);
                self.resume_if_replayed();
                true
            }
            Some(Event::Seen(id))
                if self.slots.get(id).is_some_and(|slot| slot.reply.is_some())
                    && self.slots.wake(id) =>
            {
                true
            }
            Some(_) => self.unblock_or_fail(),
            None => false,
        }
    }

    /// The replay cannot go on by itself. Unless something is still running, it never will, except
    /// where the trainer waits for a delay from before the checkpoint. Says whether it now can.
    fn unblock_or_fail(&mut self) -> bool {
        let Some(log) = &mut self.log else { return false };
        let mut is_running = |id| log.entry(id).is_none_or(|entry| entry.fate != Fate::Unseen);
        if self.slots.unanswered().any(&mut is_running) {
            return false;
        }
        let (awaited, spare) = (self.slots.awaited_ids(), self.next_id + 1);
        if let Some(&id) = awaited.iter().find(|&&id| log.make_room_for_carried(id, spare)) {
            self.next_id = spare;
            if self.slots.get(id).is_some_and(|slot| slot.reply.is_some()) {
                self.slots.queue(id);
            }
            return true;
        }
        if let Some(oldest) = awaited.first().and_then(|&id| self.slots.get(id)) {
            let oldest = oldest.signature.clone();
            self.fail_replay(Strayed::Waits(&oldest));
        }
        false
    }

    /// Fails the run if the trainer's earlier life did more than this one has. Says whether it did.
    pub(super) fn fail_replay(&mut self, how: Strayed<'_>) -> bool {
        let Some((event, expected)) = self.log.as_mut().and_then(|log| log.outstanding()) else {
            return false;
        };
        self.fail(diagnosis::replay(how, (matches!(event, Event::Made(_)), &expected)));
        true
    }

    /// Once the log has run out, all that it held back goes ahead.
    pub(super) fn resume_if_replayed(&mut self) {
        if self.is_replaying() || !std::mem::take(&mut self.was_replaying) {
            return;
        }
        self.slots.release_all();
        for (id, request) in std::mem::take(&mut self.held_receives) {
            self.send_request(id, request, false);
        }
    }
}
