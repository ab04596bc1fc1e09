//! A worker's collectives: their numbers, and the wait of a fence for earlier adds and messages.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::lanes::Lanes;
use super::{Attendance, Wire};
use crate::protocol::{CallId, Detail, Join, MeetingId, Part, Signature, ToCoordinator, WorldId};

#[derive(Default)]
pub(in crate::worker) struct Meetings {
    /// The collectives made among all workers, and in each split world.
    in_whole: u64,
    in_split: FxHashMap<WorldId, u64>,
    splits: u32,
    /// A fence that waits, and the collectives made after it.
    held: VecDeque<Join>,
}

impl Meetings {
    /// The collectives that the worker has made in all.
    pub fn joined(&self) -> u64 {
        self.in_whole + self.in_split.values().sum::<u64>()
    }

    fn joined_in(&mut self, world: WorldId) -> &mut u64 {
        if world == WorldId::WHOLE {
            &mut self.in_whole
        } else {
            self.in_split.entry(world).or_default()
        }
    }

    pub(super) fn next(&mut self, world: WorldId) -> MeetingId {
        MeetingId { world, number: *self.joined_in(world) }
    }

    pub(super) fn next_split(&mut self) -> u32 {
        self.splits += 1;
        self.splits
    }

    /// Returns the meeting's number.
    pub(super) fn join(
        &mut self,
        call: CallId,
        signature: &Signature,
        attendance: Attendance,
        part: Part,
        lanes: &Lanes,
        wire: &mut Wire,
    ) -> u64 {
        let meeting = self.next(signature.world);
        *self.joined_in(signature.world) += 1;
        match signature.detail {
            // Neither a buffer that a broadcast is to fill nor a table's starting value is traffic.
            Detail::Root(root) if root != attendance.rank => {}
            Detail::Settings(_) => {}
            _ => wire.count_sent(part.scaled_size(wire.scale)),
        }
        let work = part.size().saturating_mul(attendance.size);
        let join = Join {
            meeting,
            caller: wire.caller(call),
            rank: attendance.rank,
            signature: signature.clone(),
            part,
            work,
        };
        if self.held.is_empty() && may_leave(&join, lanes) {
            wire.transport.tell_coordinator(ToCoordinator::Join(join));
        } else {
            self.held.push_back(join);
        }
        meeting.number
    }

    pub(super) fn release(&mut self, lanes: &Lanes, wire: &Wire) {
        while let Some(join) = self.held.pop_front_if(|join| may_leave(join, lanes)) {
            wire.transport.tell_coordinator(ToCoordinator::Join(join));
        }
    }
}

fn may_leave(join: &Join, lanes: &Lanes) -> bool {
    !join.signature.verb.is_fence()
        || lanes.oldest_unarrived().is_none_or(|add| add > join.caller.call)
}
