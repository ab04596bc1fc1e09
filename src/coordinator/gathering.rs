//! The meetings that some members have joined.

use std::ops::Index;

use rustc_hash::FxHashMap;

use super::meeting::Meeting;
use crate::protocol::{MeetingId, World};

/// Most often there is just one, and on threads its members come from different cores. So one is kept
/// in place, where it is fetched with the rest of the coordinator.
#[derive(Default)]
pub(super) struct Gathering {
    one: Option<(MeetingId, Meeting)>,
    others: FxHashMap<MeetingId, Meeting>,
}

impl Gathering {
    pub fn get(&self, id: MeetingId) -> Option<&Meeting> {
        match &self.one {
            Some((own, meeting)) if *own == id => Some(meeting),
            _ => self.others.get(&id),
        }
    }

    #[inline]
    pub fn get_or_begin(&mut self, id: MeetingId, world: &World) -> &mut Meeting {
        let begin = || Meeting::new(world.clone());
        if self.one.is_none() && !self.others.contains_key(&id) {
            self.one = Some((id, begin()));
        }
        match &mut self.one {
            Some((own, meeting)) if *own == id => meeting,
            _ => self.others.entry(id).or_insert_with(begin),
        }
    }

    #[inline]
    pub fn remove(&mut self, id: MeetingId) -> Option<Meeting> {
        match self.one.take_if(|(own, _)| *own == id) {
            Some((_, meeting)) => Some(meeting),
            None => self.others.remove(&id),
        }
    }

    /// Gives them in the order of their ids.
    pub fn remove_if(
        &mut self,
        picks: impl Fn(MeetingId, &Meeting) -> bool,
    ) -> Vec<(MeetingId, Meeting)> {
        let mut picked = Vec::from_iter(self.others.extract_if(|id, meeting| picks(*id, meeting)));
        picked.extend(self.one.take_if(|(id, meeting)| picks(*id, meeting)));
        picked.sort_unstable_by_key(|meeting| meeting.0);
        picked
    }
}

impl Index<MeetingId> for Gathering {
    type Output = Meeting;

    fn index(&self, id: MeetingId) -> &Meeting {
        self.get(id).expect("the meeting is gathering")
    }
}
