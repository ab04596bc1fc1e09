//! A large reduction between processes: each folds its share of every buffer in rank order, as the
//! coordinator would, and for an allreduce sends the result back to all.

use bytemuck::{cast_slice, cast_slice_mut};
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

use crate::kernels::fold::fold;
use crate::number::{Number, Op, with_dtype};
use crate::payload::Data;
use crate::protocol::World;
use crate::settings::share;

/// Shares travel in segments, which together stay in the cache from arrival to departure.
const ALL_SEGMENTS_BYTES: usize = 1 << 20;
const LEAST_SEGMENT_BYTES: usize = 32 << 10;

pub(super) struct Reduction {
    pub data: Data,
    pub op: Op,
    /// Whether each member wants its own share alone.
    pub scatters: bool,
}

impl Reduction {
    /// Every member must call this. They do so in the order in which the one coordinator agreed
    /// their reductions, so none waits for another that waits in a different one.
    pub fn exchange(mut self, comm: &SimpleCommunicator, world: &World) -> Data {
        let own = world.members().position(|member| member.0 as i32 == comm.rank());
        let own = own.expect("only members exchange");
        let members = Members { comm, world, own };
        with_dtype!(self.data.dtype(), E => members.reduce(self.data.cells_mut::<E>(), self.op, !self.scatters));
        if self.scatters {
            self.data.slice(share(self.data.len(), world.size(), members.own))
        } else {
            self.data
        }
    }
}

struct Members<'a> {
    comm: &'a SimpleCommunicator,
    world: &'a World,
    own: usize,
}

impl Members<'_> {
    fn reduce<E: Number>(&self, mut cells: &mut [E], op: Op, gathers: bool) {
        let (count, len) = (self.world.size(), cells.len());
        let segment = (ALL_SEGMENTS_BYTES / count).max(LEAST_SEGMENT_BYTES) / size_of::<E>();
        let cut = |rank| {
            cells
                .split_off_mut(..share(len, count, rank).len())
                .unwrap_or_default()
                .chunks_mut(segment)
        };
        let mut shares: Vec<_> = (0..count).map(cut).collect();
        let mut arrivals = vec![vec![E::zeroed(); segment.min(len.div_ceil(count))]; count - 1];
        for _ in 0..len.div_ceil(count).div_ceil(segment) {
            let mut theirs: Vec<_> =
                shares.iter_mut().map(|share| share.next().unwrap_or_default()).collect();
            let own = theirs.remove(self.own);
            let mut operands: Vec<_> =
                arrivals.iter_mut().map(|arrival| &mut arrival[..own.len()]).collect();
            self.swap(
                theirs.iter().map(|part| cast_slice(part)).collect(),
                operands.iter_mut().map(|part| cast_slice_mut(part)).collect(),
            );
            operands.insert(self.own, &mut *own);
            fold(operands, op, 1);
            if self.own > 0 {
                own.copy_from_slice(&arrivals[0][..own.len()]);
            }
            if gathers {
                self.swap(
                    vec![cast_slice(own); count - 1],
                    theirs.into_iter().map(cast_slice_mut).collect(),
                );
            }
        }
    }

    /// Sends a slice to each other member and receives one from each. Both lists are in rank order.
    fn swap(&self, outgoing: Vec<&[u8]>, incoming: Vec<&mut [u8]>) {
        let others = || (0..self.world.size()).filter(|&rank| rank != self.own);
        let process = |rank| self.comm.process_at_rank(self.world.member(rank).0 as i32);
        mpi::request::scope(|scope| {
            let receives = others()
                .zip(incoming)
                .map(|(rank, bytes)| process(rank).immediate_receive_into(scope, bytes));
            let sends = others()
                .zip(outgoing)
                .map(|(rank, bytes)| process(rank).immediate_send(scope, bytes));
            let requests: Vec<_> = receives.chain(sends).collect();
            requests.into_iter().for_each(|request| request.wait_without_status());
        });
    }
}
