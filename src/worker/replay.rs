//! The replay layer. It lies round the table of calls, and hears when a call starts, and when its reply
//! comes, is released and is taken. Usually it writes that in the log. After a crash it holds the
//! restarted trainer to the log: that gets the replies that it got before, each only when all that came
//! before it has happened again.
//!
//! Calls are matched with the log's in order, and the n-th delay at a site with the n-th there.
//!
//! # Reloads
//!
//! A trainer that loads ahead carries delays, or their results, over a checkpoint. Restarted from
//! that checkpoint, it starts them again first, and the log of the round does not have these
//! *reloads*. Two facts show which delays they are:
//!
//! - A trainer that only repeats itself never waits for a delay while the log has something else
//!   come first. So a delay that it does wait for then is a reload.
//! - Between two calls it starts as many delays at each site as before. So if it has started k more
//!   by the second call, the first k were reloads.
//!
//! A reload stands outside the log's order, and ends when it is ready. The log is never changed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use rustc_hash::{FxHashMap, FxHashSet};

use super::call_table::{CallTable, Claim, Hold, Release};
use super::calls::Start;
use super::replay_log::{Ending, Log, LogEvent};
use crate::diagnosis::{self, Earlier, Strayed};
use crate::error::Result;
use crate::protocol::{CallId, Reply, Signature, Site, Verb, WorldId};

#[derive(Default)]
pub(super) struct Replay {
    log: Log,
    /// The entry of each call and delay that has one.
    entry_of: FxHashMap<CallId, usize>,
    position: Position,
}

/// How far the present incarnation has come through the log.
#[derive(Default)]
struct Position {
    /// The next event to repeat. `None` once the log has run out.
    next_event: Option<usize>,
    /// Whether claims may still be held for the log's order.
    holds_claims: bool,
    /// The entries of the calls that it has yet to make.
    unmade: VecDeque<usize>,
    /// Likewise for delays, by whether they are of the round and by site.
    unstarted: FxHashMap<(bool, Site), VecDeque<usize>>,
    is_in_round: bool,
    /// The first entry after that of its last call, and the delays that it has started since.
    since_last_call: (usize, Vec<(Site, CallId)>),
    /// Entries of delays that none of its own stands for. Their events are passed over.
    skipped: FxHashSet<usize>,
}

impl Replay {
    pub fn is_replaying(&self) -> bool {
        self.position.next_event.is_some()
    }

    pub fn round(&self) -> u64 {
        self.log.rounds
    }

    /// Whether the next call to repeat is the one that first opened this table.
    pub fn expects_open(&self, world: WorldId, name: &Arc<str>) -> bool {
        let next = self.position.unmade.front().map(|&index| &self.log.entries[index].signature);
        next.is_some_and(|call| {
            (call.verb, call.world, call.table()) == (Verb::Open, world, Some(name))
        })
    }

    /// Enters a call or a delay in the table.
    pub fn start(
        &mut self,
        signature: Signature,
        at_once: bool,
        table: &mut CallTable,
    ) -> Result<Start> {
        let start = if signature.verb.is_call() {
            self.start_call(signature, at_once, table)?
        } else {
            self.start_delay(signature, table)
        };
        self.lift_holds(table);
        Ok(start)
    }

    pub fn on_reply(&mut self, id: CallId, reply: &Reply) {
        if let Some(&index) = self.entry_of.get(&id) {
            self.log.entries[index].reply = Some(reply.clone());
        }
    }

