//! Turns a checkpoint into a manifest and tensors, without copying a table.

use std::cmp::Reverse;

use super::container::{FileTensor, OWN_NAMES};
use super::manifest::*;
use crate::payload::{Data, Form, Packet, Piece, value};
use crate::protocol::{
    Checkpoint, Delta, PeerMessage, PendingAdd, RowsSnapshot, StoredTable, StoredWorker, Tensor,
    World, WorldId,
};

/// Whether the file needs this name for itself, so that a trainer's tensor cannot have it.
pub(crate) fn is_reserved(name: &str) -> bool {
    OWN_NAMES.contains(&name) || [BLOBS, MANIFEST].contains(&name) || name.starts_with(TABLES)
}

pub(super) fn tensors(checkpoint: &Checkpoint) -> Vec<FileTensor> {
    let mut blobs = Blobs::default();
    let manifest = Manifest {
        version: checkpoint.version,
        global: blobs.add(&checkpoint.global),
        workers: checkpoint.workers.iter().map(|worker| blobs.worker(worker)).collect(),
        worlds: checkpoint.worlds.iter().filter_map(split_world).collect(),
        tables: checkpoint.tables.iter().map(|table| blobs.table(table)).collect(),
        tensors: checkpoint.tensors.iter().map(entry).collect(),
    };
    let manifest = value::encode(&manifest).expect("plain data serialises");
    let mut tensors = Vec::new();
    for tensor in checkpoint.tensors.iter() {
        let parts = tensor.pieces.iter().map(|(_, piece)| piece.clone()).collect();
        tensors.push(FileTensor::new(&tensor.name, &tensor.shape, parts));
    }
    for (index, table) in checkpoint.tables.iter().enumerate() {
        tensors.extend(table_tensors(index, table));
    }
    tensors.push(FileTensor::bytes(BLOBS, blobs.parts));
    tensors.push(FileTensor::bytes(MANIFEST, vec![manifest.into()]));
    // The format allows no gaps. With the widest elements first, every tensor is aligned without any.
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size()));
    tensors
}

pub(super) fn entry(tensor: &Tensor) -> TensorEntry {
    TensorEntry {
        name: tensor.name.to_string(),
        dtype: tensor.dtype().to_string(),
        shape: tensor.shape.to_vec(),
        divided: tensor.is_divided,
    }
}

fn table_tensors(index: usize, table: &StoredTable) -> Vec<FileTensor> {
    let shape = [stored_rows(table), table.spec.columns];
    let tensor = |part: &str, piece: &dyn Fn(&RowsSnapshot) -> &Piece| {
        let name = tensor_name(index, &table.spec.name, part);
        let shape = if [STEPS, KEYS].contains(&part) { &shape[..1] } else { &shape };
        FileTensor::new(&name, shape, table.parts.iter().map(piece).cloned().collect())
    };
    let mut tensors = vec![tensor(VALUES, &|rows| &rows.values)];
    if table.spec.has_keys {
        tensors.push(tensor(KEYS, &|rows| &rows.keys));
    }
    for (state, part) in STATES.into_iter().enumerate() {
        if table.parts.iter().any(|rows| rows.state[state].len() > 0) {
            tensors.push(tensor(part, &|rows| &rows.state[state]));
        }
    }
    tensors
}

fn stored_rows(table: &StoredTable) -> usize {
    table.spec.rows + table.parts.iter().map(|rows| rows.keys.len()).sum::<usize>()
}

fn world_id(id: WorldId) -> WorldKey {
    (id.leader, id.split)
}

fn split_world(world: &World) -> Option<WorldEntry> {
    let members = || world.members().map(|member| member.index()).collect();
    (world.id != WorldId::WHOLE).then(|| WorldEntry { id: world_id(world.id), members: members() })
}

/// All the data that is not a table's own, one piece after the other.
#[derive(Default)]
struct Blobs {
    parts: Vec<Piece>,
    size: usize,
}

impl Blobs {
    fn add(&mut self, data: &Data) -> Blob {
        let start = self.size;
        self.size += data.size();
        self.parts.push(data.clone().into());
        Blob { dtype: data.dtype().to_string(), start, end: self.size }
    }

    fn worker(&mut self, worker: &StoredWorker) -> WorkerEntry {
        let local = self.add(&worker.local);
        let mut messages = Vec::new();
        for &PeerMessage { world, from, tag, ref packet, .. } in &worker.messages {
            let payload = self.payload(packet);
            messages.push(MessageEntry { world: world_id(world), from, tag, payload });
        }
        WorkerEntry { local, messages }
    }

    fn payload(&mut self, packet: &Packet) -> PayloadEntry {
        match packet {
            Packet::One(Form::Cells(_, shape), data) => {
                PayloadEntry::Array { shape: shape.to_vec(), cells: self.add(data) }
            }
            Packet::One(Form::Value(_), data) => PayloadEntry::Value(self.add(data)),
            Packet::One(_, data) => PayloadEntry::Vec(self.add(data)),
            Packet::Pair(pair) => PayloadEntry::Pair(self.payloads(pair)),
            Packet::Triple(parts) => PayloadEntry::Triple(self.payloads(parts)),
            Packet::Option(Some(inner)) => PayloadEntry::Some(Box::new(self.payload(inner))),
            Packet::Option(None) | Packet::Note(_) => PayloadEntry::None,
        }
    }

    fn payloads<const N: usize>(&mut self, packets: &[Packet; N]) -> Box<[PayloadEntry; N]> {
        Box::new(packets.each_ref().map(|packet| self.payload(packet)))
    }

    fn table(&mut self, table: &StoredTable) -> TableEntry {
        let spec = &table.spec;
        // All adds have arrived, so every shard has its part of the same ones.
        let add = |(index, &PendingAdd { round, rank, rate, .. }): (usize, _)| {
            let whole = Delta::join(table.parts.iter().map(|rows| &rows.pending[index].delta));
            AddEntry { round, rank, rate, delta: self.delta(&whole) }
        };
        TableEntry {
            world: world_id(table.world),
            name: spec.name.to_string(),
            dtype: spec.dtype.to_string(),
            keyed: spec.has_keys,
            rows: stored_rows(table),
            columns: spec.columns,
            shards: spec.shards,
            consistency: spec.consistency,
            updater: spec.updater.rule,
            rate: spec.updater.rate,
            clocks: table.clocks.iter().map(|clock| (clock.adds, clock.is_finished)).collect(),
            pending: table.parts[0].pending.iter().enumerate().map(add).collect(),
        }
    }

    fn delta(&mut self, delta: &Delta) -> DeltaEntry {
        match delta {
            Delta::Nothing => DeltaEntry::Nothing,
            Delta::Whole(data) => DeltaEntry::Whole(self.add(data)),
            Delta::Rows(rows, data) => {
                DeltaEntry::Rows { rows: rows.to_vec(), cells: self.add(data) }
            }
            Delta::EveryRow(data) => DeltaEntry::EveryRow(self.add(data)),
            Delta::EveryColumn(data) => DeltaEntry::EveryColumn(self.add(data)),
        }
    }
}
