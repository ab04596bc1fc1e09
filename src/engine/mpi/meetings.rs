//! The rules by which the members of a collective agree without the coordinator. They use no clock
//! and no MPI, and list steps for the session to take.
//!
//! Each member writes an *entry*: a digest of its call, and its data if that is small. All members
//! learn all entries in ⌈log₂ p⌉ rounds, by Bruck's allgather, in which none has more to do than
//! another. A small collective is then over. For a large one the data goes straight between members.
//!
//! If the digests differ, each member sends its join to the coordinator, which words the failure as on
//! any engine. The rounds may also never end, because a member has not come or has made a call that
//! only the coordinator answers. So the coordinator is *notified* of every call that has waited long.

#![deny(clippy::wildcard_enum_match_arm)]

use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::agreed::{self, IncomingParts, Step};
use super::frame::{Digest, Entry, Frame};
use crate::collective::{LineOrder, OutOfOrder, Roles};
use crate::payload::Packet;
use crate::protocol::{Combine, Contribution, Effect, Join, MeetingId, ToCoordinator};
use crate::settings::Settings;

/// Data travels in the entries if it comes to at most this for all members together.
const CARRIED_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Meetings {
    settings: Arc<Settings>,
    /// Those that this member has joined, and whose rounds are not over.
    open: FxHashMap<MeetingId, Open>,
    /// Rounds that have come before their turn, by their distance.
    early: FxHashMap<(MeetingId, usize), Vec<Entry>>,
    parts: IncomingParts,
    line_order: LineOrder,
}

struct Open {
    join: Box<Join>,
    /// This member's, and then those of the next ranks, wrapping to rank 0.
    entries: Vec<Entry>,
    notice: Notice,
}

#[derive(Clone, Copy, PartialEq)]
enum Notice {
    NotDue,
    /// It is given at the next tick.
    Due,
    Given,
    GivenWithData,
}

impl Meetings {
    pub fn new(settings: &Arc<Settings>) -> Meetings {
        Meetings { settings: settings.clone(), ..Meetings::default() }
    }

    /// Whether the members can do without the coordinator.
    pub fn can_hold(join: &Join, settings: &Settings) -> bool {
        match join.signature.verb.combine().expect("the call is a collective") {
            Combine::Nothing | Combine::Fold | Combine::Copy | Combine::Compare => true,
            Combine::Collect | Combine::Deal => true,
            // A checkpoint lists the worlds.
            Combine::Split => !settings.stores_checkpoints(),
            Combine::Coordinator(_) => false,
        }
    }

    pub fn join(&mut self, mut join: Box<Join>, steps: &mut Vec<Step>) {
        join.fix_root_length();
        let digest = Digest::of(&join, self.settings.checks_call_lines);
        let mut entries = Vec::with_capacity(join.world.size());
        // The call keeps its slot until all its slices have come, so no two exchanges share a tag.
        entries.push(Entry { digest, tag: join.call.slot, brought: self.carried(&join) });
        self.go_on(join.meeting(), Open { join, entries, notice: Notice::NotDue }, steps);
    }

    /// What a member's entry carries of its contribution.
    fn carried(&self, join: &Join) -> Contribution {
        let roles = Roles::of(&join.signature, join.world.size(), self.settings.scale);
        let size = join.contribution.size();
        // Even an empty part takes a byte.
        let heads = if roles.spec.combine == Combine::Deal { roles.members } else { 0 };
        if !roles.sends(join.rank) || is_compared(join) {
            Contribution::Nothing
        } else if (size + heads).saturating_mul(roles.senders()) <= CARRIED_BYTES {
            join.contribution.clone()
        } else {
            Contribution::Withheld(size)
        }
    }

    /// `entries` starts with that of the member `distance` ranks after this one.
    pub fn on_round(
        &mut self,
        id: MeetingId,
        distance: usize,
        entries: Vec<Entry>,
        steps: &mut Vec<Step>,
    ) {
        match self.open.entry(id) {
            Occupied(open) if open.get().entries.len() == distance => {
                let mut open = open.remove();
                open.entries.extend(entries);
                self.go_on(id, open, steps);
            }
            Occupied(_) | Vacant(_) => _ = self.early.insert((id, distance), entries),
        }
    }

    pub fn on_part(&mut self, id: MeetingId, from: usize, part: Packet, steps: &mut Vec<Step>) {
        steps.extend(self.parts.add(id, from, part));
    }

