//! The time of a transfer that is alone on a network of nodes, by formula or from a benchmark's
//! tables. Times are in nanoseconds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::link::Wire;
use super::traffic::{AllreduceAlgorithm, Pattern, Transfer};

/// The bulk protocol pays the fixed time this many times.
const BULK_STARTS: f64 = 3.0;
/// The share of a port's rate that a tree attains.
const TREE_EFFICIENCY: f64 = 0.6;
/// The passes over a worker's link when the switch reduces, in a large group.
const SWITCH_PASSES: f64 = 1.18;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object that describes the nodes")]
pub(super) struct Nodes {
    pub workers_per_node: usize,
    pub inside: Wire,
    pub between: Wire,
    #[serde(default)]
    pub tuning: Tuning,
    /// These are sorted by [`Measured::key`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub measured: Vec<Measured>,
}

/// The library whose algorithms a cluster's collectives follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Library {
    /// It uses rings, and also trees between nodes.
    Nccl,
    /// The algorithms of a flat network, which mostly take a logarithmic number of steps.
    Mpi,
}

/// How the library drives the links. The default adds nothing to what the links cost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Tuning {
    pub library: Library,
    /// What every transfer pays to start.
    pub launch_us: f64,
    /// Extra passes of the payload over a worker's link inside its node.
    pub copy_passes: f64,
    /// How many times slower a byte is in the protocol for small messages than in that for bulk.
    pub small_slowdown_inside: f64,
    pub small_slowdown_between: f64,
    /// Whether a node's switch can do an allreduce.
    pub switch_reduces: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Tuning {
            library: Library::Nccl,
            launch_us: 0.0,
            copy_passes: 0.0,
            small_slowdown_inside: 1.0,
            small_slowdown_between: 1.0,
            switch_reduces: false,
        }
    }
}

pub(super) const MAX_MEASURED_WORKERS: usize = 1_000_000;

type TableKey = ((Pattern, Option<usize>), usize);

/// A benchmark's times for one pattern on one shape of group.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Measured {
    pub pattern: Pattern,
    pub nodes: usize,
    pub workers_per_node: usize,
    /// This is never empty in a network that has passed its check.
    pub us_by_bytes: BTreeMap<u64, f64>,
}

impl Measured {
    /// A family of tables, and this one's size within it. A family is a pattern inside one node, or
    /// across nodes with so many workers in each.
    pub fn key(&self) -> TableKey {
        Self::key_of(self.pattern, self.nodes, self.workers_per_node)
    }

    pub fn key_of(pattern: Pattern, nodes: usize, each: usize) -> TableKey {
        if nodes == 1 { ((pattern, None), each) } else { ((pattern, Some(each)), nodes) }
    }

    /// Nanoseconds for `bytes`: on a straight line between the two nearest sizes, and beyond the
    /// table's ends in proportion to `model`, which gives the formulas' time for a size.
    pub fn time(&self, bytes: f64, model: impl Fn(f64) -> f64) -> f64 {
        let time = self.interpolate(bytes, |_, us| us * 1e3);
        let nearest = self.interpolate(bytes, |size, _| size);
        let growth = model(bytes) / model(nearest);
        if growth.is_finite() { time * growth } else { time }
    }

    /// How many times `model`'s time was measured, at the sizes round `bytes`.
    pub fn ratio(&self, bytes: f64, model: impl Fn(f64) -> f64) -> f64 {
        self.interpolate(bytes, |size, us| us * 1e3 / model(size))
    }

    /// Joins the `value`s of the rows, each a size and its time, by straight lines. Beyond the
    /// table's ends it is level.
    fn interpolate(&self, bytes: f64, value: impl Fn(f64, f64) -> f64) -> f64 {
        let point = |(&size, &us): (&u64, &f64)| (size as f64, value(size as f64, us));
        let below = self.us_by_bytes.range(..=bytes as u64).next_back().map(point);
        let above = self.us_by_bytes.range(bytes.ceil() as u64..).next().map(point);
        match (below, above) {
            (Some(low), Some(high)) if low.0 < high.0 => {
                low.1 + (high.1 - low.1) * (bytes - low.0) / (high.0 - low.0)
            }
            _ => below.or(above).expect("a table is never empty").1,
        }
    }
}

/// How a group of two workers or more is spread over nodes.
pub(super) struct NodeSpread {
    workers: usize,
    nodes: usize,
    /// The numbers of members that its nodes have, each once and in rising order.
    counts: SmallVec<[usize; 2]>,
}

impl NodeSpread {
    pub fn even(nodes: usize, each: usize) -> NodeSpread {
        NodeSpread { workers: nodes * each, nodes, counts: [each].into_iter().collect() }
    }

