//! The simulator's error on measured clusters: `cargo bench --bench networks -- FILE.csv`.
//!
//! The file has the columns `system,nodes,devices_per_node,collective,bytes,seconds`, and
//! `docs/simulator.md` says where its figures come from. Sizes under 1 kB are left out.

#[path = "../tests/clusters/probe.rs"]
mod probe;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;
use trainyard::calibration::{self, Library, Measurement, Pattern};
use trainyard::{Error, Network, Result};

#[derive(Deserialize)]
struct Row {
    system: String,
    nodes: usize,
    devices_per_node: usize,
    collective: String,
    bytes: u64,
    seconds: f64,
}

impl Row {
    fn shape(&self) -> (usize, usize) {
        (self.nodes, self.devices_per_node)
    }

    fn pattern(&self) -> Option<Pattern> {
        match &*self.collective {
            "all_reduce" => Some(Pattern::Allreduce),
            "all_gather" => Some(Pattern::Allgather),
            "reduce_scatter" => Some(Pattern::ReduceScatter),
            "alltoall" => Some(Pattern::Alltoall),
            _ => None,
        }
    }
}

fn main() -> Result<()> {
    let Some(file) = std::env::args().skip(1).find(|argument| argument.ends_with(".csv")) else {
        println!("nothing is measured without a CSV file of measurements");
        return Ok(());
    };
    let mut systems: BTreeMap<String, Vec<Row>> = BTreeMap::new();
    for row in csv::Reader::from_path(file).map_err(Error::other)?.deserialize() {
        let row: Row = row.map_err(Error::other)?;
        if row.bytes >= 1000 && row.pattern().is_some() {
            systems.entry(row.system.clone()).or_default().push(row);
        }
    }
    println!("{:<56} rows  median  90th percentile", "|simulated / measured - 1|");
    presets(&systems)?;
    for (system, rows) in &systems {
        other_shapes(system, rows)?;
        other_sizes(system, rows)?;
    }
    Ok(())
}

fn presets(systems: &BTreeMap<String, Vec<Row>>) -> Result<()> {
    let mut pooled = Vec::new();
    for (system, rows) in systems {
        let network = match system.split('-').next() {
            Some("a100") => Network::dgx_a100(),
            Some("h100") => Network::dgx_h100(),
            _ => continue,
        };
        let errors = errors(&network, rows)?;
        pooled.extend(&errors);
        print(&format!("{system}: the preset"), errors);
    }
    print("the presets, pooled", pooled);
    Ok(())
}

/// Predicts each shape of group from a fit to the others.
fn other_shapes(system: &str, rows: &[Row]) -> Result<()> {
    let shapes = BTreeSet::from_iter(rows.iter().map(Row::shape));
    let mut pooled = Vec::new();
    for &shape in shapes.iter().filter(|_| shapes.len() > 1) {
        let (left_out, given): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.shape() == shape);
        let errors = errors(&fit(system, rows, &given)?, left_out)?;
        pooled.extend(&errors);
        print(&format!("{system}: {} x {} from the other shapes", shape.0, shape.1), errors);
    }
    print(&format!("{system}: each shape from the others, pooled"), pooled);
    Ok(())
}

/// Leaves out every other size, first the odd ones and then the even, but never a table's ends.
/// The gaps to bridge are thus twice as wide, on a logarithmic scale, as those that a user has.
fn other_sizes(system: &str, rows: &[Row]) -> Result<()> {
    let mut tables: BTreeMap<_, BTreeMap<u64, &Row>> = BTreeMap::new();
    for row in rows {
        tables.entry((row.shape(), &row.collective)).or_default().insert(row.bytes, row);
    }
    let mut pooled = Vec::new();
    for parity in [0, 1] {
        let mut left_out = Vec::new();
        let mut given = Vec::new();
        for table in tables.values() {
            for (index, &row) in table.values().enumerate() {
                let is_inner = (1..table.len() - 1).contains(&index);
                if is_inner && index % 2 == parity { left_out.push(row) } else { given.push(row) }
            }
        }
        pooled.extend(errors(&fit(system, rows, &given)?, left_out)?);
    }
    print(&format!("{system}: each size from its neighbours"), pooled);
    Ok(())
}

fn fit(system: &str, all: &[Row], given: &[&Row]) -> Result<Network> {
    let measurement = |row: &&Row| {
        let time = Duration::try_from_secs_f64(row.seconds).ok()?;
        Some(Measurement::new(row.pattern()?, row.nodes, row.devices_per_node, row.bytes, time))
    };
    let library = if system.starts_with("lassen") { Library::Mpi } else { Library::Nccl };
    let node_size = all.iter().map(|row| row.devices_per_node).max().unwrap_or(1);
    let measurements = Vec::from_iter(given.iter().filter_map(measurement));
    Ok(calibration::fit(&measurements, library, node_size)?.network)
}

fn errors<'a>(network: &Network, rows: impl IntoIterator<Item = &'a Row>) -> Result<Vec<f64>> {
    let error = |row: &Row| {
        let seconds = probe::seconds(network, row.pattern()?, row.shape(), row.bytes as f64);
        Some(seconds.map(|seconds| (seconds / row.seconds - 1.0).abs()))
    };
    rows.into_iter().filter_map(error).collect()
}

fn print(what: &str, mut errors: Vec<f64>) {
    errors.sort_by(f64::total_cmp);
    let percent = |share: f64| 100.0 * errors[(share * errors.len() as f64).ceil() as usize - 1];
    if !errors.is_empty() {
        println!("{what:<56} {:>4} {:>6.1}% {:>15.1}%", errors.len(), percent(0.5), percent(0.9));
    }
}
