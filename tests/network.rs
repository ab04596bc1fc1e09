//! Simulated time: ports, processors, noise and seeds, against figures worked out from the model.

mod common;

use common::ms;
use std::time::Duration;
use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Network, Noise, Result, Sim, Table, Worker};

const LATENCY: Duration = ms(1);
/// 12,000 bytes of `f32`, in rows of 1,000 bytes.
const SHAPE: (usize, usize) = (12, 250);
/// How long a whole table holds a port.
const TRANSFER: Duration = ms(12);

/// A byte holds a port for one microsecond.
fn cluster(workers: usize) -> Cluster<Sim> {
    Cluster::simulated(workers).network(Network::new(LATENCY, 1e6))
}

fn delta() -> Array2<f32> {
    Array2::ones(SHAPE)
}

/// How long `calls` takes on each worker, shortest first, when all start at one instant.
fn times(
    workers: usize,
    shards: usize,
    calls: impl AsyncFn(&Worker, &Table<f32>) -> Result<()> + Sync,
) -> Result<Vec<Duration>> {
    let run = cluster(workers).run(async |w| {
        let table = w.table("t", SHAPE).shards(shards).open().await?;
        let start = w.now();
        calls(&w, &table).await?;
        Ok(w.now() - start)
    })?;
    let mut times = run.into_outputs();
    times.sort();
    Ok(times)
}

/// A round trip that carries `tables` times the table's size.
fn round_trip(tables: u32) -> Duration {
    2 * LATENCY + tables * TRANSFER
}

#[test]
fn an_awaited_add_or_get_is_one_round_trip() -> Result<()> {
    for shards in [1, 3] {
        assert_eq!(times(1, shards, async |_, t| t.add(delta()).await)?, [round_trip(1)]);
        assert_eq!(times(1, shards, async |_, t| t.get().await.map(drop))?, [round_trip(1)]);
    }
    Ok(())
}

#[test]
fn a_row_id_costs_eight_bytes() -> Result<()> {
    let expected = [2 * LATENCY + Duration::from_micros(2 * 1008)];
    let add = times(1, 1, async |_, t| t.add_rows(&[7, 2], Array2::ones((2, SHAPE.1))).await)?;
    assert_eq!(add, expected);
    assert_eq!(times(1, 1, async |_, t| t.get_rows(&[7, 2]).await.map(drop))?, expected);
    Ok(())
}

#[test]
fn an_async_add_and_a_peek_take_no_time_but_a_flush_does() -> Result<()> {
    let twice = times(1, 1, async |w, table| {
        let start = w.now();
        table.add_async(delta()).await?;
        table.add_async(delta()).await?;
        assert_eq!(table.peek().await?.sum(), 0.0, "a peek overtakes adds on their way");
        assert_eq!(w.now(), start);
        table.flush().await
    })?;
    assert_eq!(twice, [round_trip(2)]);
    Ok(())
}

#[test]
fn workers_queue_for_one_servers_port() -> Result<()> {
    let one_by_one = [1, 2, 3, 4].map(round_trip);
    assert_eq!(times(4, 1, async |_, t| t.add(delta()).await)?, one_by_one);
    assert_eq!(times(4, 1, async |_, t| t.get().await.map(drop))?, one_by_one);
    Ok(())
}

#[test]
fn with_a_shard_per_worker_nobody_queues() -> Result<()> {
    assert_eq!(times(4, 4, async |_, t| t.add(delta()).await)?, [round_trip(1); 4]);
    Ok(())
}

#[test]
fn the_first_shards_of_all_tables_share_a_server() -> Result<()> {
    let run = cluster(2).run(async |w| {
        let tables = [w.table("a", SHAPE).open().await?, w.table("b", SHAPE).open().await?];
        let start = w.now();
        tables[w.rank()].add(delta()).await?;
        Ok(w.now() - start)
    })?;
    assert_eq!(run.outputs().iter().max(), Some(&round_trip(2)));
    Ok(())
}

#[test]
fn a_port_sends_and_receives_at_once() -> Result<()> {
    let both = times(1, 1, async |_, t| futures::try_join!(t.get(), t.add(delta())).map(drop))?;
    assert_eq!(both, [round_trip(1)]);
    Ok(())
}

#[test]
fn a_call_overlaps_the_work_that_follows_it() -> Result<()> {
    let overlapped = times(1, 1, async |w, table| {
        let pending = table.add(delta());
        w.spend(ms(10)).await;
        pending.await
    })?;
    assert_eq!(overlapped, [round_trip(1)]);
    Ok(())
}

