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
