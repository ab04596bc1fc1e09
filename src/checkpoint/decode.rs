//! Turns a file's tensors back into a checkpoint.
//!
//! Every size, index and count in the manifest is checked before it is used, here or by an actor.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::container::{Contents, Fault};
use super::encode::is_reserved;
use super::manifest::{
    self as stored, BLOBS, Blob, KEYS, MANIFEST, Manifest, STATES, VALUES, tensor_name,
};
use crate::number::{Dtype, mix};
use crate::payload::{Data, Form, Packet, Piece, Shape};
use crate::protocol::{
    Checkpoint, Clock, Delta, PeerMessage, PendingAdd, RowsSnapshot, Site, StoredTable,
    StoredWorker, Tensor, WorkerId, World, WorldId,
};
use crate::settings::{Consistency, Rule, TableSpec, Updater};

type Result<T> = std::result::Result<T, Fault>;

/// Far deeper than any trainer nests pairs, and shallow enough for any stack.
const DEEPEST: usize = 128;
/// No run counts this far, and a count below it can go on without overflow.
const HIGHEST_COUNT: u64 = u64::MAX / 2;

/// With `leaves_in_file`, the pieces of tables and tensors are away. All else is read.
pub(super) fn checkpoint(file: &Contents, leaves_in_file: bool) -> Result<Checkpoint> {
    let bytes = |name| {
        let piece = file.tensor(name, Dtype::U8);
        fetch(&piece.ok_or_else(|| Fault::damaged(format!("it has no {name}")))?)
    };
    let manifest = bytes(MANIFEST)?;
    let mut parser = rmp_serde::Deserializer::from_read_ref(manifest.bytes());
    parser.set_max_depth(DEEPEST);
    let manifest = Manifest::deserialize(&mut parser)
        .map_err(|error| Fault::damaged(format!("its manifest does not parse: {error}")))?;
    let workers = manifest.workers.len();
    let split = |world: stored::World| {
        require(world.members.iter().all(|&member| member < workers), "a world's member")?;
        let members = Vec::from_iter(world.members.into_iter().map(WorkerId::new));
        Ok(World::new(world_id(world.id), &members))
    };
    let splits = manifest.worlds.into_iter().map(split);
    let worlds: Vec<_> =
        [Ok(World::whole(workers))].into_iter().chain(splits).collect::<Result<_>>()?;
    let blobs = bytes(BLOBS)?;
    let blobs = blobs.bytes();
    let reader =
        Reader { file, leaves_in_file, blobs, unread: Cell::new(blobs.len()), worlds: &worlds };
    require((1..HIGHEST_COUNT).contains(&manifest.version), "the version")?;
    let mut names = BTreeSet::new();
    let are_distinct = manifest.tables.iter().all(|table| names.insert((table.world, &table.name)));
    require(are_distinct, "a table's name")?;
    require(manifest.tensors.is_sorted_by(|a, b| a.name < b.name), "a tensor's name")?;
    let own = |entry| {
        let mut tensor = tensor(file, entry)?;
        tensor.pieces[0].1 = reader.keep(tensor.piece())?;
        Ok(tensor)
    };
    Ok(Checkpoint {
        tensors: manifest.tensors.iter().map(own).collect::<Result<_>>()?,
        version: manifest.version,
        global: reader.blob(&manifest.global)?,
        workers: manifest
            .workers
            .iter()
            .map(|worker| reader.worker(worker))
            .collect::<Result<_>>()?,
        tables: manifest
            .tables
            .iter()
            .enumerate()
            .map(|(index, table)| reader.table(index, table))
            .collect::<Result<_>>()?,
        worlds,
    })
}

/// A trainer's tensor, left in the file.
pub(super) fn tensor(file: &Contents, entry: &stored::Tensor) -> Result<Tensor> {
    let stored::Tensor { name, shape, divided, .. } = entry;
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

fn fetch(piece: &Piece) -> Result<Data> {
    piece.fetch().map_err(Fault::unreadable)
}

fn require(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(misfit(what)) }
}

fn misfit(what: &str) -> Fault {
    Fault::damaged(format!("{what} does not fit the rest of it"))
}

fn world_id((leader, split): stored::WorldId) -> WorldId {
    WorldId { leader, split }
}

