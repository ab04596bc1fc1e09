//! Where the workers and the servers of a run sit, and which links a transfer between them loads.
//! Times are in nanoseconds.

use std::collections::BTreeSet;

use super::description::{Interior, Network};
use super::flows::{LEVELS, LinkId, LinkLoad};
use super::link::Wire;
use super::nodes::{NodeSpread, Nodes};
use super::traffic::{AllreduceAlgorithm, Pattern, Traffic, Transfer};
use super::usage::Level;

/// A network of nodes or of sites, with the workers of one run in it. A flat site counts as one
/// node. Endpoints are numbered: the workers come first, then the servers.
pub(crate) struct Topology {
    site: Interior,
    uplink: Option<Wire>,
    algorithm: AllreduceAlgorithm,
    workers: usize,
    workers_per_node: usize,
    nodes_per_site: usize,
    /// The workers, and the servers up to the last that has had traffic.
    endpoints: usize,
    /// The workers that make calls, if the others are their twins.
    running: Option<Vec<usize>>,
}

/// What a transfer takes when it is alone.
#[derive(Default)]
pub(crate) struct Cost {
    /// The time before it loads any link.
    pub(super) wait: f64,
    /// The part of `wait` that is the links' latency, which jitter varies.
    pub latency: f64,
    /// The time for which it then loads its links.
    pub(super) work: f64,
    /// It has each link at most once.
    pub(super) loads: Vec<LinkLoad>,
    /// A message's sender and receiver.
    pub(super) pair: Option<(usize, usize)>,
}

/// The kinds of link. Each worker, server, node or site has one of its kinds in each direction.
#[derive(Clone, Copy)]
enum LinkKind {
    Inside,
    NodePorts,
    SitePorts,
    /// The one port of its node, or of its site, that a worker or a server can drive.
    OwnNodePort,
    OwnSitePort,
}

#[derive(Clone, Copy)]
struct Endpoint {
    index: usize,
    node: usize,
    site: usize,
    flow: Way,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Out,
    In,
    Both,
}

impl Topology {
    pub fn new(network: &Network, workers: usize, algorithm: AllreduceAlgorithm) -> Topology {
        let uplinks = network.uplinks.first();
        let workers_per_site = uplinks.map_or(usize::MAX, |uplinks| uplinks.workers_per_site);
        let workers_per_node = network.workers_per_node().unwrap_or(workers_per_site);
        Topology {
            site: network.site.clone(),
            uplink: uplinks.map(|uplinks| uplinks.uplink),
            algorithm,
            workers,
            workers_per_node,
            nodes_per_site: workers_per_site.div_ceil(workers_per_node),
            endpoints: workers,
            running: None,
        }
    }

    pub fn with_twins_of(self, running: Option<Vec<usize>>) -> Topology {
        Topology { running, ..self }
    }

    /// The levels come from the innermost out. One that this run cannot cross is `None`.
    pub(super) fn levels(&self) -> [Option<Level>; LEVELS] {
        let nodes = self.workers.div_ceil(self.workers_per_node);
        let sites = nodes.div_ceil(self.nodes_per_site);
        let has_nodes = matches!(self.site, Interior::Nodes(_));
        let inside = if has_nodes { "inside nodes" } else { "inside sites" };
        [
            Some((inside, 2 * self.endpoints)),
            (has_nodes && nodes > 1).then_some(("between nodes", 2 * nodes)),
            (sites > 1).then_some(("between sites", 2 * sites)),
        ]
    }

    /// The latency of the outermost level that the run crosses.
    pub fn outermost_latency(&self) -> f64 {
        match (self.levels(), &self.uplink, &self.site) {
            ([.., Some(_)], Some(uplink), _) => uplink.latency,
            ([_, Some(_), _], _, Interior::Nodes(nodes)) => nodes.between.latency,
            (.., Interior::Nodes(nodes)) => nodes.inside.latency,
            (.., Interior::Flat(link)) => link.latency,
        }
    }

    fn place(&self, index: usize, flow: Way) -> Endpoint {
        let node = match index.checked_sub(self.workers) {
            None => index / self.workers_per_node,
            Some(server) => server % self.workers.div_ceil(self.workers_per_node),
        };
        Endpoint { index, node, site: node / self.nodes_per_site, flow }
    }

