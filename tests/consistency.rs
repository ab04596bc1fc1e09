//! Who waits for whom under `Async`, `Ssp` and `Bsp`, and in the window of unawaited adds.

mod common;

use common::{assert_refused, assert_waits, ms, passes};
use trainyard::Consistency::{self, Async, Bsp, Ssp};
use trainyard::ndarray::{ArcArray2, Array2, array};
use trainyard::{Call, Cluster, Network, Noise, Result, Table, Worker};

/// A table with one row per worker, in which each counts its own adds.
async fn counters(w: &Worker, consistency: Consistency) -> Result<Table<u64>> {
    w.table("counters", (w.world_size(), 1)).consistency(consistency).shards(2).open().await
}

fn count(w: &Worker, table: &Table<u64>) -> Call<'static, ()> {
    table.add_rows_async(&[w.rank()], array![[1]])
}

#[test]
fn an_async_read_waits_for_nobody() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let table = counters(&w, Async).await?;
        if w.rank() == 0 {
            for clock in 1..=50 {
                count(&w, &table).await?;
                assert_eq!(table.get().await?.sum(), clock);
            }
        }
        w.barrier().await
    })
}

#[test]
fn an_ssp_worker_runs_exactly_its_bound_ahead() -> Result<()> {
    for bound in [0, 1, 3] {
        passes(&[3, 4], async |w| {
            let table = counters(&w, Ssp(bound)).await?;
            if w.rank() != 0 {
                w.barrier().await?;
                return count(&w, &table).await;
            }
            for clock in 1..=bound {
                count(&w, &table).await?;
                assert_eq!(table.get().await?.sum(), clock);
            }
            table.add_rows(&[0], array![[1]]).await?;
            let mut read = table.get();
            assert_waits(&w, &mut read).await;
            assert_eq!(table.peek().await?.sum(), bound + 1, "the add took effect on arrival");
            w.barrier().await?;
            assert_eq!(read.await?.sum(), bound + w.world_size() as u64);
            Ok(())
        })?;
    }
    Ok(())
}

/// The most adds by which any read of this worker found another worker behind it.
async fn worst_staleness(w: Worker, bound: u64) -> Result<u64> {
    let (table, mut worst) = (counters(&w, Ssp(bound)).await?, 0);
    for clock in 1..=40 {
        w.spend(ms(1)).await;
        count(&w, &table).await?;
        worst = worst.max(clock - table.get().await?.iter().min().unwrap());
    }
    Ok(worst)
}

#[test]
fn the_ssp_bound_is_respected_and_a_straggler_makes_workers_reach_it() -> Result<()> {
    for bound in [0, 1, 4] {
        passes(&[1, 3, 4], async |w| {
            assert!(worst_staleness(w, bound).await? <= bound);
            Ok(())
        })?;
        let cluster = Cluster::simulated(4).noise(Noise::log_normal(0.5)).straggler(3, 10.0);
        let run = cluster.run(async |w| worst_staleness(w, bound).await)?;
        assert_eq!(run.outputs()[..3], [bound; 3]);
    }
    Ok(())
}

#[test]
fn the_largest_ssp_bound_never_waits() -> Result<()> {
    passes(&[3], async |w| {
        let table = counters(&w, Ssp(u64::MAX)).await?;
        if w.rank() == 0 {
            count(&w, &table).await?;
            assert_eq!(table.get().await?.sum(), 1);
        }
        w.barrier().await
    })
}

#[test]
fn a_bsp_add_takes_effect_only_with_its_whole_round() -> Result<()> {
    passes(&[3, 4], async |w| {
        let table = counters(&w, Bsp).await?;
        if w.rank() != 0 {
            w.barrier().await?;
            assert_eq!(table.get().await?.sum(), 0);
            return count(&w, &table).await;
        }
        let (mut add, mut flush) = (table.add_rows(&[0], array![[1]]), table.flush());
        let mut read = table.get();
        assert_waits(&w, &mut add).await;
        assert_waits(&w, &mut flush).await;
        assert_waits(&w, &mut read).await;
        assert_eq!(table.peek().await?.sum(), 0);
        w.barrier().await?;
        futures::try_join!(add, flush)?;
        assert_eq!(read.await?, Array2::<u64>::ones(table.shape()));
        Ok(())
    })
}