#[test]
fn the_default_network_is_ten_gigabit_ethernet_and_the_ideal_one_is_free() -> Result<()> {
    let trainer = async |w: Worker| w.table("t", SHAPE).open().await?.add(delta()).await;
    let ethernet = Duration::from_nanos(2 * 25_000 + 9_600);
    assert_eq!(Cluster::simulated(1).run(trainer)?.elapsed(), ethernet);
    assert_eq!(Cluster::simulated(4).network(Network::ideal()).run(trainer)?.elapsed(), ms(0));
    Ok(())
}

#[test]
fn costs_queue_for_one_processor_and_sleeps_do_not() -> Result<()> {
    let run = cluster(2).run(async |w| {
        futures::join!(w.spend(ms(3)), w.compute(ms(4), || ()), w.sleep(ms(5)), w.sleep(ms(6)));
        let joined = w.now();
        drop(w.spend(ms(10)));
        w.spend(ms(1)).await;
        Ok((joined, w.now()))
    })?;
    assert_eq!(run.outputs(), [(ms(7), ms(18)); 2]);
    Ok(())
}

#[test]
fn a_straggler_computes_longer_while_the_others_wait() -> Result<()> {
    let run = cluster(3).network(Network::ideal()).straggler(1, 2.5).run(async |w| {
        w.sleep(ms(1)).await;
        w.spend(ms(10)).await;
        w.barrier().await
    })?;
    let spent: Vec<_> = run.workers().iter().map(|s| (s.computing, s.waiting)).collect();
    assert_eq!(spent, [(ms(10), ms(15)), (ms(25), ms(0)), (ms(10), ms(15))]);
    assert_eq!(run.elapsed(), ms(26));
    Ok(())
}

#[test]
fn time_with_a_call_in_flight_is_waiting_only_while_nothing_computes() -> Result<()> {
    let run = cluster(1).run(async |w| {
        let pending = w.table("t", SHAPE).open().await?.add(delta());
        w.spend(ms(10)).await;
        pending.await
    })?;
    let stats = &run.workers()[0];
    assert_eq!((stats.computing, stats.waiting), (ms(10), round_trip(1) - ms(10)));
    Ok(())
}

#[test]
fn noise_has_mean_one_and_its_distributions_median_and_spares_sleep() -> Result<()> {
    let medians = [(Noise::exponential(), 2f64.ln()), (Noise::log_normal(0.8), (-0.32f64).exp())];
    for (noise, median) in medians {
        let run = cluster(1).noise(noise).run(async |w| {
            w.sleep(ms(5)).await;
            assert_eq!(w.now(), ms(5));
            let mut factors = Vec::new();
            for _ in 0..10_000 {
                let start = w.now();
                w.spend(ms(1)).await;
                factors.push((w.now() - start).div_duration_f64(ms(1)));
            }
            factors.sort_by(f64::total_cmp);
            Ok((factors.iter().sum::<f64>() / 10_000.0, factors[5_000]))
        })?;
        // Four standard errors.
        let found = run.outputs()[0];
        assert!((found.0 - 1.0).abs() < 0.04 && (found.1 - median).abs() < 0.04, "{found:?}");
    }
    Ok(())
}

#[test]
fn a_seed_decides_the_whole_of_a_racy_run() -> Result<()> {
    let history = |cluster: Cluster<Sim>| -> Result<_> {
        let run = cluster.noise(Noise::exponential()).run(async |w| {
            let table = w.table::<f64>("t", (2, 1)).shards(2).open().await?;
            for step in 0..20 {
                let seen = table.get().await?.sum();
                let next = w.compute(ms(3), move || 1.0 - 0.1 * seen).await;
                table.add_async(array![[next], [0.5 * next]]).await?;
                w.record("seen", step, seen);
            }
            Ok(())
        })?;
        Ok((run.series("seen")?.to_vec(), run.workers().to_vec(), run.table::<f64>("t")?))
    };
    assert_eq!(history(cluster(5).seed(7))?, history(cluster(5).seed(7))?);
    assert_eq!(history(cluster(5))?, history(cluster(5).seed(0))?);
    assert_ne!(history(cluster(5).seed(7))?.2, history(cluster(5).seed(8))?.2);
    Ok(())
}

#[test]
fn a_seed_gives_the_same_nanoseconds_on_every_machine() -> Result<()> {
    use rand_chacha::rand_core::{Rng, SeedableRng};
    // The draws of ChaCha8 and the logarithm of libm, both of which are portable.
    let mut generator = rand_chacha::ChaCha8Rng::seed_from_u64(7);
    let mut draw = || -libm::log(((generator.next_u64() >> 12) as f64 + 0.5) / 2f64.powi(52));
    let expected = (0..100).map(|_| Duration::from_nanos((1e15 * draw()).round() as u64)).sum();
    let run = cluster(1).seed(7).noise(Noise::exponential()).run(async |w| {
        for _ in 0..100 {
            w.spend(Duration::from_secs(1_000_000)).await;
        }
        Ok(())
    })?;
    assert_eq!(run.elapsed(), expected);
    Ok(())
}