    pub fn of(members_by_node: impl Iterator<Item = usize>) -> NodeSpread {
        let mut shape = NodeSpread { workers: 0, nodes: 0, counts: SmallVec::new() };
        for count in members_by_node {
            shape.workers += count;
            shape.nodes += 1;
            if let Err(place) = shape.counts.binary_search(&count) {
                shape.counts.insert(place, count);
            }
        }
        shape
    }

    fn most(&self) -> usize {
        self.counts[self.counts.len() - 1]
    }
}

/// How many times an algorithm moves the payload over a worker's link and through a node's ports.
#[derive(Clone, Copy)]
enum Passes {
    /// Each node passes the payload on as one, however many members it has.
    ByNode {
        inside: f64,
        between: f64,
    },
    /// The algorithm does not know of nodes, so every member's traffic may leave its node.
    ByWorker(f64),
    Alltoall,
}

/// The algorithm that a transfer takes, and its times.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub total: f64,
    /// The part of `total` that is the links' latency.
    pub latency: f64,
    /// The part of `total` in which the busiest link is in use.
    pub work: f64,
    passes: Passes,
}

impl Nodes {
    pub fn new(workers_per_node: usize, inside: Wire, between: Wire, tuning: Tuning) -> Nodes {
        Nodes { workers_per_node, inside, between, tuning, measured: Vec::new() }
    }

    pub fn dgx_a100() -> Nodes {
        let inside = Wire { latency: 880.0, bytes_per_second: 258e9, ports: 1 };
        let between = Wire { latency: 11_400.0, bytes_per_second: 21.9e9, ports: 8 };
        let tuning = Tuning { launch_us: 10.0, small_slowdown_between: 3.1, ..Tuning::nvlink() };
        Nodes::new(8, inside, between, tuning)
    }

    pub fn dgx_h100() -> Nodes {
        let inside = Wire { latency: 850.0, bytes_per_second: 431e9, ports: 1 };
        let between = Wire { latency: 4_000.0, bytes_per_second: 48.1e9, ports: 8 };
        let tuning = Tuning { launch_us: 5.2, switch_reduces: true, ..Tuning::nvlink() };
        Nodes::new(8, inside, between, tuning)
    }

    /// Blackwell's NVLink is set so that an allreduce has its measured rate. All else is the H100's.
    pub fn dgx_b200() -> Nodes {
        let mut nodes = Nodes::dgx_h100();
        nodes.inside.bytes_per_second = 787e9;
        nodes
    }

    /// A rack is one node, with a port for each GPU. Jobs mostly come in powers of two, and then
    /// take 64 GPUs of each rack.
    pub fn gb200_nvl72(workers: usize) -> Nodes {
        let used = if workers <= 72 || workers.is_multiple_of(72) { 72 } else { 64 };
        let mut nodes = Nodes { workers_per_node: used, ..Nodes::dgx_h100() };
        nodes.inside.bytes_per_second = 633e9;
        nodes.between.ports = used;
        nodes
    }

    /// The time that the tables give, if there is one for this shape, or one for a smaller group
    /// and one for a larger. Between two such, the formulas' time is corrected by how far off it
    /// is on each, the nearer counting more.
    pub fn measured_time(&self, transfer: Transfer, shape: &NodeSpread) -> Option<f64> {
        // A meeting is an allreduce of nothing.
        let is_meeting = transfer.pattern == Pattern::Meeting;
        let pattern = if is_meeting { Pattern::Allreduce } else { transfer.pattern };
        if pattern == Pattern::Allreduce && transfer.algorithm != AllreduceAlgorithm::Best {
            return None;
        }
        let [each] = shape.counts[..] else { return None };
        let model =
            |shape: &NodeSpread, bytes| self.plan(Transfer { bytes, ..transfer }, shape).total;
        let key = Measured::key_of(pattern, shape.nodes, each);
        let (below, above) = match self.measured.binary_search_by_key(&key, Measured::key) {
            Ok(at) => return Some(self.measured[at].time(transfer.bytes, |n| model(shape, n))),
            Err(index) => (&self.measured[index.checked_sub(1)?], self.measured.get(index)?),
        };
        if below.key().0 != key.0 || above.key().0 != key.0 {
            return None;
        }
        let [low, own, high] = [below.key().1, key.1, above.key().1].map(|n| libm::log(n as f64));
        let weight = (own - low) / (high - low);
        let [below, above] = [below, above].map(|table| {
            let shape = NodeSpread::even(table.nodes, table.workers_per_node);
            table.ratio(transfer.bytes, |bytes| model(&shape, bytes))
        });
        let correction = libm::pow(below, 1.0 - weight) * libm::pow(above, weight);
        Some(correction * model(shape, transfer.bytes)).filter(|time| time.is_finite())
    }

