//! Who sends and who receives in one collective, and the reply that each member gets.

use std::sync::Arc;

use crate::payload::{Bundle, Data, Gathered};
use crate::protocol::{Combine, Receivers, Reply, Senders, Signature, Spec};
use crate::settings::{Scale, share};

/// A member's reply, and the bytes that it counts as.
pub(crate) type Received = (Reply, u64);

#[derive(Clone, Copy)]
pub(crate) struct Roles {
    pub spec: Spec,
    pub root: usize,
    pub members: usize,
    pub scale: Scale,
}

impl Roles {
    /// `scale` is the run's.
    #[inline]
    pub fn of(call: &Signature, members: usize, scale: Scale) -> Roles {
        let spec = call.verb.spec().expect("the call is a collective");
        Roles { spec, root: call.root(), members, scale: call.scale(scale) }
    }

    #[inline]
    pub fn sends(&self, rank: usize) -> bool {
        self.spec.senders == Senders::All || rank == self.root
    }

    #[cfg(feature = "mpi")]
    pub fn senders(&self) -> usize {
        match self.spec.senders {
            Senders::All => self.members,
            Senders::Root => 1,
        }
    }

    #[inline]
    pub fn receives(&self, rank: usize) -> bool {
        self.spec.receivers != Receivers::Root || rank == self.root
    }

    /// The reply to `rank`, where `whole` holds the result, at least in the part that it gets.
    #[inline(always)]
    pub fn hand_buffer(&self, rank: usize, whole: Data) -> Received {
        let own = match self.spec.receivers {
            Receivers::Root if rank != self.root => return (Reply::Done, 0),
            Receivers::All | Receivers::Root => whole,
            Receivers::EachItsShare => whole.slice(share(whole.len(), self.members, rank)),
        };
        let has_sent_it = self.spec.combine == Combine::Copy && rank == self.root;
        let bytes = if has_sent_it { 0 } else { self.scale.of(own.size()) };
        (Reply::Data(own), bytes)
    }

    /// The reply to a member that has got these parts, in the order of their senders.
    pub fn hand_parts(&self, parts: Bundle) -> Received {
        let bytes = self.scale.of_bundle(&parts);
        if self.spec.combine == Combine::Collect {
            let all = Gathered::new(parts.into_packets().collect());
            return (Reply::Gathered(Arc::new(all)), bytes);
        }
        (Reply::Bundle(parts), bytes)
    }
}