#[test]
fn a_trace_shows_a_bsp_add_and_read_in_their_shard_until_the_round_is_whole() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    Cluster::simulated(2).network(Network::ideal()).trace_to(file.path()).run(async |w| {
        let table = w.table::<u8>("t", (1, 1)).consistency(Bsp).open().await?;
        w.sleep(ms(5 * w.rank() as u64)).await;
        futures::try_join!(table.add(array![[1]]), table.get())?;
        w.sleep(ms(50)).await;
        Ok(())
    })?;
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(&file)?).unwrap();
    for name in ["add from rank 0", "read from rank 0"] {
        let events = trace["traceEvents"].as_array().unwrap().iter().filter(|e| e["name"] == name);
        let times = events.map(|e| e["ts"].as_f64().unwrap() + e["dur"].as_f64().unwrap_or(0.0));
        assert_eq!(times.reduce(f64::max), Some(5000.0), "the end of {name}, in µs");
    }
    Ok(())
}

#[test]
fn each_bsp_read_sees_its_own_round_when_one_finish_releases_many() -> Result<()> {
    passes(&[3, 4], async |w| {
        let (table, mut reads) = (counters(&w, Bsp).await?, Vec::new());
        for _ in 0..if w.rank() == 0 { 0 } else { 5 } {
            count(&w, &table).await?;
            reads.push(table.get());
        }
        w.barrier().await?;
        if w.rank() == 0 {
            table.finish().await?;
        }
        for (read, round) in reads.into_iter().zip(1..) {
            assert_eq!(read.await?.sum(), round * (w.world_size() as u64 - 1));
        }
        w.barrier().await
    })
}

#[test]
fn a_worker_short_of_batches_keeps_step_with_empty_adds() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let table = counters(&w, Bsp).await?;
        for round in 1..=5 {
            let rows = if round <= w.rank() { vec![w.rank()] } else { vec![] };
            table.add_rows(&rows, Array2::ones((rows.len(), 1))).await?;
            let expected = Array2::from_shape_fn(table.shape(), |(rank, _)| rank.min(round) as u64);
            assert_eq!(table.get().await?, expected);
        }
        Ok(())
    })
}

#[test]
fn a_worker_that_returns_early_holds_nobody_up() -> Result<()> {
    for consistency in [Bsp, Ssp(0)] {
        passes(&[3, 4], async |w| {
            let table = counters(&w, consistency).await?;
            for clock in 1..=2 * w.rank() as u64 {
                count(&w, &table).await?;
                let seen = table.get().await?;
                assert!(seen.iter().zip(0..).all(|(&adds, rank)| adds >= clock.min(2 * rank)));
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_finished_worker_reads_the_final_values_and_cannot_add() -> Result<()> {
    for consistency in [Bsp, Ssp(0), Ssp(100)] {
        passes(&[1, 3, 4], async |w| {
            let table = counters(&w, consistency).await?;
            for _ in 0..w.rank() {
                w.sleep(ms(2)).await;
                count(&w, &table).await?;
            }
            table.finish().await?;
            assert_refused(count(&w, &table).await, &["finish"]);
            assert!(table.get().await?.into_iter().eq(0..w.world_size() as u64));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn after_a_flush_even_a_peek_sees_the_workers_adds() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let table = counters(&w, Async).await?;
        table.flush().await?;
        for _ in 0..200 {
            count(&w, &table).await?;
        }
        table.flush().await?;
        assert_eq!(table.peek().await?[[w.rank(), 0]], 200);
        Ok(())
    })
}

/// Rank 0 adds to a `Bsp` table to which nobody else does, so its adds stay in the window.
fn window_holds(adds: usize, bytes_each: usize) -> Result<()> {
    let delta = ArcArray2::<u64>::from_elem((1, bytes_each / 8), 1);
    passes(&[3], async |w| {
        let table = w.table::<u64>("t", delta.dim()).consistency(Bsp).open().await?;
        let gate = counters(&w, Bsp).await?;
        if w.rank() != 0 {
            return gate.add_rows(&[0], array![[1]]).await;
        }
        for _ in 0..adds {
            table.add_async(delta.clone()).await?;
        }
        let mut one_too_many = table.add_async(delta.clone());
        assert_waits(&w, &mut one_too_many).await;
        let later_read = table.get();
        // Another table is not held up. The others then return, which empties the window.
        count(&w, &gate).await?;
        one_too_many.await?;
        assert_eq!(later_read.await?[[0, 0]], adds as u64 + 1);
        Ok(())
    })
}

#[test]
fn the_window_holds_1024_adds() -> Result<()> {
    window_holds(1024, 8)
}

#[test]
fn the_window_holds_64_mib() -> Result<()> {
    window_holds(64, 1 << 20)
}

#[test]
fn an_add_larger_than_the_window_passes_alone() -> Result<()> {
    window_holds(1, (64 << 20) + 8)
}
