//! The state of a run at a checkpoint, as the actors hand it in and take it back.

use std::sync::Arc;

use super::ids::{TableId, WorldId};
use super::operation::{Delta, PeerMessage};
use super::rows::Clock;
use super::world::World;
use crate::number::Dtype;
use crate::payload::{Data, Form, Piece, Shape};
use crate::settings::{TableSpec, share};

/// All that a run needs to go on from a checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct Checkpoint {
    pub version: u64,
    pub global: Data,
    /// In rank order.
    pub workers: Vec<StoredWorker>,
    /// In the order of their ids, so the whole world is first.
    pub worlds: Vec<World>,
    pub tables: Vec<StoredTable>,
    /// In the order of their names.
    pub tensors: Arc<[Tensor]>,
}

impl Checkpoint {
    /// Whether writing it has to wait for other processes.
    pub fn has_pieces_away(&self) -> bool {
        let rows = self.tables.iter().flat_map(|table| &table.parts);
        let of_tables = rows.flat_map(|rows| rows.state.iter().chain([&rows.values, &rows.keys]));
        let of_tensors = self.tensors.iter().flat_map(|tensor| &tensor.pieces);
        of_tables.chain(of_tensors.map(|(_, piece)| piece)).any(Piece::is_away)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct StoredWorker {
    pub local: Data,
    pub messages: Vec<PeerMessage>,
}

#[derive(Clone, Debug)]
pub(crate) struct StoredTable {
    pub world: WorldId,
    pub spec: TableSpec,
    /// In the rank order of its world.
    pub clocks: Vec<Clock>,
    /// Its rows in order: shard by shard when it is written, and all in one when it has been read.
    pub parts: Vec<RowsSnapshot>,
}

/// A checkpoint as the storage gives it back.
#[derive(Debug)]
pub(crate) struct Loaded {
    pub checkpoint: Checkpoint,
    /// The name of its file, for messages.
    pub source: String,
}

/// A trainer's own part of a checkpoint.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Saved {
    pub version: u64,
    pub global: Data,
    /// `None` if other workers wrote it, and their local states differ.
    pub local: Option<Data>,
    /// Those of all who wrote it. They go to another process only for `load_checkpoint_all`.
    pub locals: Option<Arc<[Data]>>,
    pub tensors: SavedTensors,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum SavedTensors {
    /// The coordinator's own list, from which each worker in its process takes its shares.
    Whole(Arc<[Tensor]>),
    /// What this worker is to have: its shares under MPI, or nothing if it has not asked for tensors.
    Own(Vec<Tensor>),
}

/// What a worker actor holds that must outlive the process.
#[derive(Debug, Default)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct WorkerSnapshot {
    pub clocks: Vec<(TableId, Clock)>,
    /// In order of arrival. `None` leaves the worker's own as they are.
    pub messages: Option<Vec<PeerMessage>>,
}

/// A range of a table's rows, with all that goes with them.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct RowsSnapshot {
    /// In a key table, the key of each row, in the order of their hashes. Otherwise it is empty.
    pub keys: Piece,
    pub values: Piece,
    /// The master weights, the updater's two states and Adam's counts. Those not needed are empty.
    pub state: [Piece; 4],
    /// The adds of unfinished `Bsp` rounds, by round and then rank.
    pub pending: Vec<PendingAdd>,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct PendingAdd {
    pub round: u64,
    /// In the whole run.
    pub rank: usize,
    pub rate: f64,
    pub delta: Delta,
}

impl RowsSnapshot {
    /// The whole table's snapshot, from those of its shards in order.
    pub fn join(parts: &[RowsSnapshot]) -> RowsSnapshot {
        let joined = |piece: &dyn Fn(&RowsSnapshot) -> &Piece| Piece::join(parts.iter().map(piece));
        let whole = |(index, add): (usize, &PendingAdd)| PendingAdd {
            delta: Delta::join(parts.iter().map(|part| &part.pending[index].delta)),
            ..*add
        };
        RowsSnapshot {
            keys: joined(&|part| &part.keys),
            values: joined(&|part| &part.values),
            state: std::array::from_fn(|index| joined(&|part| &part.state[index])),
            pending: parts[0].pending.iter().enumerate().map(whole).collect(),
        }
    }

