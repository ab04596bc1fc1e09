//! Turns a file's tensors back into a checkpoint.
//!
//! Every size, index and count in the manifest is checked before it is used, here or by an actor.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::container::{CheckpointFile, Unusable};
use super::encode::is_reserved;
use super::manifest::*;
use crate::number::{Dtype, mix, with_dtype};
use crate::payload::{Data, Form, Packet, Piece, Shape};
use crate::protocol::{
    Checkpoint, Clock, Delta, PeerMessage, PendingAdd, RowsSnapshot, Site, StoredTable,
    StoredWorker, Tensor, WorkerId, World, WorldId,
};
use crate::settings::{Consistency, TableSpec, Updater};

type Decoded<T> = Result<T, Unusable>;

/// This is far deeper than any trainer nests pairs, and shallow enough for any stack.
const DEEPEST: usize = 128;
/// No run counts this far, and a count below it can go on without overflow.
const HIGHEST_COUNT: u64 = u64::MAX / 2;

/// Reads a checkpoint. With `leaves_in_file`, its tables and tensors stay in the file until they are
/// fetched.
pub(super) fn checkpoint(file: &CheckpointFile, leaves_in_file: bool) -> Decoded<Checkpoint> {
    let bytes = |name| {
        file.tensor(name, Dtype::U8).ok_or_else(|| Unusable::damaged(format!("it has no {name}")))
    };
    let manifest = bytes(MANIFEST)?.fetch()?;
    let mut parser = rmp_serde::Deserializer::from_read_ref(manifest.bytes());
    parser.set_max_depth(DEEPEST);
    let manifest = Manifest::deserialize(&mut parser)
        .map_err(|error| Unusable::damaged(format!("its manifest does not parse: {error}")))?;
    let workers = manifest.workers.len();
    let mut worlds = vec![World::whole(workers)];
    for WorldEntry { id, members } in manifest.worlds {
        require(members.iter().all(|&member| member < workers), "a world's member")?;
        let members = Vec::from_iter(members.into_iter().map(WorkerId::new));
        worlds.push(World::new(world_id(id), &members));
    }
    let blobs = bytes(BLOBS)?;
    let unread = Cell::new(blobs.len());
    let decoder = Decoder { file, leaves_in_file, blobs, unread, worlds: &worlds };
    require((1..HIGHEST_COUNT).contains(&manifest.version), "the version")?;
    let mut names = BTreeSet::new();
    let are_distinct = manifest.tables.iter().all(|table| names.insert((table.world, &table.name)));
    require(are_distinct, "a table's name")?;
    require(manifest.tensors.is_sorted_by(|a, b| a.name < b.name), "a tensor's name")?;
    let own = |entry| {
        let mut tensor = tensor(file, entry)?;
        tensor.pieces[0].1 = decoder.keep(tensor.piece())?;
        Ok(tensor)
    };
    let workers = manifest.workers.iter().map(|worker| decoder.worker(worker));
    let tables = manifest.tables.iter().enumerate().map(|(at, table)| decoder.table(at, table));
    Ok(Checkpoint {
        tensors: manifest.tensors.iter().map(own).collect::<Decoded<_>>()?,
        version: manifest.version,
        global: decoder.blob(&manifest.global)?,
        workers: workers.collect::<Decoded<_>>()?,
        tables: tables.collect::<Decoded<_>>()?,
        worlds,
    })
}

/// A trainer's tensor, left in the file.
pub(super) fn tensor(file: &CheckpointFile, entry: &TensorEntry) -> Decoded<Tensor> {
    let TensorEntry { name, shape, divided, .. } = entry;
    let piece = file.tensor(name, dtype(&entry.dtype)?).filter(|piece| {
        !is_reserved(name) && is_shape_of(shape, piece.len()) && (!divided || shape.len() == 1)
    });
    let piece = piece.ok_or_else(|| misfit(&format!("the tensor {name:?}")))?;
    Ok(Tensor::new(name.as_str().into(), Shape::from_slice(shape), *divided, piece))
}

/// Whether an array of `len` elements can have this shape.
fn is_shape_of(shape: &[usize], len: usize) -> bool {
    // ndarray bounds the product of the axes that are not empty.
    let bound =
        shape.iter().try_fold(1isize, |cells, &len| cells.checked_mul(len.max(1).try_into().ok()?));
    bound.is_some() && shape.iter().product::<usize>() == len
}

