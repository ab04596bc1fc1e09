//! Transfers that cross a link at once.

use std::time::Duration;

use trainyard::ndarray::Array2;
use trainyard::{Cluster, Consistency, Link, Network, Noise, Op, Result, Run, Sim, Worker};

use crate::assert_close;
use crate::common::ms;

/// Two sites of 8. A byte takes a microsecond on an uplink, and no time elsewhere.
fn two_sites() -> Cluster<Sim> {
    Cluster::simulated(16).network(Network::ideal().sites(8, Link::new(ms(1), 1e6)))
}

/// Sends each of `messages`, a sender, a receiver and a size, at once. Each worker returns when it
/// had all of its own.
fn exchange(cluster: Cluster<Sim>, messages: &[(usize, usize, usize)]) -> Result<Run<Duration>> {
    cluster.run(async |w| {
        for &(_, to, bytes) in messages.iter().filter(|message| message.0 == w.rank()) {
            w.send(to, 0, vec![0u8; bytes]).await?;
        }
        for &(from, _, bytes) in messages.iter().filter(|message| message.1 == w.rank()) {
            assert_eq!(w.recv::<Vec<u8>>(from, 0).await?.len(), bytes, "out of order");
        }
        Ok(w.now())
    })
}

#[test]
fn eight_equal_flows_end_together_after_eight_times_as_long() -> Result<()> {
    assert_eq!(exchange(two_sites(), &[(0, 8, 5000)])?.outputs()[8], ms(1 + 5));
    let eight = Vec::from_iter((0..8).map(|rank| (rank, rank + 8, 5000)));
    assert_eq!(exchange(two_sites(), &eight)?.outputs()[8..], [ms(1 + 8 * 5); 8]);
    // The other direction is another link.
    let run = exchange(two_sites(), &[(0, 8, 5000), (9, 1, 5000)])?;
    assert_eq!([run.outputs()[8], run.outputs()[1]], [ms(1 + 5); 2]);
    Ok(())
}

#[test]
fn a_small_message_passes_another_pairs_large_one_but_not_its_own_pairs() -> Result<()> {
    let run = exchange(two_sites(), &[(0, 8, 900_000), (1, 9, 1000)])?;
    assert_eq!(run.outputs()[8..10], [ms(1 + 901), ms(1 + 2)]);
    let shrinking = [(0, 8, 9000), (0, 8, 1000), (0, 8, 0), (0, 8, 10)];
    assert_eq!(exchange(two_sites(), &shrinking)?.outputs()[8], Duration::from_micros(11_010));
    for seed in 0..20 {
        let network = Network::dgx_a100().jitter(Noise::exponential());
        exchange(two_sites().network(network).seed(seed), &shrinking)?;
    }
    Ok(())
}

#[test]
fn a_nodes_ports_are_a_pool_of_which_a_worker_drives_one() -> Result<()> {
    let free = Link::new(Duration::ZERO, f64::INFINITY);
    let cluster = two_sites().network(Network::nodes(4, free, Link::new(ms(1), 1e6).ports(2)));
    let last = |messages: &[_]| exchange(cluster.clone(), messages).map(|run| run.elapsed());
    assert_eq!(last(&[(0, 4, 6000), (1, 8, 6000)])?, ms(1 + 6));
    assert_eq!(last(&[(0, 4, 6000), (0, 8, 6000)])?, ms(1 + 12));
    assert_eq!(last(&[(0, 4, 6000), (1, 8, 6000), (2, 12, 6000)])?, ms(1 + 9));
    Ok(())
}

#[test]
fn an_allreduce_over_four_sites_takes_as_long_as_64_groups_that_share_the_uplinks() -> Result<()> {
    let inside = Link::new(Duration::from_micros(5), 50e9);
    let uplink = Link::new(ms(25), 1.25e8);
    let flat = Network::new(Duration::from_micros(5), 50e9);
    for site in [flat, Network::nodes(8, inside.clone(), inside.ports(8))] {
        let cluster = Cluster::simulated(256).network(site.sites(64, uplink.clone()));
        let cluster = cluster.payload_scale(2e9 / 6400.0);
        let model = || vec![0u8; 6400];
        let plain = cluster.run(async |w| w.allreduce_owned(model(), Op::Max).await)?;
        let by_hand = cluster.run(async |w| {
            let site = w.split(w.rank() / 64).await?;
            let peers = w.split(w.rank() % 64).await?;
            let part = site.reduce_scatter(model(), Op::Max).await?;
            site.allgather(peers.allreduce_owned(part, Op::Max).await?).await
        })?;
        for time in [plain.elapsed(), by_hand.elapsed()] {
            println!("{time:?}");
            assert!((24.0..25.0).contains(&time.as_secs_f64()), "{time:?}");
        }
    }
    Ok(())
}

