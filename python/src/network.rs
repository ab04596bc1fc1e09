//! The network that Python's settings name.

use std::error::Error;
use std::fs;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::Value;
use trainyard::Network;

use crate::simulator::duration;

#[derive(FromPyObject)]
pub enum NetworkChoice {
    LatencyAndBandwidth(f64, f64),
    NameOrFile(PathBuf),
}

impl NetworkChoice {
    pub fn resolve(self) -> PyResult<Network> {
        let file = match self {
            Self::LatencyAndBandwidth(latency, bandwidth) => {
                return Ok(Network::new(duration("the network's latency", latency)?, bandwidth));
            }
            Self::NameOrFile(file) => file,
        };
        match file.to_str() {
            Some("ethernet-10g") => Ok(Network::ethernet_10g()),
            Some("ideal") => Ok(Network::ideal()),
            Some("dgx-a100") => Ok(Network::dgx_a100()),
            Some("dgx-h100") => Ok(Network::dgx_h100()),
            _ if file.exists() => {
                Network::load(file).map_err(|error| PyValueError::new_err(error.to_string()))
            }
            _ => Err(PyValueError::new_err(format!(
                "the network {file:?} is neither a file nor one of ethernet-10g, ideal, dgx-a100 \
                 and dgx-h100"
            ))),
        }
    }
}

/// The same links, with `ranks` in each node and as many nodes in a site as before. A flat network
/// stays as it is.
pub fn with_nodes_of(network: Network, ranks: usize) -> PyResult<Network> {
    match network.workers_per_node() {
        Some(before) if before != ranks => resize_nodes(&network, before, ranks).map_err(|error| {
            PyValueError::new_err(format!("the network cannot have nodes of {ranks}: {error}"))
        }),
        _ => Ok(network),
    }
}

/// A network shows its parts only in its file, which `docs/network-files.md` describes.
fn resize_nodes(network: &Network, before: usize, ranks: usize) -> Result<Network, Box<dyn Error>> {
    let file = memfd_create("network", MemfdFlags::CLOEXEC)?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    network.save(&path)?;
    let mut json: Value = serde_json::from_slice(&fs::read(&path)?)?;
    json["nodes"]["workers_per_node"] = ranks.into();
    if let Some(Value::Array(tables)) = json.pointer_mut("/nodes/measured") {
        tables.retain(|table| table["workers_per_node"].as_u64() <= Some(ranks as u64));
    }
    if let Some(site) = json["sites"]["workers_per_site"].as_u64() {
        json["sites"]["workers_per_site"] = (site as usize / before).saturating_mul(ranks).into();
    }
    fs::write(&path, json.to_string())?;
    Ok(Network::load(&path)?)
}