    /// The part of a whole table's snapshot that concerns one of its shards. Its keys must be here.
    pub fn part(&self, spec: &TableSpec, shard: usize) -> RowsSnapshot {
        let (width, shard_of, keys) =
            (spec.columns, spec.shard_of(), self.keys.data().cells::<u64>());
        let first_of = |shard| keys.partition_point(|&key| shard_of(key as usize) < shard);
        let rows =
            if spec.has_keys { first_of(shard)..first_of(shard + 1) } else { spec.rows_of(shard) };
        let cells = rows.start * width..rows.end * width;
        let ranges = [&cells, &cells, &cells, &rows];
        let cut = |index: usize| {
            let state = &self.state[index];
            state.slice(if state.len() == 0 { 0..0 } else { ranges[index].clone() })
        };
        let own = |add: &PendingAdd| PendingAdd { delta: add.delta.part(spec, shard), ..*add };
        RowsSnapshot {
            keys: self.keys.slice(if spec.has_keys { rows.clone() } else { 0..0 }),
            values: self.values.slice(cells.clone()),
            state: std::array::from_fn(cut),
            pending: self.pending.iter().map(own).collect(),
        }
    }
}

impl Delta {
    /// The part of a whole table's delta that concerns one of its shards.
    pub fn part(&self, spec: &TableSpec, shard: usize) -> Delta {
        let (rows, width, shard_of) = (spec.rows_of(shard), spec.columns, spec.shard_of());
        match self {
            Delta::Nothing | Delta::EveryRow(_) => self.clone(),
            Delta::Whole(data) => Delta::Whole(data.slice(rows.start * width..rows.end * width)),
            Delta::EveryColumn(data) => Delta::EveryColumn(data.slice(rows)),
            Delta::Rows(ids, data) => {
                let own: Vec<_> = (0..ids.len()).filter(|&at| shard_of(ids[at]) == shard).collect();
                let cells = data.gather_rows(width, 0, &own);
                Delta::Rows(own.iter().map(|&at| ids[at]).collect(), cells)
            }
        }
    }

    /// The delta that was split into these parts, which are in the order of the shards.
    pub fn join<'a>(parts: impl Iterator<Item = &'a Delta> + Clone) -> Delta {
        let data =
            || Data::join(&parts.clone().filter_map(Delta::data).cloned().collect::<Vec<_>>());
        match parts.clone().find(|part| part.data().is_some()) {
            None | Some(Delta::Nothing) => Delta::Nothing,
            Some(same @ Delta::EveryRow(_)) => same.clone(),
            Some(Delta::Whole(_)) => Delta::Whole(data()),
            Some(Delta::EveryColumn(_)) => Delta::EveryColumn(data()),
            Some(Delta::Rows(..)) => {
                Delta::Rows(parts.clone().flat_map(Delta::rows).copied().collect(), data())
            }
        }
    }
}

/// A worker's own tensor, or the whole that the coordinator makes of all workers'.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Tensor {
    pub name: Arc<str>,
    pub shape: Shape,
    /// Whether it is a vector of which each worker has a share. Otherwise each has all of it.
    pub is_divided: bool,
    /// The elements in order, in at least one piece, each with the number of elements before it.
    pub pieces: Vec<(usize, Piece)>,
    /// Under MPI, a checksum by which workers' tensors are compared without being moved.
    pub digest: Option<u32>,
}

impl Tensor {
    pub fn new(name: Arc<str>, shape: Shape, is_divided: bool, piece: Piece) -> Tensor {
        Tensor { name, shape, is_divided, pieces: vec![(0, piece)], digest: None }
    }

    /// The vector that has these pieces end to end.
    pub fn divided(name: Arc<str>, pieces: impl Iterator<Item = Piece>) -> Tensor {
        let mut len = 0;
        let pieces = Vec::from_iter(pieces.map(|piece| {
            len += piece.len();
            (len - piece.len(), piece)
        }));
        Tensor { name, shape: Shape::from_slice(&[len]), is_divided: true, pieces, digest: None }
    }

    /// All elements of a worker's own tensor.
    pub fn piece(&self) -> &Piece {
        &self.pieces[0].1
    }

    pub fn dtype(&self) -> Dtype {
        self.piece().dtype()
    }

    /// What all workers must agree on.
    pub fn form(&self) -> Form {
        if self.is_divided {
            Form::Vector(self.dtype())
        } else {
            Form::Cells(self.dtype(), self.shape.clone())
        }
    }

    /// What a load gives to `rank` of so many `workers`.
    pub fn for_worker(&self, rank: usize, workers: usize) -> Tensor {
        if !self.is_divided {
            return self.clone();
        }
        let own = share(self.shape[0], workers, rank);
        let first = self.pieces.partition_point(|(start, _)| *start <= own.start) - 1;
        let end = self.pieces.partition_point(|(start, _)| *start < own.end).max(first + 1);
        let overlap = |(start, piece): &(usize, Piece)| {
            piece.slice(own.start.saturating_sub(*start)..piece.len().min(own.end - start))
        };
        Tensor::divided(self.name.clone(), self.pieces[first..end].iter().map(overlap))
    }
}
