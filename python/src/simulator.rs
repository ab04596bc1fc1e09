//! A simulated cluster made from Python's settings, and its runs and searches.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use trainyard::{Cluster, Error, Network, Noise, Run, Sim};

use crate::trainer::act_for_rank;

pyo3::create_exception!(
    trainyard_torch._native,
    SimulatorError,
    PyException,
    "Its arguments are the kind of failure, the message, and what a search adds to it."
);

#[derive(FromPyObject)]
enum NetworkChoice {
    LatencyAndBandwidth(f64, f64),
    NameOrFile(PathBuf),
}

/// The simulated seconds of a run, and each rank's seconds computing and waiting, and its bytes
/// sent and received.
type Totals = (f64, Vec<(f64, f64, u64, u64)>);

#[pyclass(frozen)]
pub struct Simulator(Cluster<Sim>);

#[pymethods]
impl Simulator {
    #[new]
    fn new(
        size: usize,
        seed: u64,
        network: NetworkChoice,
        noise: Option<f64>,
        stragglers: Vec<(usize, f64)>,
        time_limit: Option<f64>,
        trace: Option<PathBuf>,
    ) -> PyResult<Self> {
        // Ranks write files, so two runs at once could meet in them. And a run takes too long for
        // the hundreds that shrinking makes.
        let mut cluster = Cluster::simulated(size)
            .seed(seed)
            .network(network.resolve()?)
            .synchronous_sends(true)
            // `GradScaler` overflows on purpose.
            .check_finite(false)
            .parallel_runs(1)
            .shrinking(false);
        if let Some(sigma) = noise {
            cluster = cluster.noise(Noise::log_normal(sigma));
        }
        for (rank, slowdown) in stragglers {
            cluster = cluster.straggler(rank, slowdown);
        }
        if let Some(limit) = time_limit {
            cluster = cluster.time_limit(duration("time_limit", limit)?);
        }
        // A run checks the settings, and an empty one does so before any process is started.
        cluster.run(async |_| Ok(())).map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Simulator(match trace {
            Some(file) => cluster.trace_to(file),
            None => cluster,
        }))
    }

    fn run(&self, py: Python<'_>, host: Py<PyAny>) -> PyResult<Totals> {
        let run = py.detach(|| self.0.run(async |w| act_for_rank(&host, w).await));
        run.map(|run| totals(&run)).map_err(raise)
    }

    fn explore(&self, py: Python<'_>, host: Py<PyAny>, schedules: u64) -> PyResult<u64> {
        let check = |run: &Run<()>| {
            Python::attach(|py| host.call_method1(py, "check", (totals(run),)).map(drop))
                .map_err(Error::other)
        };
        let trainer = async |w| act_for_rank(&host, w).await;
        let explored = py.detach(|| self.0.explore(schedules, trainer, check));
        explored.map(|explored| explored.runs).map_err(raise)
    }
}

impl NetworkChoice {
    fn resolve(self) -> PyResult<Network> {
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

fn duration(what: &str, seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        PyValueError::new_err(format!("{what} is {seconds}; it must be 0 or more seconds"))
    })
}

fn totals(run: &Run<()>) -> Totals {
    let ranks = run.workers().iter().map(|rank| {
        let (computing, waiting) = (rank.computing.as_secs_f64(), rank.waiting.as_secs_f64());
        (computing, waiting, rank.bytes_sent, rank.bytes_received)
    });
    (run.elapsed().as_secs_f64(), ranks.collect())
}

fn raise(error: Error) -> PyErr {
    let schedule = error.schedule().map(str::to_owned);
    SimulatorError::new_err((format!("{:?}", error.kind()), error.to_string(), schedule))
}
