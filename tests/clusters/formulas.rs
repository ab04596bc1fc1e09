//! A transfer that is alone, against the formulas of `docs/simulator.md` and against measurements.

use std::time::Duration;

use trainyard::calibration::Pattern::*;
use trainyard::ndarray::Array2;
use trainyard::{AllreduceAlgorithm, Cluster, ErrorKind, Link, Network, Op, Result};

use crate::assert_close;
use crate::common::{assert_error, ms};
use crate::probe::seconds;

const NEAR: f64 = 1e-6;
const FAR: f64 = 1e-5;

fn link(latency: f64, rate: f64) -> Link {
    Link::new(Duration::from_secs_f64(latency), rate)
}

/// Nodes of 4, with 100 GB/s inside and two ports of 1 GB/s.
fn nodes() -> Network {
    Network::nodes(4, link(NEAR, 1e11), link(FAR, 1e9).ports(2))
}

#[test]
fn each_collective_takes_its_formulas_time() -> Result<()> {
    let n = 1.2e9;
    let round = 9.0 * NEAR + 2.0 * FAR;
    for (pattern, shape, expected) in [
        (Message, (1, 2), NEAR + n / 1e11),
        (Message, (2, 1), FAR + n / 1e9),
        (Allreduce, (1, 4), 6.0 * NEAR + 1.5 * n / 1e11),
        (Allreduce, (3, 4), 2.0 * round + 2.0 * 11.0 / 12.0 * n / 2e9),
        // A node's one member drives one port.
        (Allreduce, (3, 1), 4.0 * FAR + 2.0 * 2.0 / 3.0 * n / 1e9),
        (Allgather, (3, 4), round + 11.0 / 12.0 * n / 2e9),
        (ReduceScatter, (3, 4), round + 11.0 / 12.0 * n / 2e9),
        (Broadcast, (3, 4), round + n / 2e9),
        (Alltoall, (1, 4), 4.0 * NEAR + 0.75 * n / 1e11),
        (Alltoall, (3, 4), 4.0 * NEAR + 4.0 * FAR + 4.0 * 8.0 / 12.0 * n / 2e9),
        // The tree.
        (Meeting, (16, 4), 2.0 * (3.0 * NEAR + 4.0 * FAR)),
        (Allreduce, (1, 1), 0.0),
    ] {
        println!("{pattern} on {shape:?}");
        assert_close(seconds(&nodes(), pattern, shape, n)?, expected);
    }
    let tree = 2.0 * (3.0 * NEAR + 4.0 * FAR) + 2.0 / 0.6 * 1000.0 / 2e9;
    assert_close(seconds(&nodes(), Allreduce, (16, 4), 1000.0)?, tree);
    Ok(())
}

#[test]
fn a_partly_full_node_binds_its_group_and_a_chosen_algorithm_counts() -> Result<()> {
    let time = |algorithm| {
        let cluster = Cluster::simulated(5).network(nodes()).allreduce_algorithm(algorithm);
        let run = cluster
            .payload_scale(1e7)
            .run(async |w| w.allreduce_owned(vec![0u8; 100], Op::Max).await);
        run.map(|run| run.elapsed().as_secs_f64())
    };
    // The fifth worker has a node to itself, and so only one port.
    assert_close(time(AllreduceAlgorithm::Ring)?, 2.0 * (3.0 * NEAR + FAR) + 1.6);
    assert_close(time(AllreduceAlgorithm::Tree)?, 2.0 * (3.0 * NEAR + FAR) + 1.0 / 0.6);
    Ok(())
}

#[test]
fn only_what_must_cross_an_uplink_does() -> Result<()> {
    let fast = Network::nodes(4, link(0.0, f64::INFINITY), link(0.0, f64::INFINITY));
    let network = fast.sites(8, link(0.025, 1e8));
    let n = 2.4e9;
    for (pattern, shape, expected) in [
        (Allreduce, (2, 4), 0.0),
        (Allreduce, (6, 4), 4.0 * 0.025 + 2.0 * 2.0 / 3.0 * n / 1e8),
        (Allgather, (6, 4), 2.0 * 0.025 + 2.0 / 3.0 * n / 1e8),
        // The last site has a third of the members, and needs the parts of all the others.
        (Allgather, (3, 4), 0.025 + 2.0 / 3.0 * n / 1e8),
        (Broadcast, (6, 4), 2.0 * 0.025 + n / 1e8),
        (Alltoall, (4, 4), 0.025 + 8.0 * 0.5 * n / 1e8),
        (Meeting, (8, 4), 2.0 * 0.025),
    ] {
        println!("{pattern} on {shape:?}");
        assert_close(seconds(&network, pattern, shape, n)?, expected);
    }
    Ok(())
}