    pub fn message(&mut self, from: usize, to: usize, bytes: u64) -> Cost {
        self.endpoints = self.endpoints.max(from.max(to) + 1);
        let ends = [self.place(from, Way::Out), self.place(to, Way::In)];
        let transfer =
            Transfer { pattern: Pattern::Message, bytes: bytes as f64, algorithm: self.algorithm };
        Cost { pair: Some((from, to)), ..self.cost(transfer, &ends) }
    }

    /// `members` are two workers or more, in any order.
    pub fn collective(&self, members: impl Iterator<Item = usize>, traffic: Traffic) -> Cost {
        let mut places = Vec::from_iter(members.map(|rank| self.place(rank, Way::Both)));
        places.sort_unstable_by_key(|place| place.index);
        self.cost(Transfer::of(traffic, places.len(), self.algorithm), &places)
    }

    /// Each site does the collective among its own members, while the sites do it among themselves.
    /// `places` has the members of a node, and of a site, next to each other.
    fn cost(&self, transfer: Transfer, places: &[Endpoint]) -> Cost {
        let by_site = || places.chunk_by(|a, b| a.site == b.site);
        let sites = by_site().count();
        // Until the end, a load is the time for which its link is in use.
        let mut cost = Cost { loads: Vec::with_capacity(2 * places.len()), ..Cost::default() };
        for members in by_site() {
            let share = members.len() as f64 / places.len() as f64;
            let leaving = transfer.bytes * uplink_passes(transfer, sites, members.len(), share);
            let mut local = transfer;
            if transfer.pattern == Pattern::Alltoall {
                local.bytes *= share;
            }
            match &self.site {
                Interior::Flat(link) => cost.add_flat_site(link, local, members, leaving),
                Interior::Nodes(nodes) => cost.add_site(nodes, local, members, leaving),
            }
            if let Some(uplink) = &self.uplink {
                let pool = (LinkKind::SitePorts, members[0].site);
                cost.load_ports(uplink, pool, LinkKind::OwnSitePort, members, leaving);
            }
        }
        if let Some(running) = &self.running {
            self.add_twins(&mut cost, transfer.pattern, places, running);
        }
        let busiest = cost.busiest();
        for load in &mut cost.loads {
            load.share = (load.share / busiest).min(1.0);
        }
        // Within one site, a measured time may be shorter than the links would need.
        cost.work = if sites > 1 { busiest } else { cost.work };
        if let Some(uplink) = &self.uplink {
            let latency = uplink_steps(transfer, sites) * uplink.latency;
            cost.wait += latency;
            cost.latency += latency;
        }
        cost
    }

    /// Groups like that of `places` fill its nodes and sites, and share their ports. Those that have
    /// a running worker load the ports themselves, and each of them bears an equal part of the rest.
    fn add_twins(&self, cost: &mut Cost, pattern: Pattern, places: &[Endpoint], running: &[usize]) {
        let [first, second, ..] = places else { return };
        let stride = first.index.abs_diff(second.index).max(1);
        let groups = |workers: usize, owner: fn(&Endpoint) -> usize| {
            let members = places.iter().filter(|place| owner(place) == owner(first)).count();
            let is_near = |&rank: &usize| {
                let own = owner(&self.place(rank, Way::Both));
                places.iter().any(|place| owner(place) == own)
            };
            let offsets = running.iter().copied().filter(is_near).map(|rank| rank % stride);
            let sharing = BTreeSet::from_iter(offsets).len().max(1);
            (workers.min(self.workers) as f64 / (members * sharing) as f64).max(1.0)
        };
        let in_node = groups(self.workers_per_node, |place| place.node);
        let in_site = match pattern {
            // Of a pipeline, only the stage at a site's edge sends out of it.
            Pattern::Message => in_node,
            _ => groups(self.workers_per_node.saturating_mul(self.nodes_per_site), |place| {
                place.site
            }),
        };
        let alone = cost.busiest();
        for load in &mut cost.loads {
            match load.level {
                Some(1) => load.share *= in_node,
                Some(2) => load.share *= in_site,
                _ => {}
            }
        }
        if alone > 0.0 {
            cost.work *= cost.busiest() / alone;
        }
    }
}

/// How many times the payload passes the uplink of a site that has so many `members`, which are
/// that `share` of the group.
fn uplink_passes(transfer: Transfer, sites: usize, members: usize, share: f64) -> f64 {
    match transfer.pattern {
        _ if sites == 1 => 0.0,
        Pattern::Meeting => 0.0,
        Pattern::Allreduce => 2.0 * (sites - 1) as f64 / sites as f64,
        Pattern::Allgather | Pattern::ReduceScatter => 1.0 - share,
        Pattern::Alltoall => members as f64 * (1.0 - share),
        Pattern::Broadcast | Pattern::Message => 1.0,
    }
}

