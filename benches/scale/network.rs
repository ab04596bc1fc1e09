//! What it costs to simulate links that are shared.

use std::time::Duration;

use trainyard::{Cluster, Link, Network, Op, Result, Worker};

use crate::common::{self, Bounds, MIB};
use crate::growth::tenfold;

/// Payloads of 100 bytes count as 100 MB.
const SCALE: f64 = 1e6;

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
    bounds.at_most(what, best * 1e3, 500.0, "ms");
    bounds.at_most(&format!("{what}, peak memory"), common::peak_memory()? / MIB, 200.0, "MiB");
    Ok(())
}

/// The flows are all under way at once, but start at different times, so that each start and each
/// end changes the speed of all that share a link with it.
pub fn flows(bounds: &mut Bounds) -> Result<()> {
    let uplink = Link::new(Duration::from_millis(25), 1.25e8);
    tenfold(bounds, "flows on one uplink", 1000, |flows| {
        let network = Network::dgx_h100().sites(flows, uplink.clone());
        time_messages(network, 2 * flows, |rank| (rank < flows).then_some(flows + rank))
    })?;
    tenfold(bounds, "flows to one worker", 1000, |flows| {
        time_messages(Network::dgx_h100(), flows + 1, |rank| (rank > 0).then_some(0))
    })?;
    tenfold(bounds, "flows to the next node", 1000, |flows| {
        time_messages(Network::dgx_h100(), flows, |rank| Some((rank + 8) % flows))
    })
}

/// Times a run in which each worker that has a `receiver` sends it one message.
fn time_messages(
    network: Network,
    workers: usize,
    receiver: impl Fn(usize) -> Option<usize> + Sync,
) -> Result<f64> {
    let mut expected = vec![0; workers];
    (0..workers).filter_map(&receiver).for_each(|rank| expected[rank] += 1);
    let trainer = async |worker: Worker| {
        worker.sleep(Duration::from_nanos(10 * worker.rank() as u64)).await;
        if let Some(to) = receiver(worker.rank()) {
            worker.send(to, 0, vec![0u8; 100]).await?;
        }
        for _ in 0..expected[worker.rank()] {
            worker.recv_any::<Vec<u8>>(0).await?;
        }
        Ok(())
    };
    let cluster = Cluster::simulated(workers).network(network).payload_scale(SCALE);
    common::seconds(|| cluster.run(trainer).map(drop))
}
