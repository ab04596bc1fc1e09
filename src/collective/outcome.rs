//! What each member of a collective gets back, once all have come and agree.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::diagnosis;
use crate::error::Result;
use crate::kernels::fold::fold;
use crate::kernels::memory;
use crate::number::{Op, with_dtype};
use crate::payload::{Data, Gathered, Packet};
use crate::protocol::{Detail, Movement, Part, Pattern, Reply, Signature, Verb, World, WorldId};
use crate::settings::{Scale, share};

pub(super) struct Outcome {
    pub movement: Movement,
    /// In rank order: each member's reply, and the payload that it counts as received.
    pub replies: Vec<(Reply, u64)>,
}

/// A collective on which all members agree.
pub(super) struct Agreed<'a> {
    pub call: &'a Signature,
    pub world: &'a World,
    /// Whether the members are to share one copy of a result.
    pub shares: bool,
    pub scale: Scale,
}

impl Outcome {
    /// These replies, at the cost of a meeting.
    pub fn meeting(replies: impl Iterator<Item = Reply>) -> Outcome {
        Outcome::new(Pattern::Meeting, 0, replies.map(|reply| (reply, 0)))
    }

    fn new(pattern: Pattern, bytes: u64, replies: impl Iterator<Item = (Reply, u64)>) -> Outcome {
        Outcome { movement: Movement { pattern, bytes }, replies: replies.collect() }
    }
}