fn dtype(name: &str) -> Result<Dtype> {
    Dtype::named(name).ok_or_else(|| Fault::damaged(format!("{name:?} is not an element type")))
}

/// Copies whole elements. A lack of memory is no fault of the file's, so no older one stands in.
fn copy(dtype: Dtype, bytes: &[u8]) -> Result<Data> {
    let refused = || Fault::unreadable(format!("there is no memory for {} bytes", bytes.len()));
    Data::from_bytes(dtype, bytes).ok_or_else(refused)
}

struct Reader<'a> {
    file: &'a Contents,
    leaves_in_file: bool,
    blobs: &'a [u8],
    /// The bytes that further blobs may take, so that ones that overlap cannot multiply the file.
    unread: Cell<usize>,
    worlds: &'a [World],
}

impl Reader<'_> {
    fn keep(&self, piece: &Piece) -> Result<Piece> {
        if self.leaves_in_file { Ok(piece.clone()) } else { fetch(piece).map(Piece::Here) }
    }

    fn blob(&self, blob: &Blob) -> Result<Data> {
        let dtype = dtype(&blob.dtype)?;
        let bytes = self.blobs.get(blob.start..blob.end).filter(|bytes| {
            bytes.len() <= self.unread.get() && bytes.len().is_multiple_of(dtype.size())
        });
        let bytes = bytes.ok_or_else(|| misfit("a blob's range"))?;
        self.unread.update(|unread| unread - bytes.len());
        copy(dtype, bytes)
    }

    fn world(&self, id: stored::WorldId) -> Result<&World> {
        let index = self.worlds.binary_search_by_key(&world_id(id), |world| world.id);
        index
            .map(|index| &self.worlds[index])
            .map_err(|_| Fault::damaged(format!("it has no world {id:?}")))
    }

    fn worker(&self, worker: &stored::Worker) -> Result<StoredWorker> {
        let message = |&stored::Message { world, from, tag, ref payload }| {
            require(from < self.world(world)?.size(), "a message's sender")?;
            Ok(PeerMessage {
                world: world_id(world),
                from,
                tag,
                packet: self.packet(payload)?,
                site: Site::earlier_run(),
                labels: None,
            })
        };
        Ok(StoredWorker {
            local: self.blob(&worker.local)?,
            messages: worker.messages.iter().map(message).collect::<Result<_>>()?,
        })
    }

    fn packet(&self, payload: &stored::Payload) -> Result<Packet> {
        Ok(match payload {
            stored::Payload::Array { shape, cells } => {
                let data = self.blob(cells)?;
                require(is_shape_of(shape, data.len()), "a message's shape")?;
                Packet::One(Form::Cells(data.dtype(), Shape::from_slice(shape)), data)
            }
            stored::Payload::Vec(cells) => {
                self.blob(cells).map(|data| Packet::One(Form::Vector(data.dtype()), data))?
            }
            stored::Payload::Value(bytes) => Packet::One(Form::Value("".into()), self.blob(bytes)?),
            stored::Payload::Pair(pair) => {
                Packet::Pair(Box::new([self.packet(&pair[0])?, self.packet(&pair[1])?]))
            }
            stored::Payload::Triple(parts) => {
                let [a, b, c] = parts.each_ref().map(|part| self.packet(part));
                Packet::Triple(Box::new([a?, b?, c?]))
            }
            stored::Payload::Some(inner) => Packet::Option(Some(Box::new(self.packet(inner)?))),
            stored::Payload::None => Packet::Option(None),
        })
    }

    fn table(&self, index: usize, table: &stored::Table) -> Result<StoredTable> {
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
            piece.map_or_else(|| copy(dtype, &[]).map(Piece::Here), |piece| self.keep(&piece))
        };
        // The coordinator looks into the keys, to find each shard's rows.
        let keys = fetch(&tensor(KEYS, (Dtype::U64, table.rows - spec.rows))?)?;
        require(
            keys.cells::<u64>().is_sorted_by(|&a, &b| mix(a) < mix(b)),
            "the order of the keys",
        )?;
        let sizes = spec.state_sizes(table.rows);
        let [a, b, c, d] = std::array::from_fn(|state| tensor(STATES[state], sizes[state]));
        let rows = RowsSnapshot {
            keys: keys.into(),
            values: tensor(VALUES, (spec.dtype, table.rows * spec.columns))?,
            state: [a?, b?, c?, d?],
            pending: table.pending.iter().map(|add| self.add(add, &spec)).collect::<Result<_>>()?,
        };
        for steps in rows.state[3].chunks() {
            let in_range = fetch(&steps)?.cells::<u64>().iter().all(|&count| count < HIGHEST_COUNT);
            require(in_range, "a step count")?;
        }
        Ok(StoredTable { world: world_id(table.world), spec, clocks, parts: vec![rows] })
    }

    fn add(&self, add: &stored::Add, spec: &TableSpec) -> Result<PendingAdd> {
        let cells = |blob, rows: usize, columns| {
            let data = self.blob(blob)?;
            let fits = data.dtype() == spec.dtype && rows.checked_mul(columns) == Some(data.len());
            require(fits, "an add's type or size").map(|()| data)
        };
        let is_by_rows = matches!(add.delta, stored::Delta::Nothing | stored::Delta::Rows { .. });
        require(is_by_rows || !spec.has_keys, "an add to a key table")?;
        let delta = match &add.delta {
            stored::Delta::Nothing => Delta::Nothing,
            stored::Delta::Whole(blob) => Delta::Whole(cells(blob, spec.rows, spec.columns)?),
            stored::Delta::EveryRow(blob) => Delta::EveryRow(cells(blob, 1, spec.columns)?),
            stored::Delta::EveryColumn(blob) => Delta::EveryColumn(cells(blob, spec.rows, 1)?),
            stored::Delta::Rows { rows, cells: blob } => {
                require(spec.has_keys || rows.iter().all(|&row| row < spec.rows), "an add's row")?;
                Delta::Rows(rows[..].into(), cells(blob, rows.len(), spec.columns)?)
            }
        };
        Ok(PendingAdd { round: add.round, rank: add.rank, rate: add.rate, delta })
    }
}

