//! How long the simulator takes for one collective of any size. `benches/networks.rs` uses it too.

use trainyard::calibration::Pattern;
use trainyard::{Cluster, Error, Network, Op, Result, Worker};

/// The seconds for `bytes` among the first `each` workers of each of `nodes` nodes.
pub fn seconds(
    network: &Network,
    pattern: Pattern,
    (nodes, each): (usize, usize),
    bytes: f64,
) -> Result<f64> {
    let node_size = network.workers_per_node().unwrap_or(each);
    let parts = match pattern {
        Pattern::Allgather | Pattern::Alltoall => nodes * each,
        _ => 1,
    };
    let trainer = async |all: Worker| {
        let takes_part = all.rank() % node_size < each;
        let w = all.split(usize::from(takes_part)).await?.scaled(bytes / parts as f64);
        let start = w.now();
        let mut part = vec![0u8];
        match pattern {
            _ if !takes_part => {}
            Pattern::Meeting => w.barrier().await?,
            Pattern::Allreduce => w.allreduce(&mut part, Op::Max).await?,
            Pattern::Allgather => drop(w.allgather(part).await?),
            Pattern::ReduceScatter => drop(w.reduce_scatter(part, Op::Max).await?),
            Pattern::Alltoall => drop(w.alltoall(vec![part; parts]).await?),
            Pattern::Broadcast => w.broadcast(&mut part, 0).await?,
            Pattern::Message if w.rank() == 0 => w.send(1, 0, part).await?,
            Pattern::Message => drop(w.recv::<Vec<u8>>(0, 0).await?),
            _ => return Err(Error::other(format!("{pattern} cannot be timed here"))),
        }
        Ok((w.now() - start).as_secs_f64())
    };
    let cluster = Cluster::simulated(nodes * node_size).network(network.clone());
    let run = cluster.run(trainer)?;
    Ok(run.into_outputs().into_iter().fold(0.0, f64::max))
}
