//! What each member of a collective gets back, once all have come and agree.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::diagnosis;
use crate::error::Result;
use crate::kernels::memory;
use crate::number::Op;
use crate::payload::{Bundle, Data, Gathered, Packet};
use crate::protocol::{Collective, Membership, Pattern, Reply, Signature, Traffic, World, WorldId};
use crate::settings::{Scale, share};

pub(super) struct Outcome {
    pub traffic: Traffic,
    /// In rank order: each member's reply, and the payload that it counts as received.
    pub replies: Vec<(Reply, u64)>,
}

impl Outcome {
    /// These replies, with no payload.
    pub fn meeting(replies: impl Iterator<Item = Reply>) -> Outcome {
        Outcome::new(Pattern::Meeting, 0, replies.map(|reply| (reply, 0)))
    }

    pub fn same_for_all(world: &World, reply: Reply) -> Outcome {
        Outcome::meeting(std::iter::repeat_n(reply, world.size()))
    }

    fn members_of(world: &World) -> Outcome {
        Outcome::meeting(
            (0..world.size()).map(|rank| Reply::World(Membership::new(world.clone(), rank))),
        )
    }

    fn new(pattern: Pattern, bytes: u64, replies: impl Iterator<Item = (Reply, u64)>) -> Outcome {
        Outcome { traffic: Traffic { pattern, bytes }, replies: replies.collect() }
    }
}

/// Works out a collective that needs nothing but its members' parts.
pub(super) struct Resolver<'a> {
    pub call: &'a Signature,
    pub world: &'a World,
    /// Whether the members are to share one copy of a result.
    pub shares_results: bool,
    pub scale: Scale,
    pub checks_overflow: bool,
}

/// What the members have brought, given that they agree on the kind of collective.
macro_rules! brought {
    ($parts:expr, $pattern:pat => $contents:expr) => {
        $parts
            .into_iter()
            .filter_map(|part| if let $pattern = part { Some($contents) } else { None })
    };
}

