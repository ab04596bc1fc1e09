//! Large reductions and broadcasts, straight from and into the members' buffers.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytemuck::cast_slice_mut;

use super::slices::{Abandoned, Port, Slices};
use crate::collective::{Received, Roles};
use crate::kernels::fold::fold;
use crate::number::{Number, Op, with_dtype};
use crate::payload::Data;
use crate::protocol::{CallId, Receivers, World, WorldId};
use crate::settings::share;

/// Shares travel in segments, which together stay in the cache from arrival to departure.
const ALL_SEGMENTS_BYTES: usize = 1 << 20;
const LEAST_SEGMENT_BYTES: usize = 32 << 10;
/// A member of a broadcast passes on a segment of this size while it receives the next.
const BROADCAST_SEGMENT_BYTES: usize = 1 << 20;

/// One member's part in a collective that all have agreed on.
pub(super) struct Exchange {
    pub world: World,
    /// In rank order, the tag under which each member receives.
    pub tags: Vec<u32>,
    pub rank: usize,
    pub call: CallId,
    pub roles: Roles,
    /// `None` for a broadcast.
    pub op: Option<Op>,
    pub data: Data,
}

type Running = Pin<Box<dyn Future<Output = Result<(CallId, Received), Abandoned>> + Send>>;

/// The exchanges of each world, oldest first. Only a world's oldest makes progress. Members agree on
/// its meetings in one order, so none waits for another that is busy with a later one.
#[derive(Default)]
pub(super) struct Exchanges(BTreeMap<WorldId, VecDeque<Running>>);

impl Exchanges {
    pub fn push(&mut self, exchange: Exchange, slices: &Arc<Slices>) {
        let queue = self.0.entry(exchange.world.id).or_default();
        queue.push_back(Box::pin(exchange.run(slices.clone())));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Passes on the reply of each that ends.
    pub fn move_on(&mut self, mut reply: impl FnMut(CallId, Received)) {
        let context = &mut Context::from_waker(Waker::noop());
        self.0.retain(|_, queue| {
            while let Some(Poll::Ready(result)) =
                queue.front_mut().map(|oldest| oldest.as_mut().poll(context))
            {
                queue.pop_front();
                if let Ok((call, received)) = result {
                    reply(call, received);
                }
            }
            !queue.is_empty()
        });
    }
}

impl Exchange {
    async fn run(self, slices: Arc<Slices>) -> Result<(CallId, Received), Abandoned> {
        let Exchange { world, tags, rank, call, roles, op, mut data } = self;
        let peers = Peers { slices: &slices, world: &world, tags: &tags, own: rank };
        match op {
            Some(op) => {
                let fold: Fold = with_dtype!(data.dtype(), E => fold_bytes::<E>);
                let element = data.dtype().size();
                peers.reduce(data.bytes_mut(), element, (fold, op), roles).await?;
            }
            None => peers.broadcast(&mut data, roles.root).await?,
        }
        Ok((call, roles.hand_buffer(rank, data)))
    }
}

type Fold = fn(Vec<&mut [u8]>, Op);

fn fold_bytes<E: Number>(operands: Vec<&mut [u8]>, op: Op) {
    fold(&mut Vec::from_iter(operands.into_iter().map(cast_slice_mut::<u8, E>)), op, 1);
}

struct Peers<'a> {
    slices: &'a Slices,
    world: &'a World,
    tags: &'a [u32],
    own: usize,
}

impl Peers<'_> {
    /// Each member folds its share of every buffer in rank order, as the coordinator would, and sends
    /// the result to those that want more than their own share.
    async fn reduce(
        &self,
        mut bytes: &mut [u8],
        element: usize,
        (fold, op): (Fold, Op),
        roles: Roles,
    ) -> Result<(), Abandoned> {
        let (count, len) = (self.world.size(), bytes.len() / element);
        let wants_whole =
            |rank| roles.receives(rank) && roles.spec.receivers != Receivers::EachItsShare;
        let others = || (0..count).filter(|&rank| rank != self.own);
        let longest = len.div_ceil(count) * element;
        let segment = (ALL_SEGMENTS_BYTES / count).max(LEAST_SEGMENT_BYTES).min(longest);
        let segment = segment.next_multiple_of(size_of::<u64>());
        let cut = |rank| {
            let own = bytes.split_off_mut(..share(len, count, rank).len() * element);
            own.unwrap_or_default().chunks_mut(segment)
        };
        let mut shares = Vec::from_iter((0..count).map(cut));
        // Words, so that they are aligned for every type.
        let mut arrivals = vec![0u64; (count - 1) * segment / size_of::<u64>()];
        for _ in 0..longest.div_ceil(segment) {
            let mut theirs =
                Vec::from_iter(shares.iter_mut().map(|share| share.next().unwrap_or_default()));
            let own = theirs.remove(self.own);
            let arrivals = cast_slice_mut(&mut arrivals).chunks_mut(segment);
            let mut operands = Vec::from_iter(arrivals.map(|arrival| &mut arrival[..own.len()]));
            let outgoing = others().zip(theirs.iter().map(|part| &**part));
            let incoming = others().zip(operands.iter_mut().map(|part| &mut **part));
            self.swap(outgoing.collect(), incoming.collect()).await?;
            if !own.is_empty() {
                let mut all = Vec::from_iter(operands.iter_mut().map(|part| &mut **part));
                all.insert(self.own, own);
                fold(all, op);
                if self.own > 0 {
                    own.copy_from_slice(operands[0]);
                }
            }
            let wanting = others().filter(|&rank| wants_whole(rank));
            let incoming = others().zip(theirs).filter(|_| wants_whole(self.own));
            self.swap(wanting.map(|rank| (rank, &*own)).collect(), incoming.collect()).await?;
        }
        Ok(())
    }

    /// The segments flow down a binary tree, so no member sends more than twice the buffer.
    async fn broadcast(&self, data: &mut Data, root: usize) -> Result<(), Abandoned> {
        let count = self.world.size();
        let (place, rank) = ((self.own + count - root) % count, |place| (place + root) % count);
        let children = Vec::from_iter((2 * place + 1..count).take(2).map(rank));
        let to_children = |segment| Vec::from_iter(children.iter().map(|&child| (child, segment)));
        if place == 0 {
            let segments = data.bytes().chunks(BROADCAST_SEGMENT_BYTES);
            return self.swap(segments.flat_map(to_children).collect(), Vec::new()).await;
        }
        let mut previous: &[u8] = &[];
        for segment in data.bytes_mut().chunks_mut(BROADCAST_SEGMENT_BYTES) {
            self.swap(to_children(previous), vec![(rank((place - 1) / 2), &mut *segment)]).await?;
            previous = segment;
        }
        self.swap(to_children(previous), Vec::new()).await
    }

    /// An outgoing slice is paired with the rank of its receiver, and an incoming one with its sender's.
    async fn swap(
        &self,
        outgoing: Vec<(usize, &[u8])>,
        incoming: Vec<(usize, &mut [u8])>,
    ) -> Result<(), Abandoned> {
        let port = |other, receiver: usize| Port {
            process: self.world.member(other).index(),
            tag: self.tags[receiver] as _,
        };
        let outgoing = outgoing.into_iter().map(|(to, bytes)| (port(to, to), bytes));
        let incoming = incoming.into_iter().map(|(from, bytes)| (port(from, self.own), bytes));
        self.slices.swap(outgoing.collect(), incoming.collect()).await
    }
}
