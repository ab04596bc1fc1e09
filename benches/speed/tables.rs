//! Gets and awaited adds on a large table, by two workers at once.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use trainyard::ndarray::{ArcArray2, Array2};
use trainyard::{Cluster, Result, Worker};

use crate::timing::{buffer, report, slowest};

const ROWS: usize = 1_000_000;
const COLUMNS: usize = 50;
const BATCHES: [usize; 2] = [1, 1000];

pub fn run() -> Result<()> {
    let run = Cluster::threads(2).run(client)?;
    for (case, seconds) in &run.outputs()[0] {
        report(case, *seconds);
    }
    Ok(())
}

fn ones(rows: usize) -> Result<Array2<f32>> {
    Ok(Array2::from_shape_vec((rows, COLUMNS), buffer(rows * COLUMNS, |_| 1.0))?)
}

async fn client(w: Worker) -> Result<Vec<(String, f64)>> {
    let table = w.table::<f32>("table", (ROWS, COLUMNS)).open().await?;
    let mut random = ChaCha8Rng::seed_from_u64(w.rank() as u64);
    let mut rows: Vec<usize> = (0..ROWS).collect();
    for index in 1..ROWS {
        rows.swap(index, random.next_u32() as usize % (index + 1));
    }
    let (whole, mut out) = (ones(ROWS)?.into_shared(), ones(ROWS)?);

    // Each worker adds 1 to every row three times: whole, singly and in batches.
    table.add(whole.clone()).await?;
    for batch in BATCHES {
        let delta = ones(batch)?.into_shared();
        for rows in rows.chunks(batch) {
            table.add_rows(rows, delta.clone()).await?;
        }
    }
    w.barrier().await?;
    table.get_into(&mut out).await?;
    assert!(out.iter().chain(&table.get_rows(&rows[..1000]).await?).all(|&cell| cell == 6.0));

    let case = |name| format!("table/{name}/{ROWS}x{COLUMNS}");
    let mut times = vec![
        (case("get_all"), slowest(&w, async || table.get_into(&mut out).await).await?),
        (case("add_all"), slowest(&w, async || table.add(whole.clone()).await).await?),
    ];
    for batch in BATCHES {
        let (delta, mut batches): (ArcArray2<f32>, _) =
            (ones(batch)?.into(), rows.chunks(batch).cycle());
        let mut next = || batches.next().unwrap_or_default();
        let get = slowest(&w, async || table.get_rows(next()).await.map(drop)).await?;
        let add = slowest(&w, async || table.add_rows(next(), delta.clone()).await).await?;
        times.extend(
            [("get_rows", get), ("add_rows", add)]
                .map(|(name, seconds)| (format!("{}/{batch}", case(name)), seconds)),
        );
    }
    Ok(times)
}