fn uplink_steps(transfer: Transfer, sites: usize) -> f64 {
    match transfer.pattern {
        Pattern::Meeting => f64::from(sites.next_power_of_two().ilog2()),
        Pattern::Allreduce => 2.0 * (sites - 1) as f64,
        _ => (sites - 1) as f64,
    }
}

impl Cost {
    /// The same transfer, with another latency.
    pub fn with_latency(self, latency: f64) -> Cost {
        Cost { wait: self.wait + (latency - self.latency), latency, ..self }
    }

    fn busiest(&self) -> f64 {
        self.loads.iter().map(|load| load.share).fold(0.0, f64::max)
    }

    /// Adds the part of one flat site, out of which `leaving` bytes go.
    fn add_flat_site(
        &mut self,
        link: &Wire,
        transfer: Transfer,
        members: &[Endpoint],
        leaving: f64,
    ) {
        let mut bytes = 0.0;
        if members.len() > 1 {
            let formula = link.formula(transfer, members.len());
            let latency = formula.steps * link.latency;
            bytes = formula.passes * transfer.bytes;
            self.at_least(latency, latency, link.transfer(bytes));
        }
        let time = link.transfer(bytes + leaving / members.len() as f64);
        self.load_each(LinkKind::Inside, members, time);
    }

    /// Adds the part of one site of nodes, out of which `leaving` bytes go.
    fn add_site(&mut self, nodes: &Nodes, transfer: Transfer, members: &[Endpoint], leaving: f64) {
        let by_node = || members.chunk_by(|a, b| a.node == b.node);
        let shape = NodeSpread::of(by_node().map(<[_]>::len));
        let plan = (members.len() > 1).then(|| nodes.plan(transfer, &shape));
        for neighbours in by_node() {
            let (inside, between) =
                plan.map_or((0.0, 0.0), |plan| nodes.passes(&plan, &shape, neighbours.len()));
            let time = nodes.inside.transfer(inside * transfer.bytes);
            self.load_each(LinkKind::Inside, neighbours, time);
            let bytes =
                between * transfer.bytes + leaving * neighbours.len() as f64 / members.len() as f64;
            let pool = (LinkKind::NodePorts, neighbours[0].node);
            self.load_ports(&nodes.between, pool, LinkKind::OwnNodePort, neighbours, bytes);
        }
        let Some(plan) = plan else { return self.at_least(nodes.tuning.launch_us * 1e3, 0.0, 0.0) };
        let total = nodes.measured_time(transfer, &shape).unwrap_or(plan.total);
        let work = plan.work.min(total);
        // Both may be infinite, and then the difference is not a number, which `max` passes over.
        let wait = (total - work).max(0.0);
        self.at_least(wait, plan.latency.min(wait), work);
    }

    /// The sites work at once, so the slowest sets each time.
    fn at_least(&mut self, wait: f64, latency: f64, work: f64) {
        self.wait = self.wait.max(wait);
        self.latency = self.latency.max(latency);
        self.work = self.work.max(work);
    }

    fn load_each(&mut self, kind: LinkKind, members: &[Endpoint], time: f64) {
        for member in members {
            self.load(kind, member.index, member.flow, time);
        }
    }

    fn load(&mut self, kind: LinkKind, owner: usize, flow: Way, time: f64) {
        let level = match kind {
            LinkKind::Inside => Some(0),
            LinkKind::NodePorts => Some(1),
            LinkKind::SitePorts => Some(2),
            LinkKind::OwnNodePort | LinkKind::OwnSitePort => None,
        };
        for way in [Way::Out, Way::In] {
            if time > 0.0 && (flow == way || flow == Way::Both) {
                let link = LinkId((owner as u32) << 4 | (kind as u32) << 1 | way as u32);
                self.loads.push(LinkLoad { link, level, share: time });
            }
        }
    }

    /// Loads the ports of a node or a site with `bytes`, of which each member moves an equal part.
    fn load_ports(
        &mut self,
        link: &Wire,
        (pool, owner): (LinkKind, usize),
        own: LinkKind,
        members: &[Endpoint],
        bytes: f64,
    ) {
        self.load(pool, owner, members[0].flow, link.spread(bytes, link.ports));
        // A single port is full no later than any member's part of it.
        if link.ports > 1 {
            self.load_each(own, members, link.spread(bytes, members.len()));
        }
    }
}