    fn start_call(
        &mut self,
        signature: Signature,
        at_once: bool,
        table: &mut CallTable,
    ) -> Result<Start> {
        let index = self.position.unmade.front().copied();
        if let Some(expected) = index.map(|index| &self.log.entries[index].signature)
            && !signature.repeats(expected)
        {
            return Err(diagnosis::replay(Strayed::Called(&signature), Earlier::Called(expected)));
        }
        if self.is_replaying() {
            self.count_reloads(index.unwrap_or(self.log.entries.len()), table);
            self.position.unmade.pop_front();
            self.seek(0);
        }
        let Some(index) = index else {
            let id = table.insert(signature.clone(), self.hold_for(Ending::Untaken));
            self.entry_of.insert(id, self.log.add(signature, id));
            return Ok(Start::Submit(id));
        };
        let entry = &self.log.entries[index];
        let hold = self.hold_for(entry.ending);
        if entry.reply.is_none() && table.progress(entry.id).is_some() {
            table.reclaim(entry.id, signature, hold);
            return Ok(Start::Settled(entry.id));
        }
        // The crash has withdrawn every receive whose message the trainer had not taken.
        let is_withdrawn = signature.verb.receives() && entry.ending == Ending::Untaken;
        let reply = entry.reply.clone().filter(|_| !is_withdrawn);
        let id = table.insert(signature, hold);
        self.bind(index, id);
        let Some(reply) = reply else { return Ok(Start::Submit(id)) };
        table.put_reply(id, reply, at_once);
        Ok(Start::Settled(id))
    }

    fn start_delay(&mut self, signature: Signature, table: &mut CallTable) -> Start {
        let (site, verb) = (signature.site.clone(), signature.verb);
        // A reload must not take the entry of a delay that comes after a later call.
        let end = self.position.unmade.front().copied().filter(|_| self.may_reload());
        let unstarted = self.position.unstarted.get_mut(&(self.position.is_in_round, site.clone()));
        let index = unstarted
            .and_then(|entries| entries.pop_front_if(|index| end.is_none_or(|end| *index < end)));
        let ending = index.map(|index| self.log.entries[index].ending);
        let id = table
            .insert(signature.clone(), ending.map_or(Hold::Free, |ending| self.hold_for(ending)));
        if self.may_reload() {
            self.position.since_last_call.1.push((site, id));
        }
        let is_set_up_again = self.log.set_up.is_some() && !self.position.is_in_round;
        match index {
            Some(index) => self.bind(index, id),
            None if self.is_replaying() || is_set_up_again => {}
            None => _ = self.entry_of.insert(id, self.log.add(signature, id)),
        }
        // A cost is paid again, but a sleep that has been slept takes no time.
        if verb == Verb::Sleep && ending.is_some_and(|ending| ending != Ending::Untaken) {
            table.put_reply(id, Reply::Done, false);
            return Start::Settled(id);
        }
        Start::Submit(id)
    }

    /// The trainer has taken the `reply`, in its last form.
    pub fn on_take(&mut self, id: CallId, verb: Verb, reply: &Reply, table: &mut CallTable) {
        let Some(&index) = self.entry_of.get(&id) else { return };
        if self.next() == Some(LogEvent::Taken(index)) {
            self.seek(1);
        } else {
            self.log.note_take(index);
        }
        if verb.receives() {
            self.log.entries[index].reply = Some(reply.clone());
        }
        self.lift_holds(table);
        match reply {
            Reply::Saved(_) if verb.loads() => {
                self.log.end_set_up();
                self.position.is_in_round = true;
            }
            Reply::Saved(_) if verb.saves() => {
                assert!(!self.is_replaying(), "a checkpoint that was taken is in no log");
                let carried = table.claims().map(|(_, claim)| claim.signature.site.clone());
                self.log.end_round(carried.collect());
                self.entry_of.retain(|_, index| *index < self.log.entries.len());
                self.position = Position { is_in_round: true, ..Position::default() };
            }
            _ => {}
        }
    }

