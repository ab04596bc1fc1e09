//! The parts of an allgather, an alltoall, a gather or a scatter, while they come to one member.

use rustc_hash::FxHashMap;

use super::results::{Ending, Packing};
use crate::payload::Packet;
use crate::protocol::{MeetingId, ToWorker};

#[derive(Default)]
pub(super) struct Parts(FxHashMap<MeetingId, Incoming>);

#[derive(Default)]
struct Incoming {
    /// Each with its sender's rank.
    parts: Vec<(usize, Packet)>,
    /// `None` until this member knows that all agree, which others may know sooner.
    wanted: Option<Wanted>,
}

pub(super) struct Wanted {
    pub count: usize,
    pub packing: Packing,
    pub ending: Ending,
}

impl Parts {
    /// Returns the member's reply, if it now has all its parts.
    pub fn add(
        &mut self,
        meeting: MeetingId,
        parts: impl IntoIterator<Item = (usize, Packet)>,
        wanted: Option<Wanted>,
    ) -> Option<ToWorker> {
        let incoming = self.0.entry(meeting).or_default();
        incoming.parts.extend(parts);
        incoming.wanted = incoming.wanted.take().or(wanted);
        let wanted = incoming.wanted.take_if(|wanted| wanted.count == incoming.parts.len())?;
        let mut parts = self.0.remove(&meeting)?.parts;
        parts.sort_unstable_by_key(|(from, _)| *from);
        let parts = parts.into_iter().map(|(_, part)| part).collect();
        Some(wanted.ending.of_parts(parts, wanted.packing))
    }
}