impl Resolver<'_> {
    /// `parts` is in rank order.
    pub fn resolve(&self, mut parts: Vec<Collective>) -> Result<Outcome> {
        let buffers = |parts: Vec<Collective>| {
            parts.into_iter().filter_map(Collective::into_buffer).collect()
        };
        Ok(match parts[0] {
            Collective::Allreduce(op, _) => self.allreduce(buffers(parts), op)?,
            Collective::ReduceScatter(op, _) => self.reduce_scatter(buffers(parts), op)?,
            Collective::Reduce { op, root, .. } => self.reduce_to(root, buffers(parts), op)?,
            Collective::Gather { root, .. } => self
                .gather(root, brought!(parts, Collective::Gather { part, .. } => part).collect()),
            Collective::Scatter { root, .. } => {
                let mut bundles = brought!(parts, Collective::Scatter { parts, .. } => parts);
                self.scatter(bundles.nth(root).expect("the root is a member"))
            }
            Collective::Group { split } => Outcome::members_of(
                &self.world.with_id(WorldId { leader: self.world.member(0).0, split }),
            ),
            Collective::Regroup(_) => Outcome::members_of(self.world),
            Collective::Broadcast { root, .. }
                if !self.shares_results && parts.iter().all(|part| part.buffer().is_some()) =>
            {
                self.broadcast_into(buffers(parts), root)
            }
            Collective::Broadcast { root, .. } => {
                let data = parts.swap_remove(root).into_buffer().expect("the root brings data");
                self.sent_by(root, vec![data; self.world.size()])
            }
            Collective::Allgather(_) => {
                self.allgather(brought!(parts, Collective::Allgather(part) => part).collect())
            }
            Collective::Alltoall(_) => {
                self.alltoall(brought!(parts, Collective::Alltoall(parts) => parts))
            }
            Collective::EnsureSame(_) => self.ensure_same(buffers(parts))?,
            Collective::Split { .. } => {
                let choices = brought!(parts, Collective::Split { color, split } => (color, split));
                Outcome::meeting(self.world.split(choices).into_iter().map(Reply::World))
            }
            #[cfg(feature = "mpi")]
            Collective::Notice => unreachable!("a notice is no arrival"),
            // All but the barrier have further work, which the coordinator's rules see to.
            Collective::Barrier
            | Collective::Open { .. }
            | Collective::Checkpoint(_)
            | Collective::LoadCheckpoint
            | Collective::LoadAlone => Outcome::same_for_all(self.world, Reply::Done),
        })
    }

    /// The result overwrites the first so many `copies` of the buffers.
    fn fold(&self, buffers: &mut [Data], op: Op, copies: usize) -> Result<()> {
        // An element may come out as a NaN or an infinity if it has gone in as one.
        let mut excused = FxHashSet::default();
        if self.checks_overflow {
            excused.extend(buffers.iter().flat_map(Data::non_finite));
        }
        Data::fold(buffers, op, copies);
        if self.checks_overflow
            && let Some(index) = buffers[0].non_finite().find(|index| !excused.contains(index))
        {
            return Err(diagnosis::reduction_overflowed(self.call, &buffers[0], index, false));
        }
        Ok(())
    }

    /// Every member gets its own buffer back with the result in it, unless they share the first.
    fn allreduce(&self, mut buffers: Vec<Data>, op: Op) -> Result<Outcome> {
        let (bytes, members) = (self.scale.of(buffers[0].size()), buffers.len());
        self.fold(&mut buffers, op, if self.shares_results { 1 } else { members })?;
        if self.shares_results {
            buffers = vec![buffers.swap_remove(0); members];
        }
        let replies = buffers.into_iter().map(|buffer| (Reply::Data(buffer), bytes));
        Ok(Outcome::new(Pattern::Allreduce, bytes, replies))
    }

    fn reduce_scatter(&self, mut buffers: Vec<Data>, op: Op) -> Result<Outcome> {
        self.fold(&mut buffers, op, 1)?;
        let (whole, members) = (&buffers[0], buffers.len());
        let replies = (0..members).map(|rank| {
            let own = whole.slice(share(whole.len(), members, rank));
            let bytes = self.scale.of(own.size());
            (Reply::Data(own), bytes)
        });
        Ok(Outcome::new(Pattern::ReduceScatter, self.scale.of(whole.size()), replies))
    }

    /// It costs what a broadcast does, which is the same traffic backwards.
    fn reduce_to(&self, root: usize, mut buffers: Vec<Data>, op: Op) -> Result<Outcome> {
        self.fold(&mut buffers, op, 1)?;
        let bytes = self.scale.of(buffers[0].size());
        let mut replies = vec![(Reply::Done, 0); buffers.len()];
        replies[root] = (Reply::Data(buffers.swap_remove(0)), bytes);
        Ok(Outcome::new(Pattern::Broadcast, bytes, replies.into_iter()))
    }

    /// The root takes in as much as every member of an allgather does.
    fn gather(&self, root: usize, parts: Bundle) -> Outcome {
        let bytes = self.scale.of_bundle(&parts);
        let mut replies = vec![(Reply::Bundle(Bundle::default()), 0); self.world.size()];
        replies[root] = (Reply::Bundle(parts), bytes);
        Outcome::new(Pattern::Allgather, bytes, replies.into_iter())
    }

    fn scatter(&self, parts: Bundle) -> Outcome {
        let reply = |part: Packet| {
            let bytes = self.scale.of_packet(&part);
            (Reply::Bundle(Bundle::from_iter([part])), bytes)
        };
        Outcome::new(
            Pattern::ReduceScatter,
            self.scale.of_bundle(&parts),
            parts.into_packets().map(reply),
        )
    }

    /// Copies the root's buffer into the others.
    fn broadcast_into(&self, mut buffers: Vec<Data>, root: usize) -> Outcome {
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
        let bytes = self.scale.of_packets(&parts);
        let reply = Reply::Gathered(Arc::new(Gathered::new(parts)));
        Outcome::new(
            Pattern::Allgather,
            bytes,
            std::iter::repeat_n((reply, bytes), self.world.size()),
        )
    }

    /// Its traffic is the most that any member sends to the others, or receives from them.
    fn alltoall(&self, outgoing: impl Iterator<Item = Bundle>) -> Outcome {
        let with_others = |(own, parts): (usize, &Bundle)| {
            let others = self.scale.of_parts(parts).enumerate().filter(|part| part.0 != own);
            others.map(|part| part.1).fold(0, u64::saturating_add)
        };
        let (mut incoming, mut most) = (vec![Bundle::default(); self.world.size()], 0);
        for (rank, parts) in outgoing.enumerate() {
            most = most.max(with_others((rank, &parts)));
            incoming
                .iter_mut()
                .zip(parts.into_packets())
                .for_each(|(bundle, part)| bundle.push(part));
        }
        most = incoming.iter().enumerate().map(with_others).fold(most, u64::max);
        let reply = |parts: Bundle| {
            let bytes = self.scale.of_bundle(&parts);
            (Reply::Bundle(parts), bytes)
        };
        Outcome::new(Pattern::Alltoall, most, incoming.into_iter().map(reply))
    }

    fn ensure_same(&self, buffers: Vec<Data>) -> Result<Outcome> {
        let Some(index) =
            buffers[1..].iter().filter_map(|other| buffers[0].first_difference(other)).min()
        else {
            return Ok(Outcome::same_for_all(self.world, Reply::Done));
        };
        let values = self
            .world
            .members()
            .zip(&buffers)
            .map(|(member, own)| (member.index(), own.cell_text(index)));
        Err(diagnosis::buffers_differ(self.call, index, values))
    }
}