    /// The trainer is at rest. Unless the table has `released` a reply that is outside the log's order, this
    /// wakes whoever the log has next. `Err` if the replay can never go on.
    pub fn release(
        &mut self,
        released: Option<(CallId, Option<Waker>)>,
        table: &mut CallTable,
    ) -> Result<Release> {
        if let Some((id, waker)) = released {
            if let Some(&index) = self.entry_of.get(&id).filter(|_| !self.is_replaying()) {
                self.log.note_release(index);
            }
            return Ok(Release::Released(waker));
        }
        let Some(event) = self.next() else { return Ok(Release::Nothing) };
        let (LogEvent::Made(index) | LogEvent::Released(index) | LogEvent::Taken(index)) = event;
        let entry = &self.log.entries[index];
        let waker = match (event, table.claim(entry.id)) {
            // Its cost is being paid again.
            (LogEvent::Released(_), Some(Claim { reply: None, .. }))
                if matches!(entry.ending, Ending::Taken { .. }) =>
            {
                return Ok(Release::Nothing);
            }
            (LogEvent::Released(_), claim) => {
                let waker = claim.and_then(|claim| claim.waker.take());
                self.seek(1);
                waker
            }
            (LogEvent::Taken(_), Some(Claim { reply: Some(_), waker: waker @ Some(_), .. })) => {
                waker.take()
            }
            _ => return self.on_wait_out_of_order(table),
        };
        self.lift_holds(table);
        Ok(Release::Released(waker))
    }

    /// The trainer waits, and not for what the log has next.
    fn on_wait_out_of_order(&mut self, table: &mut CallTable) -> Result<Release> {
        let ending = |id| self.entry_of.get(&id).map(|&index| self.log.entries[index].ending);
        let may_end = |id| ending(id) != Some(Ending::Untaken);
        if table.claims().any(|(id, claim)| claim.reply.is_none() && may_end(id)) {
            // Something that may end is still running.
            return Ok(Release::Nothing);
        }
        let awaited = table.awaited();
        let delays = awaited.iter().filter(|(_, call, _)| !call.verb.is_call());
        let mut delays = delays.filter(|(id, ..)| self.entry_of.contains_key(id));
        if let Some(&(reload, ..)) = delays.next().filter(|_| self.may_reload()) {
            self.unbind(reload, table);
            self.seek(0);
            self.lift_holds(table);
            return Ok(Release::Released(None));
        }
        if let Some((_, call, _)) = awaited.first() {
            self.check_nothing_is_left(Strayed::Waits(call))?;
        }
        Ok(Release::Nothing)
    }

    /// The trainer makes the call of entry `call`. At each site where it has started more delays
    /// since its last call than the log has, matches them anew, from the last backwards.
    fn count_reloads(&mut self, call: usize, table: &mut CallTable) {
        let (first, started) =
            std::mem::replace(&mut self.position.since_last_call, (call + 1, Vec::new()));
        if !self.may_reload() {
            return;
        }
        let mut by_site: FxHashMap<Site, (Vec<usize>, Vec<CallId>)> = FxHashMap::default();
        for index in (first..call).filter(|&index| self.log.is_of_round(index)) {
            let site = self.log.entries[index].signature.site.clone();
            by_site.entry(site).or_default().0.push(index);
        }
        for (site, id) in started {
            by_site.entry(site).or_default().1.push(id);
        }
        let mut sites = Vec::from_iter(by_site);
        sites.sort_unstable_by_key(|(_, (logged, started))| {
            (started.first().copied(), logged.first().copied())
        });
        for (site, (logged, started)) in sites {
            let Some(reloads) = started.len().checked_sub(logged.len()) else {
                // A carried delay's end is in no log, so what follows from it may start later.
                if self.log.carried.iter().flatten().any(|carried| *carried == site) {
                    let unstarted = self.position.unstarted.entry((true, site)).or_default();
                    self.position.skipped.extend(std::iter::from_fn(|| {
                        unstarted.pop_front_if(|index| *index < call)
                    }));
                }
                continue;
            };
            if reloads == 0 {
                continue;
            }
            for &id in &started {
                self.unbind(id, table);
            }
            for (&index, &id) in logged.iter().zip(&started[reloads..]) {
                let is_past = matches!(self.log.entries[index].ending, Ending::Taken { entries } if entries <= call);
                if let Some(claim) = table.claim(id).filter(|_| !is_past) {
                    claim.hold = Hold::Held;
                    self.bind(index, id);
                }
            }
        }
    }

