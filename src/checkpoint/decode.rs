//! Turns a file's tensors back into a checkpoint. Nothing is allocated or indexed on a number's word.

use std::cell::Cell;
use std::collections::BTreeMap;

use safetensors::SafeTensors;
use serde::Deserialize;

use super::container::stored_dtype;
use super::manifest::{self as stored, BLOBS, Blob, MANIFEST, Manifest, STATES, tensor_name};
use super::{Checkpoint, StoredTable, StoredWorker};
use crate::number::Dtype;
use crate::payload::{Data, Form, Packet, Shape};
use crate::protocol::{Clock, Delta, Letter, PendingAdd, RowsSnapshot, Site, World, WorldId};
use crate::settings::{Consistency, Rule, TableSpec, Updater};

type Result<T> = std::result::Result<T, String>;

/// Far deeper than any trainer nests pairs, and shallow enough for any stack.
const DEEPEST: usize = 128;
/// No run counts this far, and a count below it can go on without overflow.
const HIGHEST_COUNT: u64 = u64::MAX / 2;

pub(super) fn checkpoint(file: &SafeTensors<'_>) -> Result<Checkpoint> {
    let bytes =
        |name| file.tensor(name).map(|tensor| tensor.data()).map_err(|error| error.to_string());
    let mut parser = rmp_serde::Deserializer::from_read_ref(bytes(MANIFEST)?);
    parser.set_max_depth(DEEPEST);
    let manifest = Manifest::deserialize(&mut parser)
        .map_err(|error| format!("its manifest does not parse: {error}"))?;
    let splits = manifest
        .worlds
        .into_iter()
        .map(|world| World::Split(world_id(world.id), world.members.into()));
    let worlds: Vec<_> = [World::Whole(manifest.workers.len())].into_iter().chain(splits).collect();
    let blobs = bytes(BLOBS)?;
    let reader = Reader { file, blobs, unread: Cell::new(blobs.len()), worlds: &worlds };
    require(manifest.version < HIGHEST_COUNT, "the version")?;
    Ok(Checkpoint {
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

fn require(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(format!("{what} does not fit the rest of it")) }
}

fn world_id((leader, split): stored::WorldId) -> WorldId {
    WorldId { leader, split }
}

fn dtype(name: &str) -> Result<Dtype> {
    Dtype::named(name).ok_or_else(|| format!("{name:?} is not an element type"))
}

struct Reader<'a> {
    file: &'a SafeTensors<'a>,
    blobs: &'a [u8],
    /// Blobs do not overlap, so together they take no more memory than the file.
    unread: Cell<usize>,
    worlds: &'a [World],
}

impl Reader<'_> {
    fn blob(&self, blob: &Blob) -> Result<Data> {
        let bytes =
            self.blobs.get(blob.start..blob.end).filter(|bytes| bytes.len() <= self.unread.get());
        let data =
            Data::from_bytes(dtype(&blob.dtype)?, bytes.ok_or("a blob lies outside the data")?);
        let data = data.ok_or("a blob ends within an element")?;
        self.unread.update(|unread| unread - data.size());
        Ok(data)
    }

    fn world(&self, id: stored::WorldId) -> Result<&World> {
        let index = self.worlds.binary_search_by_key(&world_id(id), World::id);
        index.map(|index| &self.worlds[index]).map_err(|_| format!("it has no world {id:?}"))
    }

    fn worker(&self, worker: &stored::Worker) -> Result<StoredWorker> {
        let letter = |&stored::Message { world, from, tag, ref payload }| {
            require(from < self.world(world)?.size(), "a message's sender")?;
            Ok(Letter {
                world: world_id(world),
                from,
                tag,
                packet: self.packet(payload)?,
                site: Site::EARLIER_RUN,
            })
        };
        Ok(StoredWorker {
            local: self.blob(&worker.local)?,
            letters: worker.messages.iter().map(letter).collect::<Result<_>>()?,
        })
    }

    fn packet(&self, payload: &stored::Payload) -> Result<Packet> {
        Ok(match payload {
            stored::Payload::Array { shape, cells } => {
                let data = self.blob(cells)?;
                // ndarray bounds the product of the axes that are not empty.
                let bound = shape
                    .iter()
                    .try_fold(1isize, |cells, &len| cells.checked_mul(len.max(1).try_into().ok()?));
                require(
                    bound.is_some() && shape.iter().product::<usize>() == data.len(),
                    "a message's shape",
                )?;
                Packet::One(Form::Cells(data.dtype(), Shape::from_slice(shape)), data)
            }
            stored::Payload::Vec(cells) => {
                self.blob(cells).map(|data| Packet::One(Form::Vector(data.dtype()), data))?
            }
            stored::Payload::Value(bytes) => Packet::One(Form::Value("".into()), self.blob(bytes)?),
            stored::Payload::Pair(pair) => {
                Packet::Pair(Box::new([self.packet(&pair[0])?, self.packet(&pair[1])?]))
            }
        })
    }

    fn table(&self, index: usize, table: &stored::Table) -> Result<StoredTable> {
        let spec = spec(table)?;
        let clocks: Vec<_> =
            table.clocks.iter().map(|&(adds, is_finished)| Clock { adds, is_finished }).collect();
        let in_range = clocks.iter().all(|clock| clock.adds < HIGHEST_COUNT);
        let world = self.world(table.world)?;
        require(in_range && clocks.len() == world.size(), "a table's clocks")?;
        check_rounds(table, world)?;
        let tensor = |part, (dtype, len): (Dtype, usize)| {
            let found = self.file.tensor(&tensor_name(index, &table.name, part)).ok();
            let bytes = found
                .filter(|tensor| tensor.dtype() == stored_dtype(dtype))
                .map_or(&[][..], |tensor| tensor.data());
            let data = Data::from_bytes(dtype, bytes).filter(|data| data.len() == len);
            data.ok_or_else(|| format!("table {:?} lacks its {part}", table.name))
        };
        let sizes = spec.state_sizes(spec.rows);
        let [a, b, c, d] = std::array::from_fn(|state| tensor(STATES[state], sizes[state]));
        let rows = RowsSnapshot {
            values: tensor("values", (spec.dtype, spec.rows * spec.columns))?,
            state: [a?, b?, c?, d?],
            pending: table.pending.iter().map(|add| self.add(add, &spec)).collect::<Result<_>>()?,
        };
        let steps = rows.state[3].cells::<u64>();
        require(steps.iter().all(|&count| count < HIGHEST_COUNT), "a step count")?;
        Ok(StoredTable { world: world_id(table.world), spec, clocks, parts: vec![rows] })
    }

    fn add(&self, add: &stored::Add, spec: &TableSpec) -> Result<PendingAdd> {
        let cells = |blob, rows: usize, columns| {
            let data = self.blob(blob)?;
            require(
                data.dtype() == spec.dtype && rows.checked_mul(columns) == Some(data.len()),
                "an add's size",
            )
            .map(|()| data)
        };
        let delta = match &add.delta {
            stored::Delta::Nothing => Delta::Nothing,
            stored::Delta::Whole(blob) => Delta::Whole(cells(blob, spec.rows, spec.columns)?),
            stored::Delta::EveryRow(blob) => Delta::EveryRow(cells(blob, 1, spec.columns)?),
            stored::Delta::EveryColumn(blob) => Delta::EveryColumn(cells(blob, spec.rows, 1)?),
            stored::Delta::Rows { rows, cells: blob } => {
                require(rows.iter().all(|&row| row < spec.rows), "an add's row")?;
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
    let clock = |(rank, &(adds, _))| (world.member(rank), adds);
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
    };
    let spec = TableSpec {
        name: table.name.as_str().into(),
        dtype: dtype(&table.dtype)?,
        rows: table.rows,
        columns: table.columns,
        consistency: match table.consistency {
            stored::Consistency::Async => Consistency::Async,
            stored::Consistency::Bsp => Consistency::Bsp,
            stored::Consistency::Ssp(slack) => Consistency::Ssp(slack),
        },
        shards: table.shards,
        updater: Updater { rule, rate: table.rate },
    };
    spec.check().map_err(|error| format!("table {:?}: {error}", table.name))?;
    Ok(spec)
}
