//! Turns a checkpoint into a manifest and tensors, without copying a table.

use std::cmp::Reverse;

use super::container::{OWN_NAMES, Tensor};
use super::manifest::{
    self as stored, BLOBS, Blob, KEYS, MANIFEST, Manifest, STATES, STEPS, TABLES, VALUES,
    tensor_name,
};
use crate::number::Dtype;
use crate::payload::{Data, Form, Packet, Piece, value};
use crate::protocol::{
    self, Checkpoint, Delta, PeerMessage, PendingAdd, StoredTable, StoredWorker, World, WorldId,
};
use crate::settings::{Consistency, Rule};

/// Whether the file needs this name for itself, so that a trainer's tensor cannot have it.
pub(crate) fn is_reserved(name: &str) -> bool {
    OWN_NAMES.contains(&name) || [BLOBS, MANIFEST].contains(&name) || name.starts_with(TABLES)
}

pub(super) fn tensors(checkpoint: &Checkpoint) -> Vec<Tensor> {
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
    let bytes = |name: &str, size, parts| Tensor {
        name: name.to_owned(),
        dtype: Dtype::U8,
        shape: vec![size],
        parts,
    };
    let tables =
        checkpoint.tables.iter().enumerate().flat_map(|(index, table)| table_tensors(index, table));
    let own = checkpoint.tensors.iter().map(|tensor| Tensor {
        name: tensor.name.to_string(),
        dtype: tensor.dtype(),
        shape: tensor.shape.to_vec(),
        parts: tensor.pieces.iter().map(|(_, piece)| piece.clone()).collect(),
    });
    let mut tensors = Vec::from_iter(own.chain(tables).chain([
        bytes(BLOBS, blobs.size, blobs.parts),
        bytes(MANIFEST, manifest.size(), vec![manifest.into()]),
    ]));
    // The format allows no gaps. With the widest elements first, every tensor is aligned without any.
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size()));
    tensors
}

pub(super) fn entry(tensor: &protocol::Tensor) -> stored::Tensor {
    stored::Tensor {
        name: tensor.name.to_string(),
        dtype: tensor.dtype().to_string(),
        shape: tensor.shape.to_vec(),
        divided: tensor.is_divided,
    }
}

fn table_tensors(index: usize, table: &StoredTable) -> impl Iterator<Item = Tensor> {
    let (spec, rows) = (&table.spec, stored_rows(table));
    let tensor = move |part: &str, parts: Vec<Piece>| Tensor {
        name: tensor_name(index, &spec.name, part),
        dtype: parts[0].dtype(),
        shape: if [STEPS, KEYS].contains(&part) { vec![rows] } else { vec![rows, spec.columns] },
        parts,
    };
    let values = tensor(VALUES, table.parts.iter().map(|rows| rows.values.clone()).collect());
    let in_use = (0..STATES.len())
        .filter(|&state| table.parts.iter().any(|rows| rows.state[state].len() > 0));
    let keys = spec
        .has_keys
        .then(|| tensor(KEYS, table.parts.iter().map(|rows| rows.keys.clone()).collect()));
    let states = in_use.map(move |state| {
        tensor(STATES[state], table.parts.iter().map(|rows| rows.state[state].clone()).collect())
    });
    [values].into_iter().chain(keys).chain(states)
}

fn stored_rows(table: &StoredTable) -> usize {
    table.spec.rows + table.parts.iter().map(|rows| rows.keys.len()).sum::<usize>()
}

fn world_id(id: WorldId) -> stored::WorldId {
    (id.leader, id.split)
}

fn split_world(world: &World) -> Option<stored::World> {
    let members = || world.members().map(|member| member.index()).collect();
    (world.id != WorldId::WHOLE)
        .then(|| stored::World { id: world_id(world.id), members: members() })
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

    fn worker(&mut self, worker: &StoredWorker) -> stored::Worker {
        let local = self.add(&worker.local);
        let message =
            |PeerMessage { world, from, tag, packet, .. }: &PeerMessage| stored::Message {
                world: world_id(*world),
                from: *from,
                tag: *tag,
                payload: self.payload(packet),
            };
        stored::Worker { local, messages: worker.messages.iter().map(message).collect() }
    }

    fn payload(&mut self, packet: &Packet) -> stored::Payload {
        match packet {
            Packet::One(Form::Cells(_, shape), data) => {
                stored::Payload::Array { shape: shape.to_vec(), cells: self.add(data) }
            }
            Packet::One(Form::Value(_), data) => stored::Payload::Value(self.add(data)),
            Packet::One(_, data) => stored::Payload::Vec(self.add(data)),
            Packet::Pair(pair) => {
                stored::Payload::Pair(Box::new(pair.each_ref().map(|half| self.payload(half))))
            }
            Packet::Triple(parts) => {
                stored::Payload::Triple(Box::new(parts.each_ref().map(|part| self.payload(part))))
            }
            Packet::Option(Some(inner)) => stored::Payload::Some(Box::new(self.payload(inner))),
            Packet::Option(None) | Packet::Note(_) => stored::Payload::None,
        }
    }

    fn table(&mut self, table: &StoredTable) -> stored::Table {
        let spec = &table.spec;
        // All adds have arrived, so every shard has its part of the same ones.
        let add = |(index, &PendingAdd { round, rank, rate, .. }): (usize, _)| {
            let whole = Delta::join(table.parts.iter().map(|rows| &rows.pending[index].delta));
            stored::Add { round, rank, rate, delta: self.delta(&whole) }
        };
        stored::Table {
            world: world_id(table.world),
            name: spec.name.to_string(),
            dtype: spec.dtype.to_string(),
            keyed: spec.has_keys,
            rows: stored_rows(table),
            columns: spec.columns,
            shards: spec.shards,
            consistency: match spec.consistency {
                Consistency::Async => stored::Consistency::Async,
                Consistency::Bsp => stored::Consistency::Bsp,
                Consistency::Ssp(slack) => stored::Consistency::Ssp(slack),
            },
            updater: match spec.updater.rule {
                Rule::Add => stored::Updater::Add,
                Rule::Sgd => stored::Updater::Sgd,
                Rule::Momentum(momentum) => stored::Updater::Momentum(momentum),
                Rule::Adagrad => stored::Updater::Adagrad,
                Rule::Adam => stored::Updater::Adam,
                Rule::AdamW(decay) => stored::Updater::Adamw(decay),
                Rule::Ftrl { beta, l1, l2 } => stored::Updater::Ftrl { beta, l1, l2 },
            },
            rate: spec.updater.rate,
            clocks: table.clocks.iter().map(|clock| (clock.adds, clock.is_finished)).collect(),
            pending: table.parts[0].pending.iter().enumerate().map(add).collect(),
        }
    }

    fn delta(&mut self, delta: &Delta) -> stored::Delta {
        match delta {
            Delta::Nothing => stored::Delta::Nothing,
            Delta::Whole(data) => stored::Delta::Whole(self.add(data)),
            Delta::Rows(rows, data) => {
                stored::Delta::Rows { rows: rows.to_vec(), cells: self.add(data) }
            }
            Delta::EveryRow(data) => stored::Delta::EveryRow(self.add(data)),
            Delta::EveryColumn(data) => stored::Delta::EveryColumn(self.add(data)),
        }
    }
}