    /// Starts the next round, and takes in those that have come already.
    fn go_on(&mut self, id: MeetingId, mut open: Open, steps: &mut Vec<Step>) {
        let (rank, members) = (open.join.rank, open.join.world.size());
        while open.entries.len() < members {
            let distance = open.entries.len();
            let to = open.join.world.member((rank + members - distance) % members);
            let entries = open.entries[..distance.min(members - distance)].to_vec();
            steps.push(Step::Send(to.index(), Frame::Round(id, distance, entries)));
            match self.early.remove(&(id, distance)) {
                Some(entries) => open.entries.extend(entries),
                None => return drop(self.open.insert(id, open)),
            }
        }
        let Open { mut join, mut entries, notice } = open;
        entries.rotate_right(rank);
        let digests = entries.iter().map(|entry| entry.digest);
        if !Digest::all_agree(digests.clone()) {
            // A mismatch is worded from the signatures. Only `ensure_same` needs the data too.
            if !is_compared(&join) {
                join.contribution = Contribution::Nothing;
            }
            let join = (notice != Notice::GivenWithData).then_some(ToCoordinator::Join(join));
            return steps.extend(join.map(to_coordinator));
        }
        if matches!(notice, Notice::Given | Notice::GivenWithData) {
            steps.push(to_coordinator(ToCoordinator::Agreed(id)));
        }
        let own = entries[rank].digest.origin.map(|origin| (origin, &join.signature));
        let origins = digests.filter_map(|digest| digest.origin);
        if let Err(OutOfOrder(why)) = self.line_order.note(&join.world, origins, own.into_iter()) {
            return steps.extend(why.map(Effect::Fail).map(Step::Effect));
        }
        if let Err(error) =
            agreed::carry_out(*join, entries, &self.settings, &mut self.parts, steps)
        {
            steps.push(Step::Effect(Effect::Fail(error)));
        }
    }

    /// Notifies the coordinator of the calls that were open at the last tick too.
    pub fn tick(&mut self, steps: &mut Vec<Step>) {
        for open in self.oldest_first() {
            match open.notice {
                Notice::NotDue => open.notice = Notice::Due,
                Notice::Due => steps.push(open.notify(Notice::Given)),
                Notice::Given | Notice::GivenWithData => {}
            }
        }
    }

    /// The trainer has dropped the open calls and returned. The run may end before their rounds do, so
    /// it is for the coordinator to find a mismatch, or buffers that differ.
    pub fn retire(&mut self, steps: &mut Vec<Step>) {
        for open in self.oldest_first() {
            if is_compared(&open.join) {
                steps.push(open.notify(Notice::GivenWithData));
            } else if open.notice != Notice::Given {
                steps.push(open.notify(Notice::Given));
            }
        }
    }

    /// The coordinator blames the first mismatch that it hears of.
    fn oldest_first(&mut self) -> Vec<&mut Open> {
        let mut open = Vec::from_iter(self.open.values_mut());
        open.sort_unstable_by_key(|open| open.join.call);
        open
    }

    /// Whether the coordinator has heard of every open call. Until then, what looks like a deadlock
    /// may be a mismatch.
    pub fn has_notified_all(&self) -> bool {
        self.open.values().all(|open| matches!(open.notice, Notice::Given | Notice::GivenWithData))
    }
}

impl Open {
    fn notify(&mut self, notice: Notice) -> Step {
        self.notice = notice;
        let mut join = self.join.clone();
        if notice != Notice::GivenWithData {
            join.contribution = Contribution::Withheld(0);
        }
        to_coordinator(ToCoordinator::Join(join))
    }
}

fn to_coordinator(message: ToCoordinator) -> Step {
    Step::Effect(Effect::to_coordinator(message))
}

/// Whether the members only compare their buffers, which their digests do for them.
fn is_compared(join: &Join) -> bool {
    join.signature.verb.combine() == Some(Combine::Compare)
}

