//! Simulated time against the textbook formulas, another simulator, and results from theory.

mod common;

use common::{assert_refused, ms};
use std::time::Duration;
use trainyard::AllreduceAlgorithm::*;
use trainyard::ndarray::{Array2, array};
use trainyard::{Cluster, Consistency, Network, Noise, Op, Recovery, Result, Sim, Worker};

/// The latency in microseconds. A byte takes one microsecond, so sizes are times too.
const ALPHA: f64 = 1000.0;
const COUNTS: [usize; 8] = [2, 3, 4, 5, 7, 8, 12, 16];
/// In bytes: from all latency to all bandwidth.
const SIZES: [usize; 4] = [0, 24, 1680, 50_400];

fn network() -> Network {
    Network::new(ms(1), 1e6)
}

fn cluster(workers: usize) -> Cluster<Sim> {
    Cluster::simulated(workers).network(network())
}

/// When the workers return, in microseconds; it must be one instant for all.
fn micros(cluster: &Cluster<Sim>, calls: impl AsyncFn(&Worker) -> Result<()> + Sync) -> f64 {
    let ends = cluster.run(async |w| calls(&w).await.map(|()| w.now())).unwrap().into_outputs();
    assert!(ends.iter().all(|end| *end == ends[0]), "{ends:?}");
    ends[0].as_secs_f64() * 1e6
}

fn allreduce(cluster: &Cluster<Sim>, bytes: usize) -> f64 {
    micros(cluster, async |w| w.allreduce(&mut vec![1f32; bytes / 4], Op::Sum).await)
}

#[track_caller]
fn assert_near(found: f64, expected: f64, margin: f64) {
    println!("found {found}, expected {expected}");
    assert!((found - expected).abs() <= margin, "{found} is not within {margin} of {expected}");
}

#[track_caller]
fn assert_to_the_nanosecond(found: f64, expected: f64) {
    assert_near(found, expected, 1e-3);
}

#[test]
fn each_allreduce_takes_the_time_of_its_formula_and_best_takes_the_least() {
    for (workers, bytes) in COUNTS.into_iter().flat_map(|p| SIZES.map(|n| (p, n))) {
        let (p, n) = (workers as f64, bytes as f64);
        let (levels, doublings) = (p.log2().ceil(), p.log2().floor());
        let q = doublings.exp2();
        let extra = if q < p { 2.0 * (ALPHA + n) } else { 0.0 };
        let formulas = [
            (Star, 2.0 * (ALPHA + p * n)),
            (Tree, 2.0 * levels * (ALPHA + n)),
            (Ring, 2.0 * (p - 1.0) * (ALPHA + n / p)),
            (RecursiveDoubling, doublings * (ALPHA + n) + extra),
            (Rabenseifner, 2.0 * doublings * ALPHA + 2.0 * (n - n / q) + extra),
        ];
        for (algorithm, time) in formulas {
            let cluster = cluster(workers).allreduce_algorithm(algorithm);
            assert_to_the_nanosecond(allreduce(&cluster, bytes), time);
        }
        let least = formulas.iter().map(|formula| formula.1).fold(f64::INFINITY, f64::min);
        assert_to_the_nanosecond(allreduce(&cluster(workers), bytes), least);
    }
}

#[test]
fn the_other_collectives_that_move_data_take_the_time_of_their_formulas() {
    for (workers, bytes) in COUNTS.into_iter().flat_map(|p| SIZES.map(|n| (p, n))) {
        let (p, n, cluster) = (workers as f64, bytes as f64, cluster(workers));
        let (levels, others) = (p.log2().ceil(), n - n / p);
        let data = || vec![0u8; bytes];

        let time = micros(&cluster, async |w| {
            w.broadcast(&mut if w.rank() == 1 { data() } else { Vec::new() }, 1).await
        });
        let scattered = (levels + p - 1.0) * ALPHA + 2.0 * others;
        assert_to_the_nanosecond(time, scattered.min(levels * (ALPHA + n)));

        let part = |w: &Worker| vec![0u8; w.share(bytes).len()];
        let time = micros(&cluster, async |w| w.allgather(part(w)).await.map(drop));
        assert_to_the_nanosecond(time, levels * ALPHA + others);

        let time = micros(&cluster, async |w| w.reduce_scatter(data(), Op::Sum).await.map(drop));
        assert_to_the_nanosecond(time, levels * ALPHA + others);

        // The busiest port is rank 0's: first as the only sender, then as the only receiver.
        for busy in [|from, _| from, |_, to| to] as [fn(usize, usize) -> usize; 2] {
            let time = micros(&cluster, async |w| {
                let part = |to| if busy(w.rank(), to) == 0 { data() } else { Vec::new() };
                w.alltoall((0..workers).map(part).collect()).await.map(drop)
            });
            assert_to_the_nanosecond(time, (p - 1.0) * (ALPHA + n));
        }
    }
}

