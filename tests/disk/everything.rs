//! A trainer that leaves something of every kind in each checkpoint.

use trainyard::Consistency::{Bsp, Ssp};
use trainyard::half::{bf16, f16};
use trainyard::ndarray::{Array1, Array2, Array3, Axis};
use trainyard::{Number, Op, Result, Table, Updater, Value, Worker};

use crate::common::real;

const SHAPE: (usize, usize) = (5, 2);
/// How many adds ranks 0 and 1 are ahead of rank 2: one of each kind.
const LEAD: usize = 5;

/// A `Bsp` table that always has unfinished rounds.
struct Uneven<E: Number> {
    table: Table<E>,
    rank: usize,
    has_rate: bool,
    convert: fn(f64) -> E,
}

impl<E: Number + Into<f64>> Uneven<E> {
    async fn open(
        w: &Worker,
        (name, updater): (&str, Updater),
        shards: usize,
        convert: fn(f64) -> E,
    ) -> Result<Self> {
        let builder = w.table(name, SHAPE).init(Array2::from_elem(SHAPE, convert(1.0)));
        let table = builder.consistency(Bsp).updater(updater).shards(shards).open().await?;
        let uneven = Uneven { table, rank: w.rank(), has_rate: name != "add", convert };
        for clock in 0..uneven.lead() {
            uneven.add(clock);
        }
        Ok(uneven)
    }

    fn lead(&self) -> usize {
        if self.rank == 2 { 0 } else { LEAD }
    }

    fn add(&self, clock: usize) {
        let cell = |at| (self.convert)(real(self.rank, clock * 100 + at));
        let matrix = |rows| Array2::from_shape_fn((rows, SHAPE.1), |(r, c)| cell(r * SHAPE.1 + c));
        // Steps so small that half precision would lose them without its master weights.
        let rate = 2e-4 * (1 + clock % 3) as f64;
        let table = &self.table;
        let table = if self.has_rate { table.with_learning_rate(rate) } else { table.clone() };
        let replicated = |len, axis| table.add_replicated(Array1::from_shape_fn(len, cell), axis);
        // Each add is dropped, since it takes effect only when rank 2 has caught up.
        drop(match (clock + self.rank) % 5 {
            0 => table.add(matrix(SHAPE.0)),
            1 => table.add_rows(&[4, 0, 4, 2, 4], matrix(5)),
            2 => replicated(SHAPE.1, Axis(0)),
            3 => replicated(SHAPE.0, Axis(1)),
            _ => table.add_rows(&[], matrix(0)),
        });
    }

    async fn read(&self, seen: &mut Vec<String>) -> Result<()> {
        seen.push(format!("{:?}", self.table.get().await?.mapv(Into::<f64>::into).as_slice()));
        Ok(())
    }

    async fn step(&self, round: usize, seen: &mut Vec<String>) -> Result<()> {
        self.add(self.lead() + round);
        if self.lead() == 0 { self.read(seen).await } else { Ok(()) }
    }

    async fn end(&self, seen: &mut Vec<String>) -> Result<()> {
        self.table.finish().await?;
        self.read(seen).await
    }
}

/// Sends a payload of every kind to the next worker, all with one tag.
async fn send_batch(w: &Worker, batch: usize) -> Result<()> {
    let (to, x) = ((w.rank() + 1) % w.world_size(), real(w.rank(), batch));
    w.send(to, 9, x).await?;
    w.send(to, 9, vec![batch as u16; batch % 3]).await?;
    w.send(to, 9, Array3::from_shape_fn((2, 1, 3), |at| x as f32 + at.2 as f32).reversed_axes())
        .await?;
    w.send(to, 9, Value((format!("batch {batch}"), Some(x)))).await?;
    w.send(to, 9, (batch, (vec![f16::from_f64(x)], Value(batch.is_multiple_of(2))))).await
}

