//! The coordinator's rules for `regroup`, and for a worker that is lost.
//!
//! The coordinator alone decides whether a collective happens: it does if its last member joins
//! before the loss comes in. So the living members never disagree.

use rustc_hash::FxHashMap;

use super::checkpoints::tell_shards;
use super::meeting::Meeting;
use super::members::Regrouping;
use super::rules::Coordinator;
use crate::diagnosis;
use crate::error::Result;
use crate::protocol::{
    Admission, Caller, Contribution, Effect, Join, Loss, MeetingId, Outbox, Reply, Signature,
    ToShard, ToWorker, Verb, WorkerId, WorldId,
};
use crate::settings::Nanos;

impl Coordinator {
    pub(super) fn on_loss(&mut self, loss: Loss, out: &mut Outbox) {
        let Loss { worker, last_call, clocks, sent } = loss;
        let generation = self.members.lose(worker, last_call);
        let mut by_receiver = FxHashMap::<_, Vec<_>>::default();
        for message in sent {
            by_receiver.entry(message.to).or_default().push(message);
        }
        for to in (0..self.settings.workers).map(WorkerId::new) {
            let sent = by_receiver.remove(&to).unwrap_or_default();
            out.push(Effect::to_worker(to, ToWorker::Lost { worker, generation, sent }));
        }
        let clocks = FxHashMap::from_iter(clocks);
        for (table, (spec, _)) in self.tables.iter().filter(|(_, (spec, _))| spec.keeps_clocks()) {
            let clock = clocks.get(table).copied().unwrap_or(0);
            tell_shards(*table, spec, |_| ToShard::Lost { worker, clock }, out);
        }
        out.push(Effect::Abort(worker));
        // A mismatch ends the run, whoever is lost.
        let is_broken =
            |id, meeting: &Meeting| self.mismatched != Some(id) && meeting.world.holds(worker);
        for (id, meeting) in self.gathering.remove_if(is_broken) {
            self.groups.on_end(id, &meeting.world);
            for caller in meeting.callers() {
                self.refuse(caller, meeting.call(), worker, out);
            }
        }
    }

    /// Answers a collective of a world that has lost a member. A load needs nobody, and so succeeds.
    pub(super) fn refuse(
        &mut self,
        caller: Caller,
        call: &Signature,
        lost: WorkerId,
        out: &mut Outbox,
    ) {
        if call.verb.loads() {
            return self.load_alone(caller, call, out);
        }
        out.push(Effect::reply(caller, Reply::Lost(lost, None)));
    }

    /// Takes the steps that a `regroup`, a return or a loss has made possible.
    pub(super) fn on_change_of_members(&mut self, now: Nanos, out: &mut Outbox) -> Result<()> {
        while let Some(Regrouping { joins, admitted }) = self.members.regroup() {
            self.admit(&joins, &admitted, out);
            let number = u64::from(joins[0].world.generation) - 1;
            let id = MeetingId { world: WorldId::REGROUPING, number };
            for join in joins {
                self.gather(id, Box::new(join), out)?;
            }
        }
        if self.members.is_over() && self.members.has_lost_any() {
            if self.members.is_lost_whole() {
                return Err(diagnosis::all_lost(now));
            }
            let dismissed = self.members.dismiss().into_iter();
            out.extend(dismissed.map(|worker| Effect::to_worker(worker, ToWorker::Dismissed)));
        }
        Ok(())
    }

    /// Those who rejoin start at the clock of the slowest unfinished member.
    fn admit(&self, joins: &[Join], admitted: &[(usize, u64)], out: &mut Outbox) {
        if admitted.is_empty() {
            return;
        }
        let mut slowest = FxHashMap::default();
        for join in joins {
            let Contribution::Clocks(clocks) = &join.contribution else { continue };
            for (table, clock) in clocks {
                let own = (clock.is_finished, clock.adds);
                slowest.entry(*table).and_modify(|least| *least = own.min(*least)).or_insert(own);
            }
        }
        let shared = self.tables.iter().filter(|(id, _)| !id.world.is_split());
        let shared = shared.filter(|(_, (spec, _))| spec.keeps_clocks());
        let clocks = Vec::from_iter(shared.map(|(id, (spec, _))| {
            (*id, spec.clone(), slowest.get(id).map_or(0, |clock| clock.1))
        }));
        for &(rank, last_call) in admitted {
            let Caller { worker, call } = joins[rank].caller();
            for &(table, ref spec, clock) in &clocks {
                tell_shards(table, spec, |_| ToShard::Rejoined { worker, clock, last_call }, out);
            }
            let newest = &self.checkpoints.newest;
            let (version, saved) =
                (newest.version, newest.after_loss(worker, Verb::LoadCheckpoint));
            let admission = Admission { call, version, saved, clocks: clocks.clone() };
            out.push(Effect::to_worker(worker, ToWorker::Admitted(Box::new(admission))));
        }
    }
}