#[cfg(test)]
#[allow(clippy::wildcard_enum_match_arm)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use super::*;
    use crate::number::Op;
    use crate::payload::{Data, Parcel};
    use crate::protocol::{CallId, Detail, Envelope, Reply, Signature, Verb, World};

    /// Members, and the frames between them.
    struct TestedMembers {
        members: Vec<Meetings>,
        under_way: BTreeMap<(usize, usize), VecDeque<Parcel>>,
        /// The frames that each has sent and received.
        handled: Vec<usize>,
        replies: Vec<Vec<Reply>>,
        to_coordinator: Vec<ToCoordinator>,
    }

    impl TestedMembers {
        fn new(size: usize) -> TestedMembers {
            TestedMembers {
                members: (0..size).map(|_| Meetings::default()).collect(),
                under_way: BTreeMap::new(),
                handled: vec![0; size],
                replies: vec![Vec::new(); size],
                to_coordinator: Vec::new(),
            }
        }

        fn run(&mut self, rank: usize, rule: impl FnOnce(&mut Meetings, &mut Vec<Step>)) {
            let mut steps = Vec::new();
            rule(&mut self.members[rank], &mut steps);
            for step in steps {
                match step {
                    Step::Send(to, frame) => {
                        self.handled[rank] += 1;
                        self.under_way.entry((rank, to)).or_default().push_back(Parcel::of(&frame));
                    }
                    Step::Reply(_, (reply, _)) => self.replies[rank].push(reply),
                    Step::Effect(Effect::Send(Envelope::Coordinator(message), _)) => {
                        self.to_coordinator.push(message)
                    }
                    _ => panic!("no other step is expected"),
                }
            }
        }

        fn join(&mut self, rank: usize, number: u64, verb: Verb, contribution: Contribution) {
            let (world, call) =
                (World::whole(self.members.len()), CallId { number: number + 1, slot: 0 });
            let signature = Signature { detail: Detail::Op(Op::Sum), ..Signature::plain(verb) };
            let join = Join { world, number, rank, call, signature, contribution };
            self.run(rank, |meetings, steps| meetings.join(Box::new(join), steps));
        }

        /// Delivers every frame, from the pairs in a scrambled order.
        fn settle(&mut self) {
            while !self.under_way.is_empty() {
                let draw = self.handled.iter().sum::<usize>() * 7919 % self.under_way.len();
                let (&(from, to), queue) = self.under_way.iter_mut().nth(draw).unwrap();
                let frame = queue.pop_front().unwrap().open();
                if queue.is_empty() {
                    self.under_way.remove(&(from, to));
                }
                self.handled[to] += 1;
                let Frame::Round(id, distance, entries) = frame else { panic!("all is carried") };
                self.run(to, |meetings, steps| meetings.on_round(id, distance, entries, steps));
            }
        }
    }

    #[test]
    fn a_small_allreduce_takes_every_member_log_p_rounds_and_the_coordinator_nothing() {
        let own = |rank: usize, number: u64| (1 + number) as f32 / (3 + rank) as f32;
        for size in (1..=17).chain([100]) {
            let mut job = TestedMembers::new(size);
            for (rank, number) in
                (0..size).flat_map(|rank| (0..3).map(move |number| (rank, number)))
            {
                let data = Data::from_slice(&[own(rank, number)]);
                job.join(rank, number, Verb::Allreduce, Contribution::Buffer(data));
                if rank == size / 2 {
                    job.settle();
                }
            }
            job.settle();
            let sums =
                [0, 1, 2].map(|number| (0..size).fold(0.0, |sum, rank| sum + own(rank, number)));
            for replies in &job.replies {
                let sum = |reply: &Reply| {
                    if let Reply::Data(sum) = reply { sum.cells()[0] } else { f32::NAN }
                };
                assert_eq!(Vec::from_iter(replies.iter().map(sum)), sums);
            }
            let rounds = size.next_power_of_two().ilog2() as usize;
            assert_eq!(job.handled, vec![3 * 2 * rounds; size]);
            assert!(job.to_coordinator.is_empty());
            assert!(
                job.members.iter().all(|member| member.open.is_empty() && member.early.is_empty())
            );
        }
    }

    #[test]
    fn one_odd_call_sends_every_member_to_the_coordinator() {
        for (size, odd) in (2..=9).flat_map(|size| (0..size).map(move |odd| (size, odd))) {
            let mut job = TestedMembers::new(size);
            for rank in 0..size {
                let data = Data::from_slice(&[u8::from(rank == odd)]);
                job.join(rank, 0, Verb::EnsureSame, Contribution::Buffer(data));
            }
            job.settle();
            let has_data = |message: &&ToCoordinator| matches!(message, ToCoordinator::Join(join) if join.contribution.size() == 1);
            assert_eq!(job.to_coordinator.iter().filter(has_data).count(), size);
            assert!(job.replies.iter().all(Vec::is_empty));
        }
    }

    #[test]
    fn a_long_wait_is_notified_once_and_the_notice_is_taken_back() {
        let mut job = TestedMembers::new(2);
        job.join(0, 0, Verb::Barrier, Contribution::Nothing);
        for notices in [0, 1, 1] {
            job.run(0, Meetings::tick);
            assert_eq!(
                (job.to_coordinator.len(), job.members[0].has_notified_all()),
                (notices, notices > 0)
            );
        }
        job.join(1, 0, Verb::Barrier, Contribution::Nothing);
        job.settle();
        assert!(matches!(
            job.to_coordinator[..],
            [ToCoordinator::Join(_), ToCoordinator::Agreed(_)]
        ));
        assert!(job.replies.iter().all(|replies| matches!(replies[..], [Reply::Done])));
    }
}