async fn receive_batch(w: &Worker) -> Result<String> {
    let from = (w.rank() + w.world_size() - 1) % w.world_size();
    let batch = (
        w.recv_any::<f64>(9).await?,
        w.recv::<Vec<u16>>(from, 9).await?,
        w.recv::<Array3<f32>>(from, 9).await?.to_string(),
        w.recv::<Value<(String, Option<f64>)>>(from, 9).await?,
        w.recv::<(usize, (Vec<f16>, Value<bool>))>(from, 9).await?,
    );
    Ok(format!("{batch:?}"))
}

/// For three workers. Returns all that it has seen. `reached` hears the version after the load and
/// after each checkpoint.
pub async fn everything(
    w: Worker,
    rounds: usize,
    shards: usize,
    reached: impl Fn(u64),
) -> Result<Vec<String>> {
    let group = w.split(w.rank() % 2).await?;
    let mut singles = Vec::new();
    for updater in [
        ("add", Updater::add()),
        ("sgd", Updater::sgd(0.1)),
        ("momentum", Updater::momentum(0.1, 0.9)),
        ("adagrad", Updater::adagrad(0.1)),
        ("adam", Updater::adam(0.1)),
    ] {
        singles.push(Uneven::open(&w, updater, shards, |x| x as f32).await?);
    }
    let half = Uneven::open(&w, ("f16", Updater::adam(0.1)), shards, f16::from_f64).await?;
    let brain = Uneven::open(&w, ("bf16", Updater::sgd(0.1)), shards, bf16::from_f64).await?;
    let own = group.table::<f64>("add", SHAPE).consistency(Bsp).shards(shards).open().await?;
    let early = w.table::<i32>("early", SHAPE).consistency(Bsp).shards(shards).open().await?;
    let stale = w.table::<u8>("stale", SHAPE).consistency(Ssp(1)).shards(shards).open().await?;
    let empty = w.table::<f32>("empty", (3, 0)).consistency(Bsp).updater(Updater::adam(0.1));
    let empty = empty.shards(shards).open().await?;
    let late = || w.table::<i64>("late/\"é\"", SHAPE).shards(shards).open();
    // A resumed run does all this again, and none of it may count twice.
    stale.add_async(Array2::ones(SHAPE)).await?;
    if group.rank() == 1 {
        own.add_async(Array2::ones(SHAPE)).await?;
    }
    for world in [&w, &group] {
        send_batch(world, 100).await?;
        send_batch(world, 101).await?;
    }

    let (mut total, mut seen) = w.load_checkpoint().await?.unwrap_or((0.0, Vec::new()));
    reached(w.version());
    for round in w.version() as usize..rounds {
        for single in &singles {
            single.step(round, &mut seen).await?;
        }
        half.step(round, &mut seen).await?;
        brain.step(round, &mut seen).await?;
        own.add_async(Array2::from_elem(SHAPE, real(w.rank(), round))).await?;
        stale.add_async(Array2::ones(SHAPE)).await?;
        stale.get().await?;
        for _ in 0..=w.rank() {
            empty.add_async(Array2::zeros((3, 0))).await?;
        }
        if round % 3 == 0 {
            late().await?.add_async(Array2::from_elem(SHAPE, 1 + round as i64)).await?;
        }
        for world in [&w, &group] {
            send_batch(world, round).await?;
            seen.push(receive_batch(world).await?);
        }
        let mut part = total / 7.0 + real(w.rank(), round);
        w.allreduce(&mut part, Op::Sum).await?;
        total += part;
        if w.rank() != 1 {
            early.add_async(Array2::ones(SHAPE)).await?;
            if round > 0 {
                seen.push(early.get().await?.to_string());
            }
        } else if round == 0 {
            drop(early.finish());
        }
        w.checkpoint(&total, &seen).await?;
        reached(w.version());
    }

    for single in &singles {
        single.end(&mut seen).await?;
    }
    half.end(&mut seen).await?;
    brain.end(&mut seen).await?;
    own.finish().await?;
    let tables = (own.get().await?, stale.get().await?, late().await?.get().await?);
    seen.push(format!("{total} {} {} {}", tables.0, tables.1, tables.2));
    for world in [&w, &group, &w, &group] {
        seen.push(receive_batch(world).await?);
    }
    assert_eq!(w.recv_any_until::<f64>(9, w.now()).await?, None, "a message is left over");
    Ok(seen)
}
