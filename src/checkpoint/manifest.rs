//! The manifest, which says what a checkpoint's arrays are.
//!
//! These types and [`Rule`] are the stored format, so changing one of the library's other types
//! cannot change it. For the public `Consistency`, a `remote` definition here says how it is stored.
//!
//! A field that format 1 lacks has `#[serde(default)]`, so that these types read both formats. It is
//! also left out when it is empty, so a checkpoint that does not use it stays byte for byte the same.

use serde::{Deserialize, Serialize};

use crate::settings::{Consistency, Rule};

pub(super) const MANIFEST: &str = "manifest";
/// The tensor of bytes that every [`Blob`] lies in.
pub(super) const BLOBS: &str = "blobs";
/// How the names of all tables' tensors begin.
pub(super) const TABLES: &str = "tables/";
/// The key of each row of a key table.
pub(super) const KEYS: &str = "keys";
pub(super) const VALUES: &str = "values";
/// The number of updater steps that each row has had. A table's other tensors have an element for
/// each cell.
pub(super) const STEPS: &str = "steps";
/// The tensors that hold the state of a table's updater, in the order of `RowsSnapshot::state`.
pub(super) const STATES: [&str; 4] = ["master", "first", "second", STEPS];

pub(super) fn tensor_name(table: usize, name: &str, part: &str) -> String {
    format!("{TABLES}{table}/{name}/{part}")
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub version: u64,
    pub global: Blob,
    pub workers: Vec<WorkerEntry>,
    /// The split worlds, in the order of their ids.
    pub worlds: Vec<WorldEntry>,
    pub tables: Vec<TableEntry>,
    /// The trainer's own tensors, in the order of their names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tensors: Vec<TensorEntry>,
}

/// One of the trainer's tensors. Its elements are in the file's tensor of the same name.
#[derive(Serialize, Deserialize)]
pub(super) struct TensorEntry {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<usize>,
    /// Whether it is a vector of which a load gives each worker its share.
    pub divided: bool,
}

/// An array of `dtype` elements, stored in the bytes `start..end` of the tensor [`BLOBS`].
#[derive(Serialize, Deserialize)]
pub(super) struct Blob {
    pub dtype: String,
    pub start: usize,
    pub end: usize,
}

/// Identifies a split world by its first member, and by which of that worker's splits made it.
/// (0, 0) is the whole world.
pub(super) type WorldKey = (u32, u32);

#[derive(Serialize, Deserialize)]
pub(super) struct WorldEntry {
    pub id: WorldKey,
    pub members: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct WorkerEntry {
    pub local: Blob,
    pub messages: Vec<MessageEntry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct MessageEntry {
    pub world: WorldKey,
    pub from: usize,
    pub tag: u32,
    pub payload: PayloadEntry,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum PayloadEntry {
    Array { shape: Vec<usize>, cells: Blob },
    Vec(Blob),
    Value(Blob),
    Pair(Box<[PayloadEntry; 2]>),
    Triple(Box<[PayloadEntry; 3]>),
    Some(Box<PayloadEntry>),
    None,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TableEntry {
    pub world: WorldKey,
    pub name: String,
    pub dtype: String,
    pub rows: usize,
    pub columns: usize,
    pub shards: usize,
    #[serde(with = "ConsistencyEntry")]
    pub consistency: Consistency,
    pub updater: Rule,
    pub rate: f64,
    /// Each member's number of adds, and whether it has finished.
    pub clocks: Vec<(u64, bool)>,
    pub pending: Vec<AddEntry>,
    /// Whether it is a key table, of which `rows` counts the stored keys.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keyed: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Consistency", rename_all = "lowercase")]
enum ConsistencyEntry {
    Async,
    Bsp,
    Ssp(u64),
}

#[derive(Serialize, Deserialize)]
pub(super) struct AddEntry {
    pub round: u64,
    pub rank: usize,
    pub rate: f64,
    pub delta: DeltaEntry,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum DeltaEntry {
    Nothing,
    Whole(Blob),
    Rows { rows: Vec<usize>, cells: Blob },
    EveryRow(Blob),
    EveryColumn(Blob),
}