#[test]
fn collectives_that_only_meet_cost_the_height_of_a_tree_and_all_are_free_alone() {
    for workers in [1].into_iter().chain(COUNTS) {
        let time = micros(&cluster(workers), async |w| {
            let large = Array2::<f32>::ones((50, 50));
            w.barrier().await?;
            w.split(w.rank() % 2).await?;
            w.ensure_same("large", &large).await?;
            w.table("t", large.dim()).init(&large).open().await?;
            w.load_checkpoint::<Array2<f32>, ()>().await?;
            w.checkpoint(&large, &()).await
        });
        assert_to_the_nanosecond(time, 6.0 * (workers as f64).log2().ceil() * ALPHA);
    }
    assert_eq!(allreduce(&cluster(1).allreduce_algorithm(Star), 4000), 0.0);
}

#[test]
fn a_collective_waits_for_its_last_member_and_shares_ports_with_other_traffic() {
    let late = micros(&cluster(4), async |w| {
        w.spend(ms(10 * w.rank() as u64)).await;
        w.barrier().await
    });
    assert_to_the_nanosecond(late, 30_000.0 + 2.0 * ALPHA);
    let queued = micros(&cluster(2), async |w| {
        w.send(1 - w.rank(), 0, vec![0u8; 5000]).await?;
        let [first, second] = [(); 2].map(|()| w.allreduce_owned(vec![0u8; 700], Op::Sum));
        first.await.and(second.await).map(drop)
    });
    assert_to_the_nanosecond(queued, 5000.0 + 2.0 * (ALPHA + 700.0));
    let behind = micros(&cluster(2), async |w| {
        let reduction = w.allreduce_owned(vec![0u8; 700], Op::Sum);
        w.sleep(Duration::from_micros(1)).await;
        w.send(1 - w.rank(), 0, vec![0u8; 50]).await?;
        w.recv_any::<Vec<u8>>(0).await.and(reduction.await).map(drop)
    });
    assert_to_the_nanosecond(behind, (ALPHA + 700.0) + (ALPHA + 50.0));
    let in_pairs = micros(&cluster(8), async |w| w.split(w.rank() / 2).await?.barrier().await);
    assert_to_the_nanosecond(in_pairs, 3.0 * ALPHA + ALPHA);
}

#[test]
fn an_allreduce_is_within_half_a_percent_of_simgrid() {
    let cluster = Cluster::simulated(8).network(Network::new(Duration::from_micros(10), 1.25e9));
    // The times of SimGrid's SMPI 3.32 for this job, in microseconds.
    for (algorithm, theirs) in [(Ring, 145.91), (RecursiveDoubling, 39.87), (Tree, 79.74)] {
        let ours = allreduce(&cluster.clone().allreduce_algorithm(algorithm), 4096);
        assert_near(ours, theirs, 0.005 * theirs);
    }
}

#[test]
fn a_scaled_payload_costs_what_a_large_one_does() -> Result<()> {
    let traffic = |cluster: Cluster<Sim>, len: usize| {
        let run = cluster.run(async |w| {
            let table = w.table::<f32>("t", (4, len / 4)).shards(4).open().await?;
            table.add(Array2::ones(table.shape())).await?;
            table.get().await?;
            w.allreduce(&mut vec![1f32; len], Op::Sum).await?;
            w.send((w.rank() + 1) % 3, 0, vec![1f32; len]).await?;
            w.recv_any::<Vec<f32>>(0).await.map(drop)
        });
        run.map(|run| (run.elapsed(), run.workers().to_vec()))
    };
    assert_eq!(traffic(cluster(3).payload_scale(100.0), 20)?, traffic(cluster(3), 2000)?);
    assert_eq!(traffic(cluster(3).payload_scale(100.0), 16)?, traffic(cluster(3), 1600)?);
    for factor in [-1.0, f64::NAN] {
        assert_refused(traffic(cluster(3).payload_scale(factor), 16), &["payload_scale"]);
    }
    Ok(())
}

#[test]
fn jitter_scales_the_latency_alone_with_one_draw_a_collective() -> Result<()> {
    let cluster = cluster(4).network(network().jitter(Noise::exponential()));
    let run = cluster.allreduce_algorithm(RecursiveDoubling).run(async |w| {
        let mut factors = Vec::new();
        for _ in 0..1000 {
            let start = w.now();
            w.allreduce(&mut [0u8; 100], Op::Sum).await?;
            factors.push(((w.now() - start).as_secs_f64() * 1e6 / 2.0 - 100.0) / ALPHA);
        }
        Ok(ndarray::Array1::from(factors))
    })?;
    let factors = &run.outputs()[0];
    assert!(run.outputs().iter().all(|own| own == factors) && factors.iter().all(|&f| f > -1e-6));
    assert_near(factors.mean().unwrap(), 1.0, 0.1);
    // A draw for each of the two steps would give 0.71.
    assert_near(factors.std(1.0), 1.0, 0.15);
    Ok(())
}

