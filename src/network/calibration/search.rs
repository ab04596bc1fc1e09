//! Chooses the figures with which the formulas come nearest to the measured tables.

use std::collections::BTreeSet;

use super::least_squares::minimise;
use crate::network::link::Wire;
use crate::network::nodes::{Library, Measured, NodeSpread, Nodes, Timing, Tuning};
use crate::network::traffic::{AllreduceAlgorithm, Pattern, Transfer};

/// About how many times the fit looks at. Longer tables are thinned out evenly.
const MOST_POINTS: usize = 600;
/// Errors above this share count by their size and not by its square, so that a few odd times do
/// not bend the fit.
const OUTLIER: f64 = 0.1;
/// How hard a figure is drawn to its first guess. It decides only what the tables leave open.
const PULL: f64 = 0.03;
/// Libraries send single messages by another path than collectives, often at another rate.
const MESSAGE_WEIGHT: f64 = 0.5;
/// Times of sizes below this show the latency, and those above it the rate.
const KNEE_BYTES: u64 = 256 << 10;

/// Scales a figure by a factor. Figures are fitted by their logarithms, so that they stay above 0.
type Figure = fn(&mut Nodes, f64);

const LAUNCH: Figure = |nodes, factor| nodes.tuning.launch_us *= factor;
const INSIDE: [Figure; 2] = [
    |Nodes { inside, .. }, factor| inside.latency = (inside.latency * factor).round(),
    |Nodes { inside, .. }, factor| inside.bytes_per_second *= factor,
];
const BETWEEN: [Figure; 3] = [
    |Nodes { between, .. }, factor| between.latency = (between.latency * factor).round(),
    |Nodes { between, .. }, factor| between.bytes_per_second *= factor,
    |Nodes { tuning, .. }, factor| {
        tuning.small_slowdown_between = 1.0 + (tuning.small_slowdown_between - 1.0) * factor;
    },
];

/// The formulas' microseconds for a size of this table.
pub(super) fn predict(nodes: &Nodes, table: &Measured, bytes: u64) -> f64 {
    plan(nodes, table, bytes).total / 1e3
}

fn plan(nodes: &Nodes, table: &Measured, bytes: u64) -> Timing {
    let algorithm = AllreduceAlgorithm::Best;
    let shape = NodeSpread::even(table.nodes, table.workers_per_node);
    nodes.plan(Transfer { pattern: table.pattern, bytes: bytes as f64, algorithm }, &shape)
}

/// The best figures, and what had to be assumed for them.
pub(super) fn fit(tables: &[Measured], library: Library, size: usize) -> (Nodes, Vec<String>) {
    let (inside, between): (Vec<_>, Vec<_>) = tables.iter().partition(|table| table.nodes == 1);
    let mut figures = vec![LAUNCH];
    if !inside.is_empty() {
        figures.extend(INSIDE);
    }
    if !between.is_empty() {
        figures.extend(BETWEEN);
    }
    let sizes: usize = tables.iter().map(|table| table.us_by_bytes.len()).sum();
    let all = tables.iter().flat_map(|table| table.us_by_bytes.iter().map(move |row| (table, row)));
    let points: Vec<_> = all.step_by(sizes.div_ceil(MOST_POINTS)).collect();

    let fit_from = |guess: Nodes| {
        let with = |logs: &[f64]| {
            let mut nodes = guess.clone();
            for (scale, &log) in figures.iter().zip(logs) {
                scale(&mut nodes, libm::exp(log));
            }
            nodes
        };
        let (logs, sum) = minimise(vec![0.0; figures.len()], |logs| {
            let nodes = with(logs);
            let errors = points.iter().map(|&(table, (&bytes, us))| {
                let error = libm::log(predict(&nodes, table, bytes) / us);
                let weight = if table.pattern == Pattern::Message { MESSAGE_WEIGHT } else { 1.0 };
                weight * error / (1.0 + error.abs() / OUTLIER).sqrt()
            });
            errors.chain(logs.iter().map(|log| PULL * log)).collect()
        });
        (with(&logs), sum)
    };
    let fits = guesses(&inside, &between, library, size).into_iter().map(fit_from);
    // The likelier guesses come first, and a later one has to be clearly better.
    let best = fits.reduce(|best, next| if next.1 < 0.95 * best.1 { next } else { best });
    let mut nodes = best.expect("there is always a guess").0;
    let Nodes { inside: near, between: far, tuning, .. } = &mut nodes;
    let Tuning { launch_us, small_slowdown_between, .. } = tuning;
    for figure in
        [&mut near.bytes_per_second, &mut far.bytes_per_second, launch_us, small_slowdown_between]
    {
        *figure = format!("{figure:.3e}").parse().unwrap_or(*figure);
    }
    let assumptions = assumptions(&inside, &between, &nodes);
    (nodes, assumptions)
}

/// The numbers of workers in a node with which the ports were measured.
fn widths(between: &[&Measured]) -> BTreeSet<usize> {
    between.iter().map(|table| table.workers_per_node).collect()
}

