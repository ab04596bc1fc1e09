//! A dozen trainers of the usual kinds, each on a cluster with its own troubles.

use crate::common::{bits, ms, real};
use crate::{assert_released, fingerprint};
use std::{fmt::Debug, time::Duration};
use trainyard::kernels::{Max, SumSquares};
use trainyard::ndarray::{Array1, Array2, Axis};
use trainyard::{
    AllreduceAlgorithm, Cluster, Consistency, Crash, Network, Noise, Op, Recovery, Result,
};
use trainyard::{Sim, Updater, Value, Worker, half::bf16};

fn pin<T: Debug + Send>(
    case: &str,
    cluster: Cluster<Sim>,
    trainer: impl AsyncFn(Worker) -> Result<T> + Sync,
) -> Result<()> {
    assert_released(case, &fingerprint(&[cluster.keep_timeline(true).run(trainer)?])?);
    Ok(())
}

fn jittery() -> Network {
    Network::ethernet_10g().jitter(Noise::log_normal(0.7))
}

fn noisy(workers: usize, seed: u64) -> Cluster<Sim> {
    Cluster::simulated(workers).seed(seed).network(jittery()).noise(Noise::log_normal(0.3))
}

fn gradient(w: &Worker, step: u64, weights: &[f32]) -> Vec<f32> {
    let stream = 1000 * w.rank() + step as usize;
    weights.iter().enumerate().map(|(i, weight)| weight - real(stream, i) as f32).collect()
}

async fn data_parallel(w: Worker) -> Result<Vec<f32>> {
    let (mut weights, ()) = w.load_checkpoint().await?.unwrap_or((vec![0.0; 300], ()));
    for step in w.version()..12 {
        let mut gradient = gradient(&w, step, &weights);
        w.spend(ms(3)).await;
        w.allreduce(&mut gradient, Op::Mean).await?;
        weights.iter_mut().zip(gradient).for_each(|(weight, g)| *weight -= 0.1 * g);
        w.record("first weight", step, weights[0]);
        w.checkpoint(&weights, &()).await?;
    }
    Ok(weights)
}

async fn parameter_server(w: Worker, rule: Consistency, updater: Updater) -> Result<Vec<f32>> {
    let table = w.table::<f32>("weights", (12, 8)).consistency(rule).updater(updater);
    let table = table.shards(3).open().await?;
    w.load_checkpoint::<(), ()>().await?;
    for round in w.version()..4 {
        for step in 3 * round..3 * round + 3 {
            let weights = Vec::from_iter(table.get().await?);
            w.spend(ms(1)).await;
            let delta = Array2::from_shape_vec((12, 8), gradient(&w, step, &weights))?;
            table.add_async(delta).await?;
        }
        w.record("norm", round, table.aggregate(SumSquares).await?);
        w.checkpoint(&(), &()).await?;
    }
    Ok(Vec::from_iter(table.get().await?))
}

#[test]
fn data_parallelism_with_noise_and_a_straggler() -> Result<()> {
    pin("straggler", noisy(6, 1).straggler(2, 2.5), data_parallel)
}

#[test]
fn data_parallelism_under_random_crashes() -> Result<()> {
    pin(
        "random crashes",
        noisy(5, 2).recovery(Recovery::Replay).random_crashes(ms(15)).restart_delay(ms(4)),
        data_parallel,
    )
}

#[test]
fn a_scaled_ring_under_planned_crashes() -> Result<()> {
    let cluster = noisy(7, 3).allreduce_algorithm(AllreduceAlgorithm::Ring).payload_scale(1e4);
    let cluster = cluster.recovery(Recovery::Replay);
    let crashes = [Crash::at_call(0, 5), Crash::after_call(3, 8), Crash::at_time(6, ms(90))];
    pin("scaled ring", crashes.into_iter().fold(cluster, Cluster::crash), data_parallel)
}

#[test]
fn a_bsp_table_with_adam_and_a_crash() -> Result<()> {
    let cluster = noisy(4, 4).recovery(Recovery::Replay).crash(Crash::at_version(1, 2, 0, 0));
    pin("bsp", cluster, async |w| parameter_server(w, Consistency::Bsp, Updater::adam(0.1)).await)
}

#[test]
fn a_stale_table_with_a_straggler() -> Result<()> {
    let trainer = async |w| parameter_server(w, Consistency::Ssp(1), Updater::adagrad(0.3)).await;
    pin("ssp", noisy(5, 5).straggler(0, 4.0).payload_scale(300.0), trainer)
}