#[test]
fn under_jitter_messages_overtake_other_senders_but_never_their_own() -> Result<()> {
    let cluster = cluster(3).network(network().jitter(Noise::log_normal(2.0)));
    let mut firsts = Vec::new();
    for seed in 0..10 {
        let run = cluster.clone().seed(seed).run(async |w| {
            let (mut next, mut first) = ([0; 3], None);
            for number in 0..40u32 {
                if w.rank() > 0 {
                    w.send(0, 0, number).await?;
                    continue;
                }
                for _ in 1..3 {
                    let (from, number) = w.recv_any::<u32>(0).await?;
                    assert_eq!(number, next[from]);
                    next[from] += 1;
                    first.get_or_insert(from);
                }
            }
            Ok(first)
        })?;
        firsts.extend(run.outputs()[0]);
    }
    assert!(firsts.contains(&1) && firsts.contains(&2), "{firsts:?}");
    Ok(())
}

/// A free network and exponential costs, as the theory assumes.
fn exponential(workers: usize) -> Cluster<Sim> {
    Cluster::simulated(workers).network(Network::ideal()).noise(Noise::exponential())
}

fn harmonic(n: usize) -> f64 {
    (1..=n).map(|i| 1.0 / i as f64).sum()
}

const STEPS: u32 = 1000;
const SECOND: Duration = ms(1000);

#[test]
fn a_bsp_step_takes_the_harmonic_number_times_the_mean() -> Result<()> {
    for p in [2, 5, 16] {
        let run = exponential(p).run(async |w| {
            let table = w.table("t", (1, 1)).consistency(Consistency::Bsp).open().await?;
            for _ in 0..STEPS {
                w.spend(SECOND).await;
                table.add(array![[1u32]]).await?;
            }
            Ok(())
        })?;
        // Three standard errors: the slowest of any number has a deviation below 1.3.
        assert_near((run.elapsed() / STEPS).as_secs_f64(), harmonic(p), 0.12);
    }
    Ok(())
}

#[test]
fn an_async_update_is_stale_by_one_less_than_the_workers() -> Result<()> {
    for p in [2, 5, 12] {
        let run = exponential(p).run(async |w| {
            let updates = w.table::<u32>("updates", (1, 1)).open().await?;
            while w.now() < 300 * SECOND {
                let read = updates.get().await?.sum();
                w.spend(SECOND).await;
                w.record("staleness", read.into(), updates.peek().await?.sum() - read);
                updates.add(array![[1]]).await?;
            }
            Ok(())
        })?;
        let points = run.series("staleness")?;
        let mean = points.iter().map(|point| point.value).sum::<f64>() / points.len() as f64;
        assert_near(mean / (p - 1) as f64, 1.0, 0.02);
    }
    Ok(())
}

#[test]
fn the_first_k_of_p_take_a_difference_of_harmonic_numbers() -> Result<()> {
    const P: usize = 6;
    let run = exponential(P + 1).run(async |w| {
        let mut waits = [Duration::ZERO; P];
        for _ in 0..STEPS {
            let start = w.now();
            if w.rank() == 0 {
                for wait in &mut waits {
                    w.recv_any::<u8>(0).await?;
                    *wait += w.now() - start;
                }
            } else {
                w.spend(SECOND).await;
                w.send(0, 0, 0u8).await?;
            }
            w.barrier().await?;
        }
        Ok(waits)
    })?;
    for (k, wait) in (1..).zip(run.outputs()[0]) {
        let expected = harmonic(P) - harmonic(P - k);
        assert_near((wait / STEPS).as_secs_f64(), expected, 0.1 * expected);
    }
    Ok(())
}

#[test]
fn the_best_checkpoint_interval_is_where_youngs_formula_puts_it() -> Result<()> {
    let (cost, between_crashes, step, work) = (1, 200, 5, 16_000);
    let cluster = Cluster::simulated(3).network(Network::ideal()).restart_delay(Duration::ZERO);
    let cluster = cluster.recovery(Recovery::Replay).random_crashes(between_crashes * SECOND);
    let overhead = |interval: u32| {
        let run = cluster.run(async |w| {
            let (start, ()) = w.load_checkpoint().await?.unwrap_or((0, ()));
            for round in start..work / interval {
                for _ in 0..interval / step {
                    w.spend(step * SECOND).await;
                    w.barrier().await?;
                }
                w.spend(cost * SECOND).await;
                w.checkpoint(&(round + 1), &()).await?;
            }
            Ok(())
        });
        run.map(|run| run.elapsed().as_secs_f64() / f64::from(work) - 1.0)
    };
    let young = (2 * cost * between_crashes).isqrt();
    let [often, best, seldom] = [overhead(young / 4)?, overhead(young)?, overhead(young * 4)?];
    println!("overheads: {often} {best} {seldom}");
    // To first order the overhead is C/T + T/2M: 10% at the best interval, 21% at both others.
    assert_near(best, 0.10, 0.02);
    assert!(often > 1.5 * best && seldom > 1.5 * best);
    Ok(())
}
