//! A key table against a `DashMap`, and `refresh` against `get_into`, each against a bound:
//! `cargo bench --bench keys [-- CASE]`.

#[allow(dead_code, reason = "each benchmark uses its own part of this module")]
mod common;

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use common::Bounds;
use dashmap::DashMap;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use trainyard::ndarray::Array2;
use trainyard::{Cluster, KeyTable, Result, Worker};

const KEYS: u64 = 10_000_000;
const WIDTH: usize = 16;
const BATCH: usize = 1000;

fn main() -> Result<ExitCode> {
    common::run_cases(&[("memory", memory), ("speed", speed), ("refresh", refresh)])
}

/// Keys are scattered, as hashes are.
fn key(index: u64) -> u64 {
    index.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

async fn filled(worker: &Worker) -> Result<KeyTable<f32>> {
    let table = worker.key_table("table", WIDTH).open().await?;
    for first in (0..KEYS).step_by(BATCH) {
        let keys = Vec::from_iter((first..first + BATCH as u64).map(key));
        table.add(&keys, Array2::ones((BATCH, WIDTH))).await?;
    }
    Ok(table)
}

fn memory(bounds: &mut Bounds) -> Result<()> {
    let peak =
        Cluster::threads(1).run(async |worker| filled(&worker).await.and(common::peak_memory()))?;
    let own = KEYS as f64 * (8 + 4 * WIDTH) as f64;
    bounds.at_most(
        "10 million keys of width 16: peak memory over that of cells and keys",
        100.0 * peak.outputs()[0] / own,
        150.0,
        "%",
    );
    Ok(())
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// The two take turns, each with keys of its own, so that neither finds the other's in the cache.
fn speed(bounds: &mut Bounds) -> Result<()> {
    let map: DashMap<u64, [f32; WIDTH]> =
        (0..KEYS).map(|index| (key(index), [1.0; WIDTH])).collect();
    let run = Cluster::threads(1).run(async |worker| {
        let (table, mut random) = (filled(&worker).await?, ChaCha8Rng::seed_from_u64(0));
        let mut times = [(); 4].map(|()| Vec::new());
        for case in (0..4).cycle().take(8000) {
            let keys = Vec::from_iter((0..BATCH).map(|_| key(random.random_range(0..KEYS))));
            let (delta, start) = (Array2::<f32>::ones((BATCH, WIDTH)), Instant::now());
            match case {
                0 => drop(black_box(table.get(&keys).await?)),
                1 => drop(black_box(Vec::from_iter(
                    keys.iter().map(|key| map.get(key).map_or([0.0; WIDTH], |row| *row)),
                ))),
                2 => table.add(&keys, delta).await?,
                _ => keys.iter().zip(delta.as_slice().unwrap_or_default().chunks(WIDTH)).for_each(
                    |(key, delta)| {
                        map.entry(*key)
                            .or_default()
                            .iter_mut()
                            .zip(delta)
                            .for_each(|(cell, delta)| *cell += delta);
                    },
                ),
            }
            times[case].push(start.elapsed().as_secs_f64() * 1e6);
        }
        Ok(times.map(median))
    })?;
    for (what, times) in ["a get", "an add"].into_iter().zip(run.outputs()[0].chunks(2)) {
        println!(
            "     {what} of 1,000 random keys: {:.0} µs, and through a DashMap {:.0} µs",
            times[0], times[1]
        );
        bounds.at_most(
            &format!("{what}: its time over the DashMap's"),
            100.0 * times[0] / times[1],
            100.0,
            "%",
        );
    }
    Ok(())
}

fn refresh(bounds: &mut Bounds) -> Result<()> {
    const SHAPE: (usize, usize) = (1_000_000, WIDTH);
    let run = Cluster::threads(1).run(async |worker| {
        let table = worker.table::<f32>("table", SHAPE).init_uniform(1.0, 0).open().await?;
        let (mut copy, mut whole) = (Array2::zeros(SHAPE), Array2::zeros(SHAPE));
        let mut times = [Vec::new(), Vec::new()];
        table.refresh(&mut copy).await?;
        for round in 0..51 {
            let rows = Vec::from_iter((0..100).map(|index| (index * 9973 + round * 31) % SHAPE.0));
            table.add_rows(&rows, Array2::ones((100, WIDTH))).await?;
            let start = Instant::now();
            assert_eq!(table.refresh(&mut copy).await?, 100);
            let middle = Instant::now();
            table.get_into(&mut whole).await?;
            times[0].push((middle - start).as_secs_f64() * 1e6);
            times[1].push(middle.elapsed().as_secs_f64() * 1e6);
        }
        assert!(copy == whole, "the refreshes have missed a row");
        Ok(times.map(median))
    })?;
    let [refresh, get] = run.outputs()[0];
    println!("     a refresh of 100 rows of a million: {refresh:.1} µs, and get_into {get:.0} µs");
    bounds.at_most("a refresh: its time over get_into's", 100.0 * refresh / get, 1.0, "%");
    Ok(())
}
