//! Times a stage's calls by the simulator's formulas for its network, without a run.

use rustc_hash::FxHashMap;

use super::Machines;
use super::grid::{Grid, Group, lcm};
use crate::AllreduceAlgorithm;
use crate::network::{Pattern, Together, Topology, Traffic};

/// The seconds of a call that all groups of its kind in a stage make at once, with no other traffic.
#[derive(Clone, Copy)]
pub struct Timing {
    pub total: f64,
    /// How long it occupies the ports of a node, or on a flat network a GPU's own link.
    pub ports: f64,
    /// How long it occupies a site's uplink, which all stages share.
    pub uplink: f64,
}

pub struct Probe {
    topology: Topology,
    node: usize,
    has_nodes: bool,
    known: FxHashMap<Probed, Timing>,
}

/// All nodes are alike, so the ranks are moved down by whole nodes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Probed {
    Collectives { pattern: Pattern, group: Group, first: usize, ranks: usize, bytes: u64 },
    Messages { from: usize, to: usize, ranks: usize, bytes: u64 },
}

impl Probe {
    pub fn new(machines: &Machines) -> Self {
        let topology = Topology::new(&machines.network, machines.gpus, AllreduceAlgorithm::Best);
        let has_nodes = machines.network.workers_per_node().is_some();
        Self { topology, node: machines.node(), has_nodes, known: FxHashMap::default() }
    }

    /// `bytes` count as `pattern` says.
    pub fn collective(
        &mut self,
        grid: Grid,
        stage: usize,
        (pattern, group): (Pattern, Group),
        mut bytes: f64,
    ) -> Timing {
        if pattern == Pattern::Alltoall {
            // The part that a GPU keeps is no traffic.
            bytes -= bytes / group.members() as f64;
        }
        let first = stage * grid.stage_size % self.node;
        // The groups lie on their nodes in the same way again and again, but all share an uplink.
        let repeat = if group.sites > 1 { usize::MAX } else { lcm(group.span(), self.node) };
        let ranks = repeat.min(grid.stage_size);
        let bytes = bytes as u64;
        self.time(Probed::Collectives { pattern, group, first, ranks, bytes }, |topology, all| {
            for block in (first..first + ranks).step_by(group.span()) {
                for lowest in block..block + group.stride {
                    let members = (0..group.members()).map(|index| {
                        let site = index / group.size;
                        lowest + site * grid.site_size() + index % group.size * group.stride
                    });
                    all.add(&topology.collective(members, Traffic { pattern, bytes }));
                }
            }
        })
    }

    /// Each GPU of one stage sends so many `bytes` to its peer in another.
    pub fn message(&mut self, grid: Grid, stages: [usize; 2], bytes: f64) -> Timing {
        let [from, to] = stages.map(|stage| stage * grid.stage_size);
        let below = from.min(to) / self.node * self.node;
        let (from, to) = (from - below, to - below);
        let ranks = grid.stage_size.min(2 * self.node);
        let bytes = bytes as u64;
        self.time(Probed::Messages { from, to, ranks, bytes }, |topology, all| {
            for offset in 0..ranks {
                all.add(&topology.message(from + offset, to + offset, bytes));
            }
        })
    }

    fn time(&mut self, probed: Probed, add: impl FnOnce(&mut Topology, &mut Together)) -> Timing {
        *self.known.entry(probed).or_insert_with(|| {
            let mut all = Together::default();
            add(&mut self.topology, &mut all);
            let [own, ports, uplink] = all.levels.map(|nanos| nanos / 1e9);
            let ports = if self.has_nodes { ports } else { own };
            Timing { total: (all.wait + all.work) / 1e9, ports, uplink }
        })
    }
}
