//! Finds the meeting of a `group` call. Its members have no world yet in which to count their calls.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::meeting::Meeting;
use crate::protocol::{Join, MeetingId, World, WorldId};

#[derive(Default)]
pub(super) struct Groups {
    /// The unfinished meetings of each list of members, oldest first.
    forming: FxHashMap<World, VecDeque<MeetingId>>,
    begun: u64,
}

impl Groups {
    /// The oldest meeting with this list that the caller has not come to, or a new one.
    pub fn meeting_of(
        &mut self,
        join: &Join,
        gathering: &FxHashMap<MeetingId, Meeting>,
    ) -> MeetingId {
        let meetings = self.forming.entry(join.world.clone()).or_default();
        let place = meetings.partition_point(|id| gathering[id].has_come(join.rank));
        if place == meetings.len() {
            self.begun += 1;
            meetings.push_back(MeetingId { world: WorldId::FORMING, number: self.begun - 1 });
        }
        meetings[place]
    }

    /// A meeting no longer gathers.
    #[inline]
    pub fn on_end(&mut self, id: MeetingId, world: &World) {
        if id.world == WorldId::FORMING
            && let Some(meetings) = self.forming.get_mut(world)
        {
            meetings.remove(meetings.partition_point(|&earlier| earlier < id));
            if meetings.is_empty() {
                self.forming.remove(world);
            }
        }
    }
}
