//! The reply that a member gives itself at the end of a collective. It is what the coordinator would
//! have sent (`coordinator/outcome.rs`).

use std::sync::Arc;

use crate::payload::{Bundle, Data, Gathered, Packet};
use crate::protocol::{CallId, Reply, ToWorker};
use crate::settings::{Scale, share};

/// Who gets what of a reduction.
#[derive(Clone, Copy)]
pub(super) enum Receivers {
    All,
    Root(usize),
    EachItsShare,
}

impl Receivers {
    pub fn wants_whole(self, rank: usize) -> bool {
        match self {
            Receivers::All => true,
            Receivers::Root(root) => rank == root,
            Receivers::EachItsShare => false,
        }
    }
}

/// The kind of reply in which a call expects its parts.
#[derive(Clone, Copy)]
pub(super) enum Packing {
    Gathered,
    Bundle,
}

/// What is needed of a member's call once all have agreed.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    pub call: CallId,
    pub rank: usize,
    pub members: usize,
    pub scale: Scale,
}

impl Ending {
    /// A reply that counts as no payload.
    pub fn with(self, reply: Reply) -> ToWorker {
        self.counted(reply, 0)
    }

    fn counted(self, reply: Reply, bytes: u64) -> ToWorker {
        ToWorker::Reply { call: self.call, reply, bytes }
    }

    /// `whole` holds the result, at least in the part that this member gets.
    pub fn of_reduction(self, whole: Data, receivers: Receivers) -> ToWorker {
        let size = whole.size();
        match receivers {
            Receivers::EachItsShare => {
                let own = whole.slice(share(whole.len(), self.members, self.rank));
                let bytes = self.scale.of(own.size());
                self.counted(Reply::Data(own), bytes)
            }
            _ if receivers.wants_whole(self.rank) => {
                self.counted(Reply::Data(whole), self.scale.of(size))
            }
            _ => self.with(Reply::Done),
        }
    }

    pub fn of_broadcast(self, data: Data, root: usize) -> ToWorker {
        let bytes = if self.rank == root { 0 } else { self.scale.of(data.size()) };
        self.counted(Reply::Data(data), bytes)
    }

    /// `parts` is in the order of their senders.
    pub fn of_parts(self, parts: Vec<Packet>, packing: Packing) -> ToWorker {
        let bytes = self.scale.of_packets(&parts);
        let reply = match packing {
            Packing::Gathered => Reply::Gathered(Arc::new(Gathered::new(parts))),
            Packing::Bundle => Reply::Bundle(Bundle::from_iter(parts)),
        };
        self.counted(reply, bytes)
    }
}
