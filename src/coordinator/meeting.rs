//! One collective while its members arrive, and the rule of what they must agree on.

use smallvec::SmallVec;

use super::line_order::{LineOrder, OutOfOrder};
use crate::diagnosis;
use crate::error::{Error, Result};
use crate::payload::Shape;
use crate::protocol::{CallId, Caller, Collective, Join, Signature, World};

pub(super) struct Meeting {
    world: World,
    /// In rank order. A member that has not come has the call `NONE`.
    calls: Vec<CallId>,
    parts: Vec<Collective>,
    /// A member that has only given notice is not among them.
    arrivals: usize,
    /// The first signature to come, then those that are not just the same, with their ranks.
    signatures: SmallVec<[(usize, Signature); 1]>,
    /// The shape of a broadcast, once the root or a buffer of a fixed shape has come.
    shape: Option<Shape>,
    checks_lines: bool,
    pub is_mismatched: bool,
}

/// A meeting to which all have come, with the same call.
pub(super) struct Agreed {
    pub world: World,
    pub calls: Vec<CallId>,
    /// That of the lowest rank.
    pub signature: Signature,
    pub parts: Vec<Collective>,
}

impl Meeting {
    pub fn new(world: World, checks_lines: bool) -> Meeting {
        Meeting {
            calls: vec![CallId::NONE; world.size()],
            parts: (0..world.size()).map(|_| Collective::Barrier).collect(),
            world,
            arrivals: 0,
            signatures: SmallVec::new(),
            shape: None,
            checks_lines,
            is_mismatched: false,
        }
    }

    #[inline]
    pub fn admit(&mut self, mut join: Box<Join>) {
        join.fix_root_length();
        let (rank, signature) = (join.rank, &join.signature);
        let is_new = self.calls[rank] == CallId::NONE || self.parts[rank].is_notice();
        assert!(is_new, "rank {rank} joins a meeting twice");
        if let Some(shape) = signature.fixed_shape() {
            self.is_mismatched |= self.shape.get_or_insert_with(|| shape.clone()) != shape;
        }
        let first = self.signatures.first().map(|(_, first)| first);
        if first != Some(signature) {
            self.is_mismatched |= first.is_some_and(|first| {
                first.agreement(self.checks_lines) != signature.agreement(self.checks_lines)
            });
            self.signatures.push((rank, join.signature));
        }
        self.arrivals += usize::from(!join.collective.is_notice());
        self.calls[rank] = join.call;
        self.parts[rank] = join.collective;
    }

    pub fn world(&self) -> &World {
        &self.world
    }

    /// Those who have come, each with a signature that agrees with its own.
    pub fn callers(&self) -> impl Iterator<Item = (Caller, &Signature)> {
        let calls =
            self.world.members().zip(&self.calls).filter(|(_, call)| **call != CallId::NONE);
        calls.map(|(worker, &call)| (Caller { worker, call }, &self.signatures[0].1))
    }

    pub fn has_come(&self, rank: usize) -> bool {
        self.calls[rank] != CallId::NONE
    }

    /// All have come and agree. Fails if two of them have reached lines in different orders.
    #[inline]
    pub fn check_order(&self, order: &mut LineOrder) -> Result<()> {
        let first = &self.signatures[0].1;
        if self.signatures[1..].iter().all(|(_, call)| call.site == first.site) {
            return Ok(());
        }
        let Some(usual) = first.origin() else { return Ok(()) };
        let mut origins = vec![usual; self.calls.len()];
        for (rank, call) in &self.signatures {
            origins[*rank] = call.origin().unwrap_or(usual);
        }
        let known = self.signatures.iter().map(|(rank, call)| (origins[*rank], call));
        let noted = order.note(&self.world, origins.iter().copied(), known);
        noted.map_err(|OutOfOrder(why)| why.expect("the coordinator knows every call"))
    }

    pub fn is_full(&self) -> bool {
        self.arrivals == self.calls.len()
    }

    pub fn into_agreed(self) -> Agreed {
        let Meeting { world, calls, parts, mut signatures, .. } = self;
        let lowest = signatures.iter().position(|(rank, _)| *rank == 0).unwrap_or(0);
        Agreed { world, calls, signature: signatures.swap_remove(lowest).1, parts }
    }

    pub fn mismatch(&self, number: u64) -> Error {
        diagnosis::mismatch(number, &self.calls_by_worker())
    }

    /// Each member's rank in the whole run, in rising order, and its call if it has come.
    fn calls_by_worker(&self) -> Vec<(usize, Option<&Signature>)> {
        let first = |call: &CallId| (*call != CallId::NONE).then_some(&self.signatures[0].1);
        let members = self.world.members().map(|member| member.index());
        let mut calls = Vec::from_iter(members.zip(self.calls.iter().map(first)));
        self.signatures.iter().for_each(|(rank, call)| calls[*rank].1 = Some(call));
        calls.sort_unstable_by_key(|call| call.0);
        calls
    }
}
