//! Seeded trainers that mix and race every kind of call, so that ties and rare orders are pinned.

use crate::common::{bits, ms};
use crate::{assert_released, digest, fingerprint};
use futures::future::{Either, join_all, select};
use std::{sync::Mutex, time::Duration};
use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Consistency, Network, Noise, Op, Recovery, Result, Sim, Table, Worker};

/// Coarse, so that many events fall on the same instant.
fn moment(draw: u64) -> Duration {
    Duration::from_micros(100 * (draw % 4))
}

/// All members of `w` take the same `kind` of step. Returns something of what this one saw.
async fn step(w: &Worker, tables: &[Table<u64>], kind: u64, own: u64) -> Result<u64> {
    let (p, table) = (w.world_size(), &tables[(kind >> 8) as usize % tables.len()]);
    let (next, previous) = ((w.rank() + 1) % p, (w.rank() + p - 1) % p);
    let cells = |len: u64| vec![own % 1000; len as usize % 90];
    Ok(match kind % 12 {
        0 => w.allreduce_owned(cells(kind >> 16), Op::Sum).await?.iter().sum(),
        1 => w.allgather(cells(own)).await?.concat().iter().sum(),
        2 => w.alltoall(vec![cells(own); p]).await?.concat().iter().sum(),
        3 => {
            w.send(next, 0, cells(own)).await?;
            w.spend(moment(own)).await;
            w.recv::<Vec<u64>>(previous, 0).await?.iter().sum()
        }
        4 => {
            w.sleep(moment(own)).await;
            w.send(own as usize % p, 1, own).await?;
            let heard = w.recv_any_until::<u64>(1, w.now() + moment(own >> 8)).await?;
            heard.map_or(0, |(from, value)| from as u64 ^ value)
        }
        5 => {
            w.spend(moment(own)).await;
            w.send(next, 2, own).await?;
            match select(w.recv(previous, 2), w.sleep(moment(own >> 8))).await {
                Either::Left((value, _)) => value?,
                Either::Right(_) => 0,
            }
        }
        6 => {
            table.add(Array2::from_elem((5, 3), own % 1000)).await?;
            table.get().await?.sum()
        }
        7 => {
            table.add_rows_async(&[own as usize % 5], array![[1, 2, own % 9]]).await?;
            table.get_rows(&[4, (own >> 8) as usize % 5]).await?.sum()
        }
        8 => {
            table.add_async(Array2::ones((5, 3))).await?;
            let seen = table.peek().await?.sum();
            table.flush().await.map(|()| seen)?
        }
        9 => {
            drop(w.spend(moment(own)));
            w.barrier().await.map(|()| 0)?
        }
        10 => {
            let mut buffer = cells(own);
            w.broadcast(&mut buffer, (kind >> 16) as usize % p).await?;
            w.reduce_scatter(buffer, Op::Max).await?.iter().sum()
        }
        _ => w.compute(moment(own), move || own).await,
    })
}

/// Two chains of steps run side by side, each in a world of its own.
async fn medley(w: Worker, seed: u64) -> Result<u64> {
    let mut chains = Vec::new();
    for color in [0, w.rank() % 2] {
        let (world, mut tables) = (w.split(color).await?, Vec::new());
        for rule in [Consistency::Async, Consistency::Ssp(1), Consistency::Bsp] {
            let table = world.table(&format!("{rule:?}"), (5, 3)).consistency(rule);
            tables.push(table.shards(1 + seed as usize % 3).open().await?);
        }
        chains.push((world, tables));
    }
    let ((), mut seen) = w.load_checkpoint().await?.unwrap_or(((), w.rank() as u64));
    for round in w.version()..3 {
        let chain = async |(plan, (world, tables)): (u64, &(Worker, Vec<Table<u64>>))| {
            let mut seen = seen;
            for index in 0..5 {
                let (kind, own) = (bits(plan as usize, index), bits(index, seen as u32 as usize));
                seen ^= own ^ step(world, tables, kind, own).await?;
            }
            Ok(seen)
        };
        let ends = join_all((8 * seed + 2 * round..).zip(&chains).map(chain)).await;
        seen = digest(ends.into_iter().collect::<Result<Vec<_>>>()?);
        w.record("seen", round, seen as u32);
        w.checkpoint(&(), &seen).await?;
    }
    Ok(seen)
}

fn cluster(seed: u64) -> Cluster<Sim> {
    let cluster = Cluster::simulated(2 + seed as usize % 5).seed(seed).keep_timeline(true);
    let network = Network::new(ms(1) / 10, 1e7);
    match bits(8, seed as usize) % 4 {
        0 => cluster.network(Network::ideal()),
        1 => cluster.network(network),
        2 => cluster.network(network.jitter(Noise::exponential())).payload_scale(3.5),
        _ => cluster.network(network).noise(Noise::exponential()),
    }
}

fn pin(case: &str, cluster: impl Fn(u64) -> Cluster<Sim>) -> Result<()> {
    let runs = (0..60).map(|seed| cluster(seed).run(async |w| medley(w, seed).await));
    assert_released(case, &fingerprint(&runs.collect::<Result<Vec<_>>>()?)?);
    Ok(())
}

#[test]
fn without_crashes() -> Result<()> {
    pin("medley", cluster)
}

#[test]
fn under_random_crashes() -> Result<()> {
    let down = |seed| moment(bits(7, seed as usize));
    pin("medley with crashes", |seed| {
        cluster(seed).recovery(Recovery::Replay).random_crashes(ms(2)).restart_delay(down(seed))
    })
}

#[test]
fn under_hostile_schedules() -> Result<()> {
    let lines = Mutex::new(Vec::new());
    for seed in 0..20 {
        let cluster = cluster(seed)
            .seed(100 * seed)
            .recovery(Recovery::Replay)
            .random_crashes(ms(5))
            .restart_delay(ms(1));
        let trainer = async |w| medley(w, seed).await;
        cluster.explore(3, trainer, |run| {
            lines.lock().unwrap().push(fingerprint(std::slice::from_ref(run))?);
            Ok(())
        })?;
    }
    let mut lines = lines.into_inner().unwrap();
    lines.sort();
    assert_released("medley under explore", &format!("{:016x}", digest(lines)));
    Ok(())
}