#[test]
fn an_async_table_under_random_crashes() -> Result<()> {
    let cluster =
        noisy(4, 6).noise(Noise::exponential()).recovery(Recovery::Replay).random_crashes(ms(8));
    pin("async", cluster.restart_delay(ms(1)), async |w| {
        parameter_server(w, Consistency::Async, Updater::momentum(0.05, 0.9)).await
    })
}

#[test]
fn sparse_rows_of_half_precision_past_the_send_window() -> Result<()> {
    pin("sparse", noisy(3, 7), async |w| {
        let table = w.table::<bf16>("rows", (50, 4)).shards(4).open().await?;
        for step in 0..1500 {
            let rows = [0, 1].map(|i| bits(w.rank(), 2 * step + i) as usize % 50);
            let delta = Array2::from_elem((2, 4), bf16::from_f64(real(w.rank(), step)));
            table.add_rows_async(&rows, delta).await?;
        }
        table.add_replicated(Array1::from_elem(4, bf16::ONE), Axis(0)).await?;
        table.flush().await?;
        let picked = table.select_per_row(&[2; 50]).await?.to_vec();
        Ok((picked, table.aggregate_axis(Axis(1), Max).await?.to_vec()))
    })
}

#[test]
fn a_pipeline_of_messages() -> Result<()> {
    pin(
        "pipeline",
        noisy(4, 8).straggler(2, 1.5).recovery(Recovery::Replay).crash(Crash::at_call(1, 9)),
        async |w| {
            let mut last = vec![0.0; 2000];
            for batch in 0..10 {
                let input = if w.rank() > 0 { w.recv(w.rank() - 1, 0).await? } else { last };
                last = gradient(&w, batch, &input);
                w.spend(Duration::from_micros(200)).await;
                if w.rank() < 3 {
                    w.send(w.rank() + 1, 0, last.clone()).await?;
                }
            }
            Ok(last)
        },
    )
}

#[test]
fn a_server_that_waits_for_clients_until_a_deadline() -> Result<()> {
    pin("deadline", noisy(7, 9).noise(Noise::exponential()), async |w| {
        let mut heard = Vec::new();
        for round in 0..5 {
            let mut model = (round, heard.len());
            w.broadcast_value(&mut model, 0).await?;
            if w.rank() > 0 {
                w.spend(ms(2)).await;
                w.send(0, round, Value(model)).await?;
                continue;
            }
            let end = w.now() + ms(3);
            while let Some(update) = w.recv_any_until::<Value<(u32, usize)>>(round, end).await? {
                heard.push(update);
            }
        }
        Ok(heard)
    })
}

#[test]
fn a_sharded_optimiser_with_overlapped_buckets() -> Result<()> {
    pin("sharded", noisy(6, 10).payload_scale(500.0), async |w| {
        let mut weights = vec![0.5; 200];
        for step in 0..6 {
            let bucket = w.reduce_scatter(gradient(&w, step, &weights), Op::Sum);
            let loss = w.allreduce_owned(weights[w.rank()], Op::Max);
            w.compute(ms(1), || ()).await;
            weights = w.allgather(bucket.await?).await?.concat();
            w.record("loss", step, loss.await?);
        }
        w.ensure_same("weights", &weights).await?;
        Ok(weights)
    })
}

#[test]
fn a_grid_of_split_worlds() -> Result<()> {
    pin("grid", noisy(12, 11).allreduce_algorithm(AllreduceAlgorithm::Tree), async |w| {
        let (row, column) = (w.split(w.rank() / 4).await?, w.split(w.rank() % 4).await?);
        let mut weights = vec![1.0; 500];
        for step in 0..4 {
            w.spend(ms(1)).await;
            weights = row.allreduce_owned(gradient(&w, step, &weights), Op::Sum).await?;
            column.broadcast(&mut weights, step as usize % 3).await?;
        }
        w.barrier().await?;
        Ok(weights)
    })
}

#[test]
fn tokens_routed_to_experts() -> Result<()> {
    pin("experts", noisy(5, 12).payload_scale(2000.0).straggler(4, 3.0), async |w| {
        let mut tokens = vec![w.rank() as f32];
        for step in 0..4 {
            let part = |to: usize| {
                vec![tokens.iter().sum::<f32>(); bits(w.rank() + 9 * to, step) as usize % 40]
            };
            tokens = w.alltoall((0..5).map(part).collect()).await?.concat();
            w.spend(Duration::from_micros(10 * tokens.len() as u64)).await;
        }
        Ok(tokens)
    })
}
