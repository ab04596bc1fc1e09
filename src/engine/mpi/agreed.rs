//! What one member does once it has every member's entry, and they agree.

use std::mem;

use super::exchange::{Exchange, Kind};
use super::frame::{Brought, Entry, Frame};
use super::parts::{Parts, Wanted};
use super::results::{Ending, Packing, Receivers};
use crate::error::{Error, ErrorKind};
use crate::number::Op;
use crate::payload::{Data, Packet};
use crate::protocol::{Collective, Effect, MeetingId, Reply, ToWorker, World};

/// What the rules of meetings ask of the session.
pub(super) enum Step {
    /// To the process of this number.
    Send(usize, Frame),
    Reply(ToWorker),
    Exchange(Exchange),
    /// A message to the coordinator, a warning or a failure.
    Effect(Effect),
}

/// A meeting whose members have all come, with the same call.
pub(super) struct Agreed<'a> {
    pub id: MeetingId,
    pub world: World,
    /// In rank order.
    pub entries: Vec<Entry>,
    pub ending: Ending,
    pub steps: &'a mut Vec<Step>,
}

impl Agreed<'_> {
    pub fn carry_out(self, collective: Collective, parts: &mut Parts) {
        let Ending { rank, members, .. } = self.ending;
        let at_root = |root| if rank == root { members } else { 0 };
        match collective {
            Collective::Allreduce(op, data) => self.reduce(data, op, Receivers::All),
            Collective::ReduceScatter(op, data) => self.reduce(data, op, Receivers::EachItsShare),
            Collective::Reduce { op, root, data } => self.reduce(data, op, Receivers::Root(root)),
            Collective::Broadcast { root, data } => self.broadcast(data, root),
            Collective::Allgather(part) => self.swap_parts(
                std::iter::repeat_n(part, members).enumerate(),
                members,
                Packing::Gathered,
                parts,
            ),
            Collective::Gather { root, part } => {
                self.swap_parts([(root, part)], at_root(root), Packing::Bundle, parts)
            }
            Collective::Alltoall(own) => {
                self.swap_parts(own.into_packets().enumerate(), members, Packing::Bundle, parts)
            }
            Collective::Scatter { parts: own, .. } => {
                self.swap_parts(own.into_packets().enumerate(), 1, Packing::Bundle, parts)
            }
            Collective::Split { .. } => {
                let choices = self.entries.iter().filter_map(|entry| match entry.brought {
                    Brought::Choice(color, split) => Some((color, split)),
                    _ => None,
                });
                let own = self.world.split(choices).swap_remove(rank);
                self.steps.push(Step::Reply(self.ending.with(Reply::World(own))));
            }
            _ => self.steps.push(Step::Reply(self.ending.with(Reply::Done))),
        }
    }

    fn reduce(self, own: Data, op: Op, receivers: Receivers) {
        if let Brought::Kept(_) = self.entries[0].brought {
            return self.exchange(Kind::Reduction(op, receivers), own);
        }
        // This member's entry shares the buffer, and can be folded in place only as its one owner.
        drop(own);
        let mut operands = Vec::from_iter(self.entries.into_iter().filter_map(Entry::into_numbers));
        Data::fold(&mut operands, op, 1);
        self.steps.push(Step::Reply(self.ending.of_reduction(operands.swap_remove(0), receivers)));
    }

    fn broadcast(mut self, own: Option<Data>, root: usize) {
        let size = match mem::take(&mut self.entries[root].brought) {
            Brought::Numbers(data) => {
                return self.steps.push(Step::Reply(self.ending.of_broadcast(data, root)));
            }
            Brought::Kept(size) => size,
            _ => unreachable!("the root brings data"),
        };
        // Only a serde value, which is bytes, has no buffer.
        let own = own.unwrap_or_else(|| Data::from_slice::<u8>(&[]));
        let (dtype, fits) = (own.dtype(), own.size() == size);
        match fits.then_some(own).or_else(|| Data::zeroed(dtype, size / dtype.size())) {
            Some(data) => self.exchange(Kind::Broadcast { root }, data),
            None => {
                let why = format!("a broadcast of {size} bytes cannot be allocated");
                self.steps.push(Step::Effect(Effect::Fail(Error::new(ErrorKind::Limit, why))));
            }
        }
    }

    fn exchange(self, kind: Kind, data: Data) {
        let Agreed { world, entries, ending, steps, .. } = self;
        let tags = entries.iter().map(|entry| entry.tag).collect();
        steps.push(Step::Exchange(Exchange { world, tags, kind, data, ending }));
    }

    /// Sends each of `own` to its rank, unless this member's entry has carried them. The call ends when
    /// `count` parts have come to this member.
    fn swap_parts(
        self,
        own: impl IntoIterator<Item = (usize, Packet)>,
        count: usize,
        packing: Packing,
        parts: &mut Parts,
    ) {
        let (Agreed { id, world, entries, ending, steps }, mut here) = (self, Vec::new());
        let rank = ending.rank;
        if let Brought::Kept(_) = entries[rank].brought {
            let mut own = Vec::from_iter(own);
            // Each member starts with another receiver, so that not all send to one at a time.
            own.sort_by_key(|(to, _)| (to + ending.members - rank) % ending.members);
            for (to, part) in own {
                match to == rank {
                    true => here.push((rank, part)),
                    false => steps
                        .push(Step::Send(world.member(to).index(), Frame::Part(id, rank, part))),
                }
            }
        }
        let carried = entries.into_iter().enumerate().filter(|_| count > 0);
        here.extend(carried.filter_map(|(from, entry)| Some((from, entry.into_part_for(rank)?))));
        let reply = parts.add(id, here, Some(Wanted { count, packing, ending }));
        steps.extend(reply.map(Step::Reply));
    }
}