    fn may_reload(&self) -> bool {
        self.is_replaying() && self.position.is_in_round && self.log.carried.is_some()
    }

    fn bind(&mut self, index: usize, id: CallId) {
        self.log.entries[index].id = id;
        self.entry_of.insert(id, index);
        self.position.skipped.remove(&index);
    }

    fn unbind(&mut self, id: CallId, table: &mut CallTable) {
        if let Some(index) = self.entry_of.remove(&id) {
            self.position.skipped.insert(index);
            table.set_free(id);
        }
    }

    fn next(&self) -> Option<LogEvent> {
        self.position.next_event.map(|event| self.log.events[event])
    }

    /// Whether this incarnation has yet to repeat the event, given that it has not passed it.
    fn is_outstanding(&self, event: LogEvent) -> bool {
        match event {
            LogEvent::Made(index) => self.position.unmade.front() == Some(&index),
            LogEvent::Released(index) | LogEvent::Taken(index) => {
                !self.position.skipped.contains(&index)
            }
        }
    }

    /// Passes so many events, and then all that are not outstanding.
    fn seek(&mut self, passed: usize) {
        let Some(next) = self.position.next_event else { return };
        let mut rest = next + passed..self.log.events.len();
        self.position.next_event = rest.find(|&event| self.is_outstanding(self.log.events[event]));
    }

    fn hold_for(&self, ending: Ending) -> Hold {
        if self.is_replaying() && ending != Ending::Unordered { Hold::Held } else { Hold::Free }
    }

    /// Lets the trainer take the reply that the log has next or, once it has run out, any.
    fn lift_holds(&mut self, table: &mut CallTable) {
        match self.next() {
            Some(LogEvent::Taken(index)) => {
                if let Some(claim) = table.claim(self.log.entries[index].id) {
                    claim.hold = Hold::Due;
                }
            }
            None if std::mem::take(&mut self.position.holds_claims) => {
                let order = |id| (self.entry_of.get(&id).copied().unwrap_or(usize::MAX), id);
                let mut claims = Vec::from_iter(table.claims().map(|(id, _)| order(id)));
                claims.sort_unstable();
                for (_, id) in claims {
                    table.set_free(id);
                }
            }
            _ => {}
        }
    }

    /// `Err` if an earlier incarnation did more than this one has.
    pub fn check_nothing_is_left(&self, how: Strayed<'_>) -> Result<()> {
        let rest = self.position.next_event.map_or(&[][..], |next| &self.log.events[next..]);
        for &event in rest.iter().filter(|&&event| self.is_outstanding(event)) {
            let earlier = match event {
                LogEvent::Made(index) => Earlier::Called(&self.log.entries[index].signature),
                LogEvent::Taken(index) => Earlier::SawEnd(&self.log.entries[index].signature),
                LogEvent::Released(_) => continue,
            };
            return Err(diagnosis::replay(how, earlier));
        }
        Ok(())
    }

    /// The worker has crashed, so the next incarnation starts at the top of the log.
    pub fn rewind(&mut self) {
        let mut position =
            Position { next_event: Some(0), holds_claims: true, ..Position::default() };
        for (index, entry) in self.log.entries.iter().enumerate() {
            if entry.signature.verb.is_call() {
                position.unmade.push_back(index);
            } else {
                let key = (self.log.is_of_round(index), entry.signature.site.clone());
                position.unstarted.entry(key).or_default().push_back(index);
            }
        }
        // Replies that are on their way still go into the log.
        self.entry_of.retain(|_, index| self.log.entries[*index].reply.is_none());
        self.position = position;
        self.seek(0);
    }
}