#[test]
fn jitter_varies_the_latency_alone() -> Result<()> {
    let network = Network::ideal().sites(8, Link::new(ms(1), 1e6)).jitter(Noise::exponential());
    let mut total = Duration::ZERO;
    for seed in 0..200 {
        let run = exchange(two_sites().network(network.clone()).seed(seed), &[(0, 8, 50_000)])?;
        assert_ne!(run.elapsed(), ms(51));
        total += run.elapsed().checked_sub(ms(50)).expect("the transfer takes 50 ms");
    }
    // Four standard deviations.
    assert!(total.abs_diff(ms(200)) < ms(57), "{total:?}");
    Ok(())
}

#[test]
fn usage_adds_up_to_the_bytes_that_crossed_and_is_in_the_trace() -> Result<()> {
    let messages = [(0, 8, 9000), (1, 9, 1000)];
    assert!(exchange(two_sites(), &messages)?.link_usage().is_empty());
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("trace.json");
    let network = Network::new(Duration::ZERO, 1e7).sites(8, Link::new(ms(1), 1e6));
    let run = exchange(two_sites().network(network).trace_to(&file), &messages)?;
    let [inside, between] = run.link_usage() else { panic!("{:?}", run.link_usage()) };
    assert_eq!((inside.level, between.level), ("inside sites", "between sites"));
    // One uplink sends and the other receives: two of four links.
    assert_eq!(between.steps, [(ms(0), 0.0), (ms(1), 0.5), (ms(11), 0.0)]);
    let busy =
        inside.steps.windows(2).map(|pair| (pair[1].0 - pair[0].0).as_secs_f64() * pair[0].1);
    assert_close(busy.sum::<f64>() * 32.0, 2.0 * 10_000.0 / 1e7);

    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(file)?).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let counts = events.filter(|event| event["ph"] == "C" && event["name"] == "between sites");
    let points =
        counts.map(|event| [&event["ts"], &event["args"]["% busy"]].map(|x| x.as_f64().unwrap()));
    assert_eq!(Vec::from_iter(points), [[0.0, 0.0], [1000.0, 50.0], [11_000.0, 0.0]]);
    Ok(())
}

/// Has collectives overtake each other, and messages and adds under way at its checkpoints.
async fn busy_trainer(w: Worker) -> Result<(u64, u64)> {
    let table = w.table::<u64>("t", (4, 50)).shards(2).consistency(Consistency::Bsp).open().await?;
    let (start, mut total) = w.load_checkpoint::<u64, u64>().await?.unwrap_or((0, 0));
    for step in start..2 {
        let large = w.allreduce_owned(vec![step + 1; 500], Op::Sum);
        let small = w.allreduce_owned(1u64, Op::Sum);
        w.send((w.rank() + 1) % 4, 0, vec![step; 300]).await?;
        table.add_async(Array2::ones((4, 50))).await?;
        total += small.await? + large.await?[0];
        total += w.recv::<Vec<u64>>((w.rank() + 3) % 4, 0).await?[0];
        w.checkpoint(&(step + 1), &total).await?;
    }
    Ok((total, table.get().await?[[3, 0]]))
}

#[test]
fn the_searches_work_on_shared_links() -> Result<()> {
    let link = |rate| Link::new(Duration::from_micros(10), rate);
    let network = Network::nodes(1, link(1e9), link(1e8)).sites(2, link(1e6));
    let cluster = Cluster::simulated(4).network(network);
    cluster.explore(40, busy_trainer, |run| {
        assert_eq!(run.outputs(), [(21, 8); 4]);
        Ok(())
    })?;
    cluster.crash_everywhere(busy_trainer)?;
    cluster.check_determinism(busy_trainer)?;
    Ok(())
}
