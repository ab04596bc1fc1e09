//! All that the workers of a simulated run submit, in order, for comparing it with another run.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::payload::{Data, Packet};
use crate::protocol::{Contribution, Operation, Query, Signature};
use crate::settings::Nanos;

/// The workers of a run share one.
pub(crate) type Journal = Arc<Mutex<Vec<JournalEntry>>>;

#[derive(Debug)]
pub(crate) struct JournalEntry {
    pub rank: usize,
    /// That of the call's id.
    pub number: u64,
    pub at: Nanos,
    pub call: Signature,
    /// A hash of all that the signature does not show.
    pub digest: u64,
}

impl JournalEntry {
    /// Whether one worker has made both calls in the same way, whatever their data.
    pub fn is_like(&self, other: &JournalEntry) -> bool {
        self.rank == other.rank && self.call == other.call
    }
}

pub(super) fn digest(operation: &Operation<'_>) -> u64 {
    let hasher = &mut DefaultHasher::new();
    match operation {
        Operation::Collective(_, contribution) => hash_contribution(contribution, hasher),
        Operation::Add { delta, rate, .. } => {
            (rate.to_bits(), delta.rows(), delta.data().map(Data::bytes)).hash(hasher);
        }
        Operation::Read { query: Query::Rows(rows), .. } => rows.hash(hasher),
        Operation::Read { query: Query::Select(columns), .. } => columns.hash(hasher),
        Operation::Send { message, .. } => hash_packet(&message.packet, hasher),
        Operation::Receive(receive) => receive.deadline.hash(hasher),
        Operation::Work { cost: time, .. } | Operation::Sleep(time) => time.hash(hasher),
        Operation::Read { .. }
        | Operation::LoadAlone(_)
        | Operation::Peek { .. }
        | Operation::Flush { .. }
        | Operation::Finish { .. } => {}
    }
    hasher.finish()
}

fn hash_contribution(contribution: &Contribution, hasher: &mut DefaultHasher) {
    match contribution {
        Contribution::Buffer(data) => data.bytes().hash(hasher),
        Contribution::Part(_) | Contribution::Parts(_) => {
            for part in contribution.clone().into_parts(1) {
                hash_packet(&part, hasher);
            }
        }
        Contribution::Choice { color, .. } => color.hash(hasher),
        Contribution::Table { init, .. } => init.as_ref().map(Data::bytes).hash(hasher),
        Contribution::State(state) => {
            (state.global.bytes(), state.local.bytes()).hash(hasher);
            for tensor in &state.tensors {
                (&tensor.name, &tensor.shape, tensor.piece().data().bytes()).hash(hasher);
            }
        }
        Contribution::Nothing | Contribution::Clocks(_) | Contribution::Withheld(_) => {}
    }
}

fn hash_packet(packet: &Packet, hasher: &mut DefaultHasher) {
    match packet {
        Packet::One(form, data) => (form.to_string(), data.bytes()).hash(hasher),
        compound => {
            compound.parts().len().hash(hasher);
            for part in compound.parts() {
                hash_packet(part, hasher);
            }
        }
    }
}
