//! Works out a collective's replies from what its members have brought.

use std::iter::repeat_n;
use std::ops::Range;

use super::roles::{Received, Roles};
use crate::diagnosis;
use crate::error::Result;
use crate::kernels::memory;
use crate::payload::{Bundle, Data};
use crate::protocol::{Combine, Contribution, Receivers, Reply, Senders, Signature, World};
use crate::settings::{FiniteCheck, Settings};

pub(crate) struct Resolver<'a> {
    call: &'a Signature,
    world: &'a World,
    roles: Roles,
    /// The ranks whose replies are wanted: all for the coordinator, and its own for a member.
    wanted: Range<usize>,
    /// Whether each member's own buffer is filled with the result, so that it need not copy a shared one.
    fills_buffers: bool,
    checks_overflow: bool,
}

impl<'a> Resolver<'a> {
    pub fn new(
        call: &'a Signature,
        world: &'a World,
        wanted: Range<usize>,
        settings: &Settings,
    ) -> Self {
        let roles = Roles::of(call, world.size(), settings.scale);
        // A replay keeps every reply, so there the members share one copy.
        let fills_buffers = wanted.len() == world.size()
            && roles.spec.receivers == Receivers::All
            && !settings.replays();
        // Where all must be finite, each worker looks at its own result.
        let checks_overflow = settings.finite_check == FiniteCheck::Overflows;
        Resolver { call, world, roles, wanted, fills_buffers, checks_overflow }
    }

    /// `brought` is in rank order. Returns the wanted replies, and the size of the traffic as its
    /// `Pattern` defines it.
    pub fn resolve(&self, brought: Vec<Contribution>) -> Result<(Vec<Received>, u64)> {
        let done = || (vec![(Reply::Done, 0); self.wanted.len()], 0);
        Ok(match self.roles.spec.combine {
            Combine::Nothing => done(),
            Combine::Fold => self.fold(buffers(brought))?,
            Combine::Copy => self.copy(brought),
            Combine::Compare => self.compare(&buffers(brought)).map(|()| done())?,
            Combine::Collect => self.collect(brought),
            Combine::Deal => self.deal(brought),
            Combine::Split => {
                let mut worlds = self.world.split(brought.iter().map(Contribution::choice));
                let own = worlds.drain(self.wanted.clone());
                (own.map(|member| (Reply::World(member), 0)).collect(), 0)
            }
            Combine::Coordinator(duty) => {
                unreachable!("{duty:?} is for the coordinator's own rules")
            }
        })
    }

    /// `results` has one for each wanted rank.
    fn hand_out(&self, size: usize, results: impl Iterator<Item = Data>) -> (Vec<Received>, u64) {
        let replies = self.wanted.clone().zip(results);
        let replies = replies.map(|(rank, result)| self.roles.hand_buffer(rank, result));
        (replies.collect(), self.roles.scale.of(size))
    }

    fn fold(&self, mut buffers: Vec<Data>) -> Result<(Vec<Received>, u64)> {
        let copies = if self.fills_buffers { buffers.len() } else { 1 };
        let overflow = Data::fold(&mut buffers, self.call.op().expect("a fold has an op"), copies);
        let result = &buffers[0];
        if let Some(index) = overflow.filter(|_| self.checks_overflow) {
            return Err(diagnosis::reduction_overflowed(self.call, result, index, false));
        }
        let size = result.size();
        Ok(match self.fills_buffers {
            true => self.hand_out(size, buffers.into_iter()),
            false => self.hand_out(size, repeat_n(buffers.swap_remove(0), self.wanted.len())),
        })
    }

    fn copy(&self, mut brought: Vec<Contribution>) -> (Vec<Received>, u64) {
        let root = self.roles.root;
        if !self.fills_buffers || brought.iter().any(|own| own.buffer().is_none()) {
            let source = brought.swap_remove(root).into_buffer().expect("the root brings a buffer");
            return self.hand_out(source.size(), repeat_n(source, self.wanted.len()));
        }
        let mut buffers = buffers(brought);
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
        self.hand_out(source.size(), buffers.into_iter())
    }

    /// Under MPI, members whose hashes agree bring no buffers.
    fn compare(&self, buffers: &[Data]) -> Result<()> {
        let differences =
            buffers.iter().skip(1).filter_map(|other| buffers[0].first_difference(other));
        let Some(index) = differences.min() else { return Ok(()) };
        let ranks = self.world.members().map(|member| member.index());
        let values = buffers.iter().map(|buffer| buffer.cell_text(index));
        Err(diagnosis::buffers_differ(self.call, index, ranks.zip(values)))
    }

    /// The receivers share one list. Its size is that of the traffic, however many they are.
    fn collect(&self, brought: Vec<Contribution>) -> (Vec<Received>, u64) {
        let all =
            self.roles.hand_parts(brought.into_iter().flat_map(|own| own.into_parts(1)).collect());
        let none = self.roles.hand_parts(Bundle::default());
        let reply = |rank| if self.roles.receives(rank) { all.clone() } else { none.clone() };
        (self.wanted.clone().map(reply).collect(), all.1)
    }

    /// With one sender, the traffic is all its parts. Otherwise it is the most that any member sends to
    /// the others, or receives from them.
    fn deal(&self, brought: Vec<Contribution>) -> (Vec<Received>, u64) {
        let Roles { members, scale, spec, .. } = self.roles;
        let traffic_of = |rank: usize, parts: &Bundle| {
            let counts =
                |&(other, _): &(usize, u64)| other != rank || spec.senders == Senders::Root;
            let counted = scale.of_parts(parts).enumerate().filter(counts);
            counted.map(|(_, bytes)| bytes).fold(0, u64::saturating_add)
        };
        let mut incoming = vec![Bundle::default(); self.wanted.len()];
        let mut most = 0;
        for (sender, own) in brought.into_iter().enumerate() {
            if let Contribution::Parts(parts) = &own {
                most = most.max(traffic_of(sender, parts));
            }
            let parts = own.into_parts(members).skip(self.wanted.start);
            for ((rank, bundle), part) in self.wanted.clone().zip(&mut incoming).zip(parts) {
                if self.roles.receives(rank) {
                    bundle.push(part);
                }
            }
        }
        for (rank, parts) in self.wanted.clone().zip(&incoming) {
            most = most.max(traffic_of(rank, parts));
        }
        (incoming.into_iter().map(|parts| self.roles.hand_parts(parts)).collect(), most)
    }
}

fn buffers(brought: Vec<Contribution>) -> Vec<Data> {
    brought.into_iter().filter_map(Contribution::into_buffer).collect()
}
