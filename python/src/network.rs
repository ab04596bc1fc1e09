//! The network that Python's settings name.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use trainyard::Network;

use crate::simulator::duration;

#[derive(FromPyObject)]
pub enum NetworkChoice {
    LatencyAndBandwidth(f64, f64),
    NameOrFile(PathBuf),
}

impl NetworkChoice {
    /// For a site of so many `workers`.
    pub fn resolve(&self, workers: usize) -> PyResult<Network> {
        let file = match self {
            Self::LatencyAndBandwidth(latency, bandwidth) => {
                return Ok(Network::new(duration("the network's latency", *latency)?, *bandwidth));
            }
            Self::NameOrFile(file) => file,
        };
        if let Some(known) = file.to_str().and_then(|name| Network::named(name, workers)) {
            return Ok(known);
        }
        match file.to_str() {
            Some("ethernet-10g") => Ok(Network::ethernet_10g()),
            Some("ideal") => Ok(Network::ideal()),
            _ if file.exists() => {
                Network::load(file).map_err(|error| PyValueError::new_err(error.to_string()))
            }
            _ => Err(PyValueError::new_err(format!(
                "the network {file:?} is neither a file nor one of ethernet-10g, ideal, dgx-a100, \
                 dgx-h100, dgx-b200 and gb200-nvl72"
            ))),
        }
    }
}
