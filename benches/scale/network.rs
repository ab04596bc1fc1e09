//! What it costs to simulate links that are shared.

use std::time::Duration;

use trainyard::{Cluster, Link, Network, Op, Result, Worker};

use crate::common::{self, Bounds, MIB};
use crate::growth::{IN_STEP, tenfold};

/// Payloads of 100 bytes count as 100 MB.
const SCALE: f64 = 1e6;
/// The workers that the flows go between.
const WORKERS: usize = 256;

/// The time is that of the whole run, with its start and its two splits.
pub fn step_in_nodes(bounds: &mut Bounds) -> Result<()> {
    let trainer = async |worker: Worker| {
        let node = worker.split(worker.rank() / 8).await?;
        let position = worker.split(worker.rank() % 8).await?;
        let sums = node.allreduce_owned(vec![1u32; 25], Op::Sum).await?;
        assert_eq!(position.allreduce_owned(sums, Op::Sum).await?, [16_384; 25]);
        Ok(())
    };
    let cluster = Cluster::simulated(16_384).network(Network::dgx_h100()).payload_scale(SCALE);
    let mut best = f64::INFINITY;
    for _ in 0..3 {
        best = best.min(common::seconds(|| cluster.run(trainer).map(drop))?);
    }
    let what = "simulator: a step of 16,384 workers in nodes of 8";
    bounds.at_most(what, best * 1e3, 600.0, "ms");
    bounds.at_most(&format!("{what}, peak memory"), common::peak_memory()? / MIB, 120.0, "MiB");
    Ok(())
}

/// The flows are all under way at once, but start at different times, so that each start and each
/// end changes the speed of all that share a link with it. The number of workers stays the same.
pub fn flows(bounds: &mut Bounds) -> Result<()> {
    const HALF: usize = WORKERS / 2;
    let uplink = Link::new(Duration::from_millis(25), 1.25e8);
    tenfold(bounds, "flows on one uplink", 2560, IN_STEP, |flows| {
        let network = Network::dgx_h100().sites(HALF, uplink.clone());
        time_messages(network, flows, |flow| (flow % HALF, HALF + flow / HALF % HALF))
    })?;
    tenfold(bounds, "flows to one worker", 2560, IN_STEP, |flows| {
        time_messages(Network::dgx_h100(), flows, |flow| (1 + flow % (WORKERS - 1), 0))
    })?;
    tenfold(bounds, "flows to the next node", 2560, IN_STEP, |flows| {
        time_messages(Network::dgx_h100(), flows, |flow| (flow % WORKERS, (flow + 8) % WORKERS))
    })
}

/// The worst case, in which every flow has a speed of its own, so that time grows faster than the flows.
pub fn all_pairs(bounds: &mut Bounds) -> Result<()> {
    tenfold(bounds, "flows between all pairs", 2560, 40.0, |flows| {
        let ends = |flow| (flow % WORKERS, (flow + 1 + flow / WORKERS) % WORKERS);
        time_messages(Network::dgx_h100(), flows, ends)
    })
}

/// Times a run of so many messages, whose senders and receivers `ends` gives.
fn time_messages(
    network: Network,
    flows: usize,
    ends: impl Fn(usize) -> (usize, usize),
) -> Result<f64> {
    let (mut sends, mut receives) = (vec![Vec::new(); WORKERS], [0; WORKERS]);
    for flow in 0..flows {
        let (from, to) = ends(flow);
        sends[from].push((Duration::from_nanos(flow as u64), to));
        receives[to] += 1;
    }
    let trainer = async |worker: Worker| {
        for &(time, to) in &sends[worker.rank()] {
            worker.sleep(time - worker.now()).await;
            worker.send(to, 0, vec![0u8; 100]).await?;
        }
        for _ in 0..receives[worker.rank()] {
            worker.recv_any::<Vec<u8>>(0).await?;
        }
        Ok(())
    };
    let cluster = Cluster::simulated(WORKERS).network(network).payload_scale(SCALE);
    common::seconds(|| cluster.run(trainer).map(drop))
}