fn require(holds: bool, what: &str) -> Decoded<()> {
    if holds { Ok(()) } else { Err(misfit(what)) }
}

fn misfit(what: &str) -> Unusable {
    Unusable::damaged(format!("{what} does not fit the rest of it"))
}

fn world_id((leader, split): WorldKey) -> WorldId {
    WorldId { leader, split }
}

fn dtype(name: &str) -> Decoded<Dtype> {
    Dtype::named(name).ok_or_else(|| Unusable::damaged(format!("{name:?} is not an element type")))
}

struct Decoder<'a> {
    file: &'a CheckpointFile,
    leaves_in_file: bool,
    blobs: Piece,
    /// The bytes that further blobs may take, so that ones that overlap cannot multiply the file.
    unread: Cell<usize>,
    worlds: &'a [World],
}

impl Decoder<'_> {
    fn keep(&self, piece: &Piece) -> Decoded<Piece> {
        Ok(if self.leaves_in_file { piece.clone() } else { piece.fetch()?.into() })
    }

    fn blob(&self, blob: &Blob) -> Decoded<Data> {
        let &Blob { start, end, .. } = blob;
        let fits = start <= end && end <= self.blobs.len() && end - start <= self.unread.get();
        require(fits, "a blob's range")?;
        self.unread.update(|unread| unread - (end - start));
        let piece = self.blobs.slice(start..end).cast(dtype(&blob.dtype)?);
        Ok(piece.ok_or_else(|| misfit("a blob's range"))?.fetch()?)
    }

    fn world(&self, id: WorldKey) -> Decoded<&World> {
        let index = self.worlds.binary_search_by_key(&world_id(id), |world| world.id);
        Ok(&self.worlds[index.map_err(|_| Unusable::damaged(format!("it has no world {id:?}")))?])
    }

    fn worker(&self, worker: &WorkerEntry) -> Decoded<StoredWorker> {
        let mut messages = Vec::new();
        for &MessageEntry { world, from, tag, ref payload } in &worker.messages {
            require(from < self.world(world)?.size(), "a message's sender")?;
            let world = world_id(world);
            let packet = self.packet(payload)?;
            let site = Site::earlier_run();
            messages.push(PeerMessage { world, from, tag, packet, site, labels: None });
        }
        Ok(StoredWorker { local: self.blob(&worker.local)?, messages })
    }

    fn packet(&self, payload: &PayloadEntry) -> Decoded<Packet> {
        Ok(match payload {
            PayloadEntry::Array { shape, cells } => {
                let data = self.blob(cells)?;
                require(is_shape_of(shape, data.len()), "a message's shape")?;
                Packet::One(Form::Cells(data.dtype(), Shape::from_slice(shape)), data)
            }
            PayloadEntry::Vec(cells) => {
                self.blob(cells).map(|data| Packet::One(Form::Vector(data.dtype()), data))?
            }
            PayloadEntry::Value(bytes) => Packet::One(Form::Value("".into()), self.blob(bytes)?),
            PayloadEntry::Pair(pair) => {
                Packet::Pair(Box::new([self.packet(&pair[0])?, self.packet(&pair[1])?]))
            }
            PayloadEntry::Triple(parts) => {
                let [a, b, c] = parts.each_ref().map(|part| self.packet(part));
                Packet::Triple(Box::new([a?, b?, c?]))
            }
            PayloadEntry::Some(inner) => Packet::Option(Some(Box::new(self.packet(inner)?))),
            PayloadEntry::None => Packet::Option(None),
        })
    }

    fn table(&self, index: usize, table: &TableEntry) -> Decoded<StoredTable> {
        let spec = spec(table)?;
        let clocks: Vec<_> =
            table.clocks.iter().map(|&(adds, is_finished)| Clock { adds, is_finished }).collect();
        let in_range = clocks.iter().all(|clock| clock.adds < HIGHEST_COUNT);
        let world = self.world(table.world)?;
        require(in_range && clocks.len() == world.size(), "a table's list of clocks")?;
        check_rounds(table, world)?;
        let tensor = |part, (dtype, len): (Dtype, usize)| {
            // A state that the table does not need has no tensor.
            let name = tensor_name(index, &table.name, part);
            let piece = self.file.tensor(&name, dtype);
            require(piece.as_ref().map_or(0, Piece::len) == len, &format!("the tensor {name:?}"))?;
            let empty = || with_dtype!(dtype, E => Data::from_slice::<E>(&[]));
            piece.map_or_else(|| Ok(empty().into()), |piece| self.keep(&piece))
        };
        // The coordinator looks into the keys, to find each shard's rows.
        let keys = tensor(KEYS, (Dtype::U64, table.rows - spec.rows))?.fetch()?;
        require(keys.cells().is_sorted_by(|&a, &b| mix(a) < mix(b)), "the order of the keys")?;
        let sizes = spec.state_sizes(table.rows);
        let [a, b, c, d] = std::array::from_fn(|state| tensor(STATES[state], sizes[state]));
        let pending = table.pending.iter().map(|add| self.add(add, &spec));
        let rows = RowsSnapshot {
            keys: keys.into(),
            values: tensor(VALUES, (spec.dtype, table.rows * spec.columns))?,
            state: [a?, b?, c?, d?],
            pending: pending.collect::<Decoded<_>>()?,
        };
        for steps in rows.state[3].chunks() {
            let in_range = steps.fetch()?.cells::<u64>().iter().all(|&count| count < HIGHEST_COUNT);
            require(in_range, "a step count")?;
        }
        Ok(StoredTable { world: world_id(table.world), spec, clocks, parts: vec![rows] })
    }

    fn add(&self, add: &AddEntry, spec: &TableSpec) -> Decoded<PendingAdd> {
        let cells = |blob, rows: usize, columns| {
            let data = self.blob(blob)?;
            let fits = data.dtype() == spec.dtype && rows.checked_mul(columns) == Some(data.len());
            require(fits, "an add's type or size").map(|()| data)
        };
        let is_by_rows = matches!(add.delta, DeltaEntry::Nothing | DeltaEntry::Rows { .. });
        require(is_by_rows || !spec.has_keys, "an add to a key table")?;
        let delta = match &add.delta {
            DeltaEntry::Nothing => Delta::Nothing,
            DeltaEntry::Whole(blob) => Delta::Whole(cells(blob, spec.rows, spec.columns)?),
            DeltaEntry::EveryRow(blob) => Delta::EveryRow(cells(blob, 1, spec.columns)?),
            DeltaEntry::EveryColumn(blob) => Delta::EveryColumn(cells(blob, spec.rows, 1)?),
            DeltaEntry::Rows { rows, cells: blob } => {
                require(spec.has_keys || rows.iter().all(|&row| row < spec.rows), "an add's row")?;
                Delta::Rows(rows[..].into(), cells(blob, rows.len(), spec.columns)?)
            }
        };
        Ok(PendingAdd { round: add.round, rank: add.rank, rate: add.rate, delta })
    }
}

