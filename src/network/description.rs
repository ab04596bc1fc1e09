//! A network as its user describes it, and the check that the description makes sense.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::link::{Link, Wire};
use super::nodes::{MAX_MEASURED_WORKERS, Measured, Nodes, Tuning};
use super::traffic::Pattern;
use crate::error::{Error, Result};
use crate::noise::Noise;

/// The simulated network: flat, or made of nodes, and in one site or several.
///
/// ```
/// use std::time::Duration;
/// use trainyard::{Cluster, Network};
///
/// let slow = Network::new(Duration::from_millis(10), 1e6);
/// let run = Cluster::simulated(2).network(slow).run(async |w| match w.rank() {
///     0 => w.send(1, 0, vec![0u8; 5000]).await,
///     _ => w.recv::<Vec<u8>>(0, 0).await.map(drop),
/// })?;
/// assert_eq!(run.elapsed(), Duration::from_millis(10 + 5));
/// # trainyard::Result::<()>::Ok(())
/// ```
///
/// Ranks fill nodes and sites in order, and the last may be partly full. Server i sits in node
/// i mod nodes and shares its ports. With nodes or sites, transfers that cross one link at once
/// share it; on a flat network they queue.
#[derive(Clone, Debug)]
pub struct Network {
    pub(super) site: Interior,
    /// There is one for each call of `sites`. More than one fails the check.
    pub(super) uplinks: Vec<Uplinks>,
    pub(crate) jitter: Option<Noise>,
}

/// The network within one site.
#[derive(Clone, Debug)]
pub(super) enum Interior {
    Flat(Wire),
    Nodes(Nodes),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object that describes the sites")]
pub(super) struct Uplinks {
    pub workers_per_site: usize,
    pub uplink: Wire,
}

/// A wrong setting.
pub(super) struct Mistake {
    /// The field as the network's file names it, such as `nodes.between.ports`.
    pub field: String,
    /// The rest of a sentence that begins with the field.
    pub why: String,
}

impl Network {
    /// A flat network, on which a lone message of n bytes takes `latency + n / bytes_per_second`.
    pub fn new(latency: Duration, bytes_per_second: f64) -> Self {
        Self::of(Interior::Flat(Link::new(latency, bytes_per_second).0))
    }

    /// This network has no latency and no limit on its bandwidth.
    pub fn ideal() -> Self {
        Self::new(Duration::ZERO, f64::INFINITY)
    }

    /// The default: flat, with 25 µs and 1.25 GB/s.
    pub fn ethernet_10g() -> Self {
        Self::new(Duration::from_micros(25), 1.25e9)
    }

    /// Workers reach those of their own node over `inside`, and all others over `between`.
    pub fn nodes(workers_per_node: usize, inside: Link, between: Link) -> Self {
        let nodes = Nodes::new(workers_per_node, inside.ports(1).0, between.0, Tuning::default());
        Self::of(Interior::Nodes(nodes))
    }

    /// Nodes of eight A100 GPUs with NVLink and InfiniBand, as NCCL drives them.
    pub fn dgx_a100() -> Self {
        Self::of(Interior::Nodes(Nodes::dgx_a100()))
    }

    /// Nodes of eight H100 GPUs with NVLink and InfiniBand, as NCCL drives them.
    pub fn dgx_h100() -> Self {
        Self::of(Interior::Nodes(Nodes::dgx_h100()))
    }

    /// The network of a common machine, for a site of so many `workers`: `dgx-a100`, `dgx-h100`,
    /// `dgx-b200` or `gb200-nvl72`. The last has racks of 72 GPUs, of which 64 are used unless the
    /// workers fill whole racks or fit into one.
    pub fn named(name: &str, workers: usize) -> Option<Self> {
        let nodes = match name.to_lowercase().replace('_', "-").as_str() {
            "dgx-a100" => Nodes::dgx_a100(),
            "dgx-h100" => Nodes::dgx_h100(),
            "dgx-b200" => Nodes::dgx_b200(),
            "gb200-nvl72" => Nodes::gb200_nvl72(workers),
            _ => return None,
        };
        Some(Self::of(Interior::Nodes(nodes)))
    }

    /// Joins copies of this network, flat or of nodes, by uplinks. A site holds whole nodes.
    #[must_use]
    pub fn sites(mut self, workers_per_site: usize, uplink: Link) -> Self {
        self.uplinks.push(Uplinks { workers_per_site, uplink: uplink.0 });
        self
    }

    /// Puts this many workers in each node. The links stay the same, and so does the number of
    /// nodes in a site. A flat network has no nodes, and does not change.
    ///
    /// ```
    /// use trainyard::{Cluster, Network};
    ///
    /// let barrier = |network| Cluster::simulated(4).network(network).run(async |w| w.barrier().await);
    /// let apart = barrier(Network::dgx_h100().resize_nodes(1))?;
    /// assert!(apart.elapsed() > barrier(Network::dgx_h100())?.elapsed());
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    #[must_use]
    pub fn resize_nodes(mut self, workers_per_node: usize) -> Self {
        if let Interior::Nodes(nodes) = &mut self.site {
            for sites in &mut self.uplinks {
                let nodes_per_site = sites.workers_per_site / nodes.workers_per_node.max(1);
                sites.workers_per_site = nodes_per_site.saturating_mul(workers_per_node);
            }
            nodes.workers_per_node = workers_per_node;
            nodes.measured.retain(|table| table.workers_per_node <= workers_per_node);
        }
        self
    }

