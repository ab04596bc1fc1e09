//! What each member of a collective gets back, once all have come and agree.

use crate::kernels::fold::fold;
use crate::kernels::memory;
use crate::number::{Op, with_dtype};
use crate::payload::Data;
use crate::protocol::{Detail, Movement, Part, Pattern, Reply, Signature, Verb};

pub(super) struct Outcome {
    pub movement: Movement,
    /// In rank order: each member's reply, and the payload that it counts as received.
    pub replies: Vec<(Reply, u64)>,
}

impl Outcome {
    /// The same reply for all, at the cost of a meeting.
    pub fn meeting(members: usize, reply: Reply) -> Outcome {
        let movement = Movement { pattern: Pattern::Meeting, bytes: 0 };
        Outcome { movement, replies: vec![(reply, 0); members] }
    }

    /// Works out the collective `call` from the members' `parts`, which are in rank order.
    pub fn of(call: &Signature, mut parts: Vec<Part>) -> Outcome {
        match (call.verb, &call.detail) {
            (Verb::Barrier, _) => Outcome::meeting(parts.len(), Reply::Done),
            (Verb::Allreduce, &Detail::Op(op)) => allreduce(buffers(parts), op),
            (Verb::Broadcast, &Detail::Root(root)) => broadcast(buffers(parts), root),
            (Verb::BroadcastValue, &Detail::Root(root)) => {
                let value = parts.swap_remove(root).into_data();
                from_root(vec![value; parts.len() + 1], root)
            }
            _ => unreachable!("{call} is not a collective"),
        }
    }
}

fn buffers(parts: Vec<Part>) -> Vec<Data> {
    parts.into_iter().map(Part::into_data).collect()
}

/// Every member gets its own buffer back, with the result in it.
fn allreduce(mut buffers: Vec<Data>, op: Op) -> Outcome {
    let (bytes, copies) = (buffers[0].size() as u64, buffers.len());
    with_dtype!(buffers[0].dtype(), E => {
        fold(buffers.iter_mut().map(Data::cells_mut::<E>).collect(), op, copies);
    });
    let replies = buffers.into_iter().map(|buffer| (Reply::Data(buffer), bytes)).collect();
    Outcome { movement: Movement { pattern: Pattern::Allreduce, bytes }, replies }
}

fn broadcast(mut buffers: Vec<Data>, root: usize) -> Outcome {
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
    from_root(buffers, root)
}

fn from_root(buffers: Vec<Data>, root: usize) -> Outcome {
    let bytes = buffers[root].size() as u64;
    let reply = |(rank, buffer)| (Reply::Data(buffer), if rank == root { 0 } else { bytes });
    let replies = buffers.into_iter().enumerate().map(reply).collect();
    Outcome { movement: Movement { pattern: Pattern::Broadcast, bytes }, replies }
}