/// A first guess for each choice that the fit cannot make by small steps.
fn guesses(
    inside: &[&Measured],
    between: &[&Measured],
    library: Library,
    size: usize,
) -> Vec<Nodes> {
    let usual = if library == Library::Nccl { size } else { 1 };
    let mut ports = vec![usual];
    if let (2.., Some(&widest)) = (widths(between).len(), widths(between).last()) {
        let powers = std::iter::successors(Some(1), |ports| Some(ports * 2));
        ports.extend(powers.take_while(|&ports| ports < widest).chain([widest]));
    }
    // Each design is the copies' passes, and whether the switch reduces.
    let has_allreduce = inside.iter().any(|table| table.pattern == Pattern::Allreduce);
    let designs: &[_] = match library {
        Library::Mpi => &[(0.0, false)],
        Library::Nccl if inside.is_empty() => &[(0.3, false)],
        Library::Nccl if has_allreduce => &[(0.3, false), (0.0, false), (0.3, true)],
        Library::Nccl => &[(0.3, false), (0.0, false)],
    };
    let mut guesses = Vec::new();
    for ports in ports {
        for &(copy_passes, switch_reduces) in designs {
            let mut nodes = Nodes { workers_per_node: size, ..Nodes::dgx_a100() };
            nodes.between.ports = ports;
            nodes.tuning = Tuning { library, copy_passes, switch_reduces, ..nodes.tuning };
            guesses.push(guess(nodes, inside, between));
        }
    }
    guesses
}

/// Scales the figures of `nodes` until they roughly give each table's first and last time.
fn guess(mut nodes: Nodes, inside: &[&Measured], between: &[&Measured]) -> Nodes {
    // The rate at which the quickest table's largest size would be all work, on one level alone.
    let rate = |tables: &[&Measured], inside: f64, between: f64| {
        let mut unit = nodes.clone();
        unit.inside.bytes_per_second = inside;
        unit.between.bytes_per_second = between;
        let rates = tables.iter().filter_map(|table| {
            let (&bytes, us) = table.us_by_bytes.last_key_value()?;
            Some(plan(&unit, table, bytes).work / (us * 1e3))
        });
        Some(rates.fold(0.0, f64::max)).filter(|&rate| rate > 0.0)
    };
    let usual = nodes.inside.bytes_per_second;
    // A link that was not measured alone must not be what holds back the groups that span nodes.
    let needed = rate(between, 1.0, f64::INFINITY).map_or(usual, |rate| usual.max(1.25 * rate));
    let inside_rate = rate(inside, 1.0, f64::INFINITY);
    let between_rate = rate(between, f64::INFINITY, 1.0);
    nodes.inside.bytes_per_second = inside_rate.unwrap_or(needed);
    nodes.between.bytes_per_second = between_rate.unwrap_or(nodes.between.bytes_per_second);

    let shortfall = |tables: &[&Measured]| {
        let ratios = tables.iter().filter_map(|table| {
            let (&bytes, us) = table.us_by_bytes.first_key_value()?;
            (bytes < KNEE_BYTES).then(|| us / predict(&nodes, table, bytes))
        });
        ratios.reduce(f64::min)
    };
    let near = shortfall(inside);
    let far = shortfall(between);
    // One worker count cannot tell the launch from the latency inside a node. The launch is what
    // differs more between machines, so the latency starts from NVLink's.
    nodes.tuning.launch_us *= near.or(far).unwrap_or(1.0);
    nodes.between.latency = (nodes.between.latency * far.unwrap_or(1.0)).round();
    nodes
}

fn assumptions(inside: &[&Measured], between: &[&Measured], nodes: &Nodes) -> Vec<String> {
    let mut assumed = Vec::new();
    for (tables, level) in [(inside, "inside one node"), (between, "between nodes")] {
        let sizes = || tables.iter().flat_map(|table| table.us_by_bytes.keys());
        let knee = KNEE_BYTES >> 10;
        let doubt = |lack: &str, figure: &str| {
            format!(
                "No size {lack} was measured {level}, so that {figure} is little more than a guess."
            )
        };
        if tables.is_empty() {
            assumed.push(format!(
                "Nothing was measured {level}, so that link is a guess, modelled on a DGX A100's."
            ));
        } else if sizes().all(|&bytes| bytes >= KNEE_BYTES) {
            assumed.push(doubt(&format!("under {knee} KiB"), "latency"));
        } else if sizes().all(|&bytes| bytes < KNEE_BYTES) {
            assumed.push(doubt(&format!("of {knee} KiB or more"), "rate"));
        }
    }
    if nodes.workers_per_node > 1 && widths(between).len() < 2 {
        let ports = if nodes.between.ports > 1 { "a port for each worker" } else { "one port" };
        assumed.push(format!(
            "A node is taken to have {ports}. Runs across nodes with two different numbers of workers in each would tell."
        ));
    }
    let shapes = inside.iter().chain(between).map(|table| (table.nodes, table.workers_per_node));
    if BTreeSet::from_iter(shapes).len() == 1 {
        assumed.push(
            "Only one shape of group was measured, so nothing checks how times change with the number of workers.".to_owned(),
        );
    }
    assumed
}

pub(super) fn describe(nodes: &Nodes) -> Vec<String> {
    let Nodes { workers_per_node, inside, between, tuning, .. } = nodes;
    let link = |link: &Wire| {
        format!("{:.2} µs, {:.3} GB/s", link.latency / 1e3, link.bytes_per_second / 1e9)
    };
    let switch = if tuning.switch_reduces { ", with allreduce in the switch" } else { "" };
    vec![
        format!("inside a node of {workers_per_node}: {}{switch}", link(inside)),
        format!("between nodes: {} a port, {} to a node", link(between), between.ports),
        format!("launch time: {:.2} µs", tuning.launch_us),
    ]
}
