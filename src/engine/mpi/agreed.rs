//! What one member does once it has every member's entry, and they agree.

#![deny(clippy::wildcard_enum_match_arm)]

use rustc_hash::FxHashMap;

use super::exchange::Exchange;
use super::frame::{Entry, Frame};
use crate::collective::{Received, Resolver, Roles};
use crate::error::{Error, ErrorKind, Result};
use crate::number::Dtype;
use crate::payload::{Data, Packet};
use crate::protocol::{CallId, Combine, Contribution, Effect, Join, MeetingId};
use crate::settings::Settings;

/// What the rules of meetings ask of the session.
pub(super) enum Step {
    /// Sends a frame to the process of this number.
    Send(usize, Frame),
    Reply(CallId, Received),
    Exchange(Exchange),
    /// A message to the coordinator, or a failure.
    Effect(Effect),
}

/// The parts that were too large for the entries, while they come to this member.
#[derive(Default)]
pub(super) struct IncomingParts(FxHashMap<MeetingId, Incoming>);

#[derive(Default)]
struct Incoming {
    /// Each with its sender's rank.
    parts: Vec<(usize, Packet)>,
    /// `None` until this member knows that all agree, which others may know sooner.
    call: Option<(CallId, Roles)>,
}

impl IncomingParts {
    /// Returns the member's reply, if it now has all its parts.
    pub fn add(&mut self, meeting: MeetingId, from: usize, part: Packet) -> Option<Step> {
        self.0.entry(meeting).or_default().parts.push((from, part));
        self.end_if_complete(meeting)
    }

    fn end_if_complete(&mut self, meeting: MeetingId) -> Option<Step> {
        let incoming = self.0.get(&meeting)?;
        let (call, roles) =
            incoming.call.filter(|(_, roles)| roles.senders() == incoming.parts.len())?;
        let mut parts = self.0.remove(&meeting)?.parts;
        parts.sort_unstable_by_key(|(from, _)| *from);
        Some(Step::Reply(call, roles.hand_parts(parts.into_iter().map(|(_, part)| part).collect())))
    }

    /// Sends this member's parts if its entry has withheld them, and begins to wait for the others'.
    fn swap(&mut self, join: Join, entries: Vec<Entry>, roles: Roles, steps: &mut Vec<Step>) {
        let (id, rank, members) = (join.meeting(), join.rank, roles.members);
        let mut here = Vec::new();
        if entries[rank].brought.is_withheld() {
            let own = join.contribution.into_parts(members).enumerate();
            let mut own = Vec::from_iter(own.filter(|(to, _)| roles.receives(*to)));
            // Each member starts with another receiver, so that not all send to one at a time.
            own.sort_by_key(|(to, _)| (to + members - rank) % members);
            for (to, part) in own {
                let process = join.world.member(to).index();
                match to == rank {
                    true => here.push((rank, part)),
                    false => steps.push(Step::Send(process, Frame::Part(id, rank, part))),
                }
            }
        }
        if !roles.receives(rank) {
            return steps.push(Step::Reply(join.call, roles.hand_parts(Default::default())));
        }
        for (from, entry) in entries.into_iter().enumerate() {
            here.extend(entry.brought.into_parts(members).nth(rank).map(|part| (from, part)));
        }
        let incoming = self.0.entry(id).or_default();
        incoming.parts.extend(here);
        incoming.call = Some((join.call, roles));
        steps.extend(self.end_if_complete(id));
    }
}

/// `entries` is in rank order. If they carry all the data, the member works out its reply as the
/// coordinator would. Otherwise the data has to move first.
pub(super) fn carry_out(
    join: Join,
    entries: Vec<Entry>,
    settings: &Settings,
    parts: &mut IncomingParts,
    steps: &mut Vec<Step>,
) -> Result<()> {
    let roles = Roles::of(&join.signature, join.world.size(), settings.scale);
    let withheld = entries.iter().find_map(|entry| {
        if let Contribution::Withheld(size) = entry.brought { Some(size) } else { None }
    });
    let Some(size) = withheld else {
        // This member's entry shares its buffer, which can be folded in place only by its one owner.
        drop(join.contribution);
        let resolver =
            Resolver::new(&join.signature, &join.world, join.rank..join.rank + 1, settings);
        let (replies, _) =
            resolver.resolve(entries.into_iter().map(|entry| entry.brought).collect())?;
        steps.extend(replies.into_iter().map(|reply| Step::Reply(join.call, reply)));
        return Ok(());
    };
    match roles.spec.combine {
        Combine::Collect | Combine::Deal => parts.swap(join, entries, roles, steps),
        Combine::Fold | Combine::Copy => {
            // A member of a broadcast may come without a buffer.
            let dtype = join.signature.form.dtype().unwrap_or(Dtype::U8);
            let own = join.contribution.into_buffer().filter(|own| own.size() == size);
            let data = own.or_else(|| Data::zeroed(dtype, size / dtype.size()));
            let why = || format!("a broadcast of {size} bytes cannot be allocated");
            steps.push(Step::Exchange(Exchange {
                data: data.ok_or_else(|| Error::new(ErrorKind::Limit, why()))?,
                tags: entries.iter().map(|entry| entry.tag).collect(),
                op: join.signature.op().filter(|_| roles.spec.combine == Combine::Fold),
                world: join.world,
                rank: join.rank,
                call: join.call,
                roles,
            }));
        }
        Combine::Nothing | Combine::Compare | Combine::Split | Combine::Coordinator(_) => {
            unreachable!("no member withholds anything of such a collective")
        }
    }
    Ok(())
}