    /// The algorithm and the times that the formulas give.
    pub fn plan(&self, transfer: Transfer, shape: &NodeSpread) -> Timing {
        use AllreduceAlgorithm::{Best, Ring, Tree};
        let plan = |latency, passes| self.time(transfer.bytes, shape, latency, passes);
        let by_node = |latency, inside, between| plan(latency, Passes::ByNode { inside, between });
        let workers = shape.workers as f64;
        let nodes = shape.nodes as f64;
        let near = self.inside.latency;
        let far = self.between.latency;
        let round = (workers - nodes) * near + (nodes - 1.0) * far;
        let others = (workers - 1.0) / workers;
        let ring = || by_node(2.0 * round, 2.0 * others, 2.0 * others);
        let tree = || {
            let height = f64::from(shape.nodes.next_power_of_two().ilog2());
            let latency = 2.0 * ((shape.most() - 1) as f64 * near + height * far);
            by_node(latency, 2.0, (nodes - 1.0).min(2.0) / TREE_EFFICIENCY)
        };
        let in_switch = || by_node(2.0 * round, SWITCH_PASSES * (1.0 + 1.0 / workers), 0.0);
        let quicker = |a: Timing, b: Timing| if b.total < a.total { b } else { a };
        match (transfer.pattern, transfer.algorithm) {
            (Pattern::Message, _) => by_node(if shape.nodes > 1 { far } else { near }, 1.0, 1.0),
            (Pattern::Allreduce, Ring) => ring(),
            (Pattern::Allreduce, Tree) => tree(),
            (Pattern::Alltoall, _) if self.tuning.library == Library::Mpi => {
                plan(self.as_if_flat(transfer, shape).latency, Passes::Alltoall)
            }
            _ if self.tuning.library == Library::Mpi => self.as_if_flat(transfer, shape),
            (Pattern::Meeting, _) | (Pattern::Allreduce, Best) => match shape.nodes {
                1 if self.tuning.switch_reduces => quicker(ring(), in_switch()),
                1 => ring(),
                _ => quicker(ring(), tree()),
            },
            (Pattern::Allreduce, _) => self.as_if_flat(transfer, shape),
            (Pattern::Allgather | Pattern::ReduceScatter, _) => by_node(round, others, others),
            (Pattern::Broadcast, _) => by_node(round, 1.0, 1.0),
            (Pattern::Alltoall, _) => {
                let inside = if shape.most() > 1 { 4.0 * near } else { 0.0 };
                let fewest = shape.counts[0] as f64;
                plan(inside + (workers - fewest) * far / 2.0, Passes::Alltoall)
            }
        }
    }

    /// The flat network's formula, on the outermost level that the group crosses.
    fn as_if_flat(&self, transfer: Transfer, shape: &NodeSpread) -> Timing {
        let mut line = self.inside;
        if shape.nodes > 1 {
            line = self.between;
            line.bytes_per_second *= (self.between.ports as f64 / shape.most() as f64).min(1.0);
        }
        let formula = line.formula(transfer, shape.workers);
        let latency = formula.steps * line.latency;
        self.time(transfer.bytes, shape, latency, Passes::ByWorker(formula.passes))
    }

    /// For a node with so many of the group's `members`: the passes of the payload over each
    /// member's link inside the node, and through the node's ports.
    pub fn passes(&self, plan: &Timing, shape: &NodeSpread, members: usize) -> (f64, f64) {
        let own = members as f64;
        let all = shape.workers as f64;
        let (inside, between) = match plan.passes {
            Passes::ByNode { inside, between } => (inside, between),
            Passes::ByWorker(passes) => (passes, own * passes),
            Passes::Alltoall => ((own - 1.0) / all, own * (all - own) / all),
        };
        let inside = if members > 1 { inside + self.tuning.copy_passes } else { 0.0 };
        (inside, if shape.nodes > 1 { between } else { 0.0 })
    }

    fn time(&self, bytes: f64, shape: &NodeSpread, latency: f64, passes: Passes) -> Timing {
        let mut plan = Timing { total: 0.0, latency, work: 0.0, passes };
        for &members in &shape.counts {
            let (inside, between) = self.passes(&plan, shape, members);
            let ports = members.min(self.between.ports);
            plan.work = (plan.work.max(self.inside.transfer(inside * bytes)))
                .max(self.between.spread(between * bytes, ports));
        }
        let Tuning { launch_us, small_slowdown_inside, small_slowdown_between, .. } = self.tuning;
        let slowdown = if shape.nodes > 1 { small_slowdown_between } else { small_slowdown_inside };
        let fixed = launch_us * 1e3 + latency;
        plan.total = (fixed + slowdown * plan.work).min(BULK_STARTS * fixed + plan.work);
        plan
    }
}

impl Tuning {
    fn nvlink() -> Tuning {
        Tuning {
            copy_passes: 0.3,
            small_slowdown_inside: 2.0,
            small_slowdown_between: 3.0,
            ..Tuning::default()
        }
    }
}