/// Shards rely on at most one add in a round from each member, and on none beyond its clock.
fn check_rounds(table: &TableEntry, world: &World) -> Decoded<()> {
    if table.pending.is_empty() {
        return Ok(());
    }
    let clock = |(rank, &(adds, _))| (world.member(rank).index(), adds);
    let adds: BTreeMap<_, _> = table.clocks.iter().enumerate().map(clock).collect();
    let was_made =
        |add: &AddEntry| adds.get(&add.rank).is_some_and(|&adds| (1..=adds).contains(&add.round));
    let fits = table.consistency == Consistency::Bsp
        && table.pending.is_sorted_by(|a, b| (a.round, a.rank) < (b.round, b.rank))
        && table.pending.iter().all(was_made);
    require(fits, "an unfinished round")
}

fn spec(table: &TableEntry) -> Decoded<TableSpec> {
    let spec = TableSpec {
        name: table.name.as_str().into(),
        dtype: dtype(&table.dtype)?,
        has_keys: table.keyed,
        rows: table.rows,
        uniform: None,
        columns: table.columns,
        consistency: table.consistency,
        shards: table.shards,
        updater: Updater { rule: table.updater, rate: table.rate },
    };
    spec.check().map_err(|error| Unusable::damaged(format!("table {:?}: {error}", table.name)))?;
    Ok(TableSpec { rows: if table.keyed { 0 } else { table.rows }, ..spec })
}