/// Shards rely on at most one add in a round from each member, and on none beyond its clock.
fn check_rounds(table: &stored::Table, world: &World) -> Result<()> {
    if table.pending.is_empty() {
        return Ok(());
    }
    let clock = |(rank, &(adds, _))| (world.member(rank).index(), adds);
    let adds: BTreeMap<_, _> = table.clocks.iter().enumerate().map(clock).collect();
    let was_made = |add: &stored::Add| {
        adds.get(&add.rank).is_some_and(|&adds| (1..=adds).contains(&add.round))
    };
    let fits = matches!(table.consistency, stored::Consistency::Bsp)
        && table.pending.is_sorted_by(|a, b| (a.round, a.rank) < (b.round, b.rank))
        && table.pending.iter().all(was_made);
    require(fits, "an unfinished round")
}

fn spec(table: &stored::Table) -> Result<TableSpec> {
    let rule = match table.updater {
        stored::Updater::Add => Rule::Add,
        stored::Updater::Sgd => Rule::Sgd,
        stored::Updater::Momentum(momentum) => Rule::Momentum(momentum),
        stored::Updater::Adagrad => Rule::Adagrad,
        stored::Updater::Adam => Rule::Adam,
        stored::Updater::Adamw(decay) => Rule::AdamW(decay),
        stored::Updater::Ftrl { beta, l1, l2 } => Rule::Ftrl { beta, l1, l2 },
    };
    let spec = TableSpec {
        name: table.name.as_str().into(),
        dtype: dtype(&table.dtype)?,
        has_keys: table.keyed,
        rows: table.rows,
        uniform: None,
        columns: table.columns,
        consistency: match table.consistency {
            stored::Consistency::Async => Consistency::Async,
            stored::Consistency::Bsp => Consistency::Bsp,
            stored::Consistency::Ssp(slack) => Consistency::Ssp(slack),
        },
        shards: table.shards,
        updater: Updater { rule, rate: table.rate },
    };
    spec.check().map_err(|error| Fault::damaged(format!("table {:?}: {error}", table.name)))?;
    Ok(TableSpec { rows: if table.keyed { 0 } else { table.rows }, ..spec })
}