impl Agreed<'_> {
    /// Works the collective out from the members' `parts`, which are in rank order.
    pub fn outcome(&self, mut parts: Vec<Part>) -> Result<Outcome> {
        let buffers = |parts: Vec<Part>| parts.into_iter().map(Part::into_data).collect();
        Ok(match (self.call.verb, &self.call.detail) {
            #[cfg(feature = "mpi")]
            _ if matches!(parts[0], Part::Held) => {
                self.same_for_all(Reply::Exchange(self.world.clone()))
            }
            (Verb::Barrier, _) => self.same_for_all(Reply::Done),
            (Verb::Allreduce, &Detail::Op(op)) => self.allreduce(buffers(parts), op),
            (Verb::ReduceScatter, &Detail::Op(op)) => self.reduce_scatter(buffers(parts), op),
            (Verb::Broadcast, &Detail::Root(root)) if !self.shares => {
                self.broadcast(buffers(parts), root)
            }
            (Verb::Broadcast | Verb::BroadcastValue, &Detail::Root(root)) => {
                self.sent_by(root, vec![parts.swap_remove(root).into_data(); self.world.size()])
            }
            (Verb::Allgather, _) => {
                self.allgather(parts.into_iter().flat_map(Part::into_packets).collect())
            }
            (Verb::Alltoall, _) => {
                self.alltoall(parts.into_iter().map(Part::into_packets).collect())
            }
            (Verb::EnsureSame, _) => self.ensure_same(buffers(parts))?,
            (Verb::Split, _) => self.split(&parts),
            _ => unreachable!("{} is not worked out here", self.call),
        })
    }

    pub fn same_for_all(&self, reply: Reply) -> Outcome {
        Outcome::meeting(std::iter::repeat_n(reply, self.world.size()))
    }

    /// Every member gets its own buffer back with the result in it, unless they share the first.
    fn allreduce(&self, mut buffers: Vec<Data>, op: Op) -> Outcome {
        let (bytes, members) = (self.scale.of(buffers[0].size()), buffers.len());
        reduce(&mut buffers, op, if self.shares { 1 } else { members });
        if self.shares {
            buffers = vec![buffers.swap_remove(0); members];
        }
        Outcome::new(
            Pattern::Allreduce,
            bytes,
            buffers.into_iter().map(|buffer| (Reply::Data(buffer), bytes)),
        )
    }

    fn reduce_scatter(&self, mut buffers: Vec<Data>, op: Op) -> Outcome {
        reduce(&mut buffers, op, 1);
        let (whole, members) = (&buffers[0], buffers.len());
        let shares = (0..members).map(|rank| whole.slice(share(whole.len(), members, rank)));
        let replies = shares
            .map(|share| (self.scale.of_part(share.size(), whole.size()), Reply::Data(share)))
            .map(|(bytes, reply)| (reply, bytes));
        Outcome::new(Pattern::Gather, self.scale.of(whole.size()), replies)
    }

    fn broadcast(&self, mut buffers: Vec<Data>, root: usize) -> Outcome {
        let source = buffers[root].clone();
        // Buffers of another length share one copy, so that the root gets its own back unshared.
        let mut spare = None;
        let mut targets = Vec::new();
        for (_, buffer) in buffers.iter_mut().enumerate().filter(|(rank, _)| *rank != root) {
            if buffer.len() == source.len() {
                targets.push(buffer.bytes_mut());
            } else {
                *buffer = spare.get_or_insert_with(|| source.detached()).clone();
            }
        }
        memory::copy_to_all(source.bytes(), &mut targets);
        self.sent_by(root, buffers)
    }

    fn sent_by(&self, root: usize, buffers: Vec<Data>) -> Outcome {
        let bytes = self.scale.of(buffers[root].size());
        let reply = |(rank, buffer)| (Reply::Data(buffer), if rank == root { 0 } else { bytes });
        Outcome::new(Pattern::Broadcast, bytes, buffers.into_iter().enumerate().map(reply))
    }

    fn allgather(&self, parts: Vec<Packet>) -> Outcome {
        let bytes = total(parts.iter().map(|part| self.scale.of(part.size())));
        let reply = Reply::Gathered(Arc::new(Gathered::new(parts)));
        Outcome::new(Pattern::Gather, bytes, std::iter::repeat_n((reply, bytes), self.world.size()))
    }

    fn alltoall(&self, outgoing: Vec<Vec<Packet>>) -> Outcome {
        let mut incoming: Vec<_> =
            outgoing.iter().map(|_| Vec::with_capacity(outgoing.len())).collect();
        let with_others = |own: usize, packets: &[Packet]| {
            total(
                packets
                    .iter()
                    .enumerate()
                    .filter(|part| part.0 != own)
                    .map(|part| self.scale.of(part.1.size())),
            )
        };
        let mut most = 0;
        for (rank, packets) in outgoing.into_iter().enumerate() {
            most = most.max(with_others(rank, &packets));
            incoming.iter_mut().zip(packets).for_each(|(list, packet)| list.push(packet));
        }
        most = incoming
            .iter()
            .enumerate()
            .map(|(rank, packets)| with_others(rank, packets))
            .fold(most, u64::max);
        let reply = |packets: Vec<Packet>| {
            let bytes = total(packets.iter().map(|packet| self.scale.of(packet.size())));
            (Reply::Packets(packets), bytes)
        };
        Outcome::new(Pattern::Alltoall, most, incoming.into_iter().map(reply))
    }

    fn ensure_same(&self, buffers: Vec<Data>) -> Result<Outcome> {
        match buffers[1..].iter().filter_map(|other| buffers[0].first_difference(other)).min() {
            None => Ok(self.same_for_all(Reply::Done)),
            Some(index) => {
                let value = |(rank, buffer): (usize, &Data)| {
                    (self.world.member(rank), buffer.cell_text(index))
                };
                Err(diagnosis::buffers_differ(
                    self.call,
                    index,
                    buffers.iter().enumerate().map(value),
                ))
            }
        }
    }

    fn split(&self, parts: &[Part]) -> Outcome {
        let choices = parts.iter().map(|part| match *part {
            Part::Color { color, split } => (color, split),
            _ => unreachable!("the members agreed to bring colours"),
        });
        let mut groups = FxHashMap::default();
        for (rank, (color, split)) in choices.clone().enumerate() {
            let member = self.world.member(rank);
            groups
                .entry(color)
                .or_insert((WorldId { leader: member as u32, split }, Vec::new()))
                .1
                .push(member);
        }
        let world =
            |(color, (id, members)): (_, (_, Vec<_>))| (color, World::Split(id, members.into()));
        let worlds: FxHashMap<_, _> = groups.into_iter().map(world).collect();
        Outcome::meeting(choices.map(|(color, _)| Reply::World(worlds[&color].clone())))
    }
}

fn reduce(buffers: &mut [Data], op: Op, copies: usize) {
    with_dtype!(buffers[0].dtype(), E => fold(buffers.iter_mut().map(Data::cells_mut::<E>).collect(), op, copies));
}

fn total(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}