#[test]
fn a_server_sits_in_a_node_and_is_far_from_the_others() -> Result<()> {
    let run = Cluster::simulated(8).network(nodes()).run(async |w| {
        let table = w.table::<u8>("t", (1000, 1000)).shards(1).open().await?;
        w.sleep(ms(10) * w.rank() as u32).await;
        let start = w.now();
        table.add(Array2::ones((1000, 1000))).await?;
        Ok((w.now() - start).as_secs_f64())
    })?;
    assert_close(run.outputs()[3], 2.0 * NEAR + 1e6 / 1e11);
    assert_close(run.outputs()[4], 2.0 * FAR + 1e6 / 1e9);
    Ok(())
}

/// Microseconds that nccl-tests measured. The rows of one node are NVIDIA's, from
/// ai-dynamo/aiconfigurator at 095f58a, and those of ten are from xxrjun/nccl-tests-cluster at
/// 455de4f. Both are under the Apache License 2.0.
#[test]
fn the_presets_come_near_to_measured_times() -> Result<()> {
    let a100 = Network::dgx_a100();
    let h100 = Network::dgx_h100();
    let measured = [
        (&a100, Allreduce, (1, 8), 4u64 << 10, 21.43),
        (&a100, Allreduce, (1, 8), 1 << 20, 38.85),
        (&a100, Allreduce, (1, 8), 256 << 20, 2182.5),
        (&a100, Allgather, (1, 8), 32 << 20, 217.6),
        (&a100, ReduceScatter, (1, 8), 256 << 20, 1149.5),
        (&a100, Alltoall, (1, 8), 1 << 20, 25.81),
        (&h100, Allreduce, (1, 2), 4 << 10, 6.46),
        (&h100, Allreduce, (1, 2), 256 << 20, 881.29),
        (&h100, Alltoall, (1, 2), 32 << 20, 81.24),
        (&h100, Allreduce, (10, 8), 64 << 20, 939.84),
        (&h100, Allgather, (10, 8), 1_073_740_800, 4001.4),
        (&h100, Allgather, (10, 8), 17_179_868_160, 52_314.0),
    ];
    for (network, pattern, shape, bytes, micros) in measured {
        let simulated = 1e6 * seconds(network, pattern, shape, bytes as f64)?;
        let error = (simulated / micros - 1.0).abs();
        assert!(error < 0.25, "{pattern} of {bytes} on {shape:?}: {simulated} µs, not {micros}");
    }
    Ok(())
}

#[test]
fn a_network_that_makes_no_sense_is_refused_and_an_endless_one_times_out() {
    let good = link(FAR, 1e9);
    let run = |network| {
        Cluster::simulated(9).network(network).run(async |w| w.allreduce_owned(1, Op::Sum).await)
    };
    for (network, words) in [
        (Network::nodes(0, good.clone(), good.clone()), "workers_per_node is 0"),
        (Network::nodes(2, link(FAR, f64::NAN), good.clone()), "inside.bytes_per_second is NaN"),
        (Network::nodes(2, good.clone(), good.clone().ports(0)), "between.ports is 0"),
        (nodes().sites(0, good.clone()), "workers_per_site is 0"),
        (nodes().sites(6, good.clone()), "whole nodes of 4"),
        (nodes().sites(4, link(FAR, -1.0)), "uplink.bytes_per_second is -1"),
        (nodes().sites(4, good.clone()).sites(8, good.clone()), "given twice"),
    ] {
        assert_error(run(network), ErrorKind::InvalidInput, &[words]);
    }
    for endless in [link(FAR, 5e-324), Link::new(Duration::MAX, 1e9)] {
        assert_error(run(nodes().sites(4, endless.clone())), ErrorKind::TimeLimit, &[]);
        assert_error(run(Network::nodes(2, good.clone(), endless)), ErrorKind::TimeLimit, &[]);
    }
    let vast = Network::nodes(usize::MAX, good.clone(), good.clone().ports(usize::MAX));
    assert_eq!(run(vast.sites(usize::MAX, good)).unwrap().outputs(), [9; 9]);
}
