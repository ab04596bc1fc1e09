//! Checkpoints on disk. `docs/checkpoint-format.md` describes the files.

mod container;
mod decode;
mod encode;
mod folder;
mod manifest;

pub(crate) use folder::Folder;

use crate::payload::Data;
use crate::protocol::{Clock, Letter, RowsSnapshot, World, WorldId};
use crate::settings::TableSpec;

/// All that a run needs to go on from a checkpoint.
#[derive(Debug)]
pub(crate) struct Checkpoint {
    pub version: u64,
    pub global: Data,
    /// In rank order.
    pub workers: Vec<StoredWorker>,
    /// In the order of their ids, so the whole world is first.
    pub worlds: Vec<World>,
    pub tables: Vec<StoredTable>,
}

#[derive(Debug)]
pub(crate) struct StoredWorker {
    pub local: Data,
    pub letters: Vec<Letter>,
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