    /// Multiplies the latency of each message and each collective by a draw from `noise`.
    /// Messages from one sender to one receiver still keep their order.
    #[must_use]
    pub fn jitter(self, noise: Noise) -> Self {
        Self { jitter: Some(noise), ..self }
    }

    /// The one link of a network without nodes or sites.
    pub(crate) fn flat_wire(&self) -> Option<Wire> {
        match &self.site {
            Interior::Flat(link) if self.uplinks.is_empty() => Some(*link),
            _ => None,
        }
    }

    /// The size of a node, if the network has nodes.
    pub fn workers_per_node(&self) -> Option<usize> {
        match &self.site {
            Interior::Flat(_) => None,
            Interior::Nodes(nodes) => Some(nodes.workers_per_node),
        }
    }

    pub(super) fn of(site: Interior) -> Self {
        Self { site, uplinks: Vec::new(), jitter: None }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.find_mistake().map_err(|Mistake { field, why }| {
            let field = if field == "flat.bytes_per_second" { "bandwidth" } else { &field };
            Error::invalid(format!("the network's {field} {why}"))
        })
    }

    pub(super) fn find_mistake(&self) -> Result<(), Mistake> {
        match &self.site {
            Interior::Flat(link) => check_own_link("flat", link)?,
            Interior::Nodes(nodes) => check_nodes(nodes)?,
        }
        require(self.uplinks.len() <= 1, "sites", "are given twice; sites cannot hold sites")?;
        if let Some(Uplinks { workers_per_site, uplink }) = self.uplinks.first() {
            let field = "sites.workers_per_site";
            let node = self.workers_per_node().unwrap_or(1);
            check_count(field, *workers_per_site)?;
            let why = format!("is {workers_per_site}; a site holds whole nodes of {node} workers");
            require(workers_per_site % node == 0, field, why)?;
            check_link("sites.uplink", uplink)?;
        }
        let jitter = self.jitter.as_ref().map_or(Ok(()), Noise::check);
        jitter.or_else(|error| require(false, "jitter", format!("is wrong: {error}")))
    }
}

impl Default for Network {
    fn default() -> Self {
        Self::ethernet_10g()
    }
}

fn require(holds: bool, field: &str, why: impl Into<String>) -> Result<(), Mistake> {
    if holds { Ok(()) } else { Err(Mistake { field: field.to_owned(), why: why.into() }) }
}

fn check_at_least(field: &str, value: f64, least: f64) -> Result<(), Mistake> {
    let why = format!("is {value}; it must be at least {least}");
    require(value.is_finite() && value >= least, field, why)
}

fn check_count(field: &str, count: usize) -> Result<(), Mistake> {
    require(count > 0, field, "is 0; it must be at least 1")
}

fn check_link(field: &str, link: &Wire) -> Result<(), Mistake> {
    check_at_least(&format!("{field}.latency_us"), link.latency / 1e3, 0.0)?;
    let rate = link.bytes_per_second;
    let why = format!("is {rate} bytes a second; it must be above 0");
    require(rate > 0.0, &format!("{field}.bytes_per_second"), why)?;
    check_count(&format!("{field}.ports"), link.ports)
}

fn check_own_link(field: &str, link: &Wire) -> Result<(), Mistake> {
    let why = "has no meaning here, where every worker has a link of its own";
    require(link.ports == 1, &format!("{field}.ports"), why)?;
    check_link(field, link)
}

fn check_nodes(nodes: &Nodes) -> Result<(), Mistake> {
    let Nodes { workers_per_node: size, inside, between, tuning, measured } = nodes;
    check_count("nodes.workers_per_node", *size)?;
    check_own_link("nodes.inside", inside)?;
    check_link("nodes.between", between)?;
    check_at_least("nodes.tuning.launch_us", tuning.launch_us, 0.0)?;
    check_at_least("nodes.tuning.copy_passes", tuning.copy_passes, 0.0)?;
    check_at_least("nodes.tuning.small_slowdown_inside", tuning.small_slowdown_inside, 1.0)?;
    check_at_least("nodes.tuning.small_slowdown_between", tuning.small_slowdown_between, 1.0)?;
    let mut seen = BTreeSet::new();
    for (index, table) in measured.iter().enumerate() {
        let field = |name: &str| format!("nodes.measured[{index}].{name}");
        let Measured { pattern, nodes, workers_per_node: each, .. } = *table;
        let why = format!("is {each}; it must be from 1 to the {size} workers of a node");
        require((1..=*size).contains(&each), &field("workers_per_node"), why)?;
        let most = MAX_MEASURED_WORKERS;
        let why = format!("is {nodes}; with {each} in each, it must make from 2 to {most} workers");
        require((2..=most).contains(&nodes.saturating_mul(each)), &field("nodes"), why)?;
        let why = "is a message, which has two workers: 1 node of 2, or 2 nodes of 1";
        require(pattern != Pattern::Message || nodes * each == 2, &field("pattern"), why)?;
        let why = "is a meeting, which takes the time of the smallest allreduce";
        require(pattern != Pattern::Meeting, &field("pattern"), why)?;
        let is_new = seen.insert(table.key());
        require(is_new, &field("pattern"), "has an earlier table for the same shape")?;
        require(!table.us_by_bytes.is_empty(), &field("us_by_bytes"), "is empty")?;
        for (bytes, &time) in &table.us_by_bytes {
            check_at_least(&field(&format!("us_by_bytes.{bytes}")), time, 0.0)?;
        }
    }
    Ok(())
}
