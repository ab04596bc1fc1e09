//! A simulated cluster made from Python's settings, and its runs and searches.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use trainyard::binding::Search;
use trainyard::{Cluster, Crash, ErrorKind, Noise, Outage, Run, Sim};

use crate::failure::{in_python, raise};
use crate::network::NetworkChoice;
use crate::subject::Processes;

/// `Settings` in `_settings.py`, as far as they concern the simulator.
#[derive(FromPyObject)]
struct Settings {
    size: usize,
    seed: u64,
    network: NetworkChoice,
    ranks_per_network_node: Option<usize>,
    noise: Option<f64>,
    stragglers: Vec<(usize, f64)>,
    outages: Vec<OutageSetting>,
    time_limit: Option<f64>,
    trace: Option<PathBuf>,
    /// A rank, the number of a call, and whether the crash comes after that call.
    crash: Option<(usize, u64, bool)>,
    max_restarts: u32,
    restart_delay: f64,
    failure_timeout: Option<f64>,
    shrink_budget: u64,
    parallel_runs: usize,
    running: Option<Vec<usize>>,
}

/// `Outage` in `_settings.py`.
#[derive(FromPyObject)]
struct OutageSetting {
    ranks: Vec<usize>,
    start: f64,
    end: f64,
    slowdown: Option<f64>,
}

/// `Totals` in `_native.pyi`.
type Totals = (Vec<Py<PyAny>>, f64, Vec<(f64, f64, u64, u64)>, u32);

#[pyclass(frozen)]
pub struct Simulator(Cluster<Sim>);

/// Each `session` is a `Session` of `_host/session.py`.
#[pymethods]
impl Simulator {
    #[new]
    fn new(settings: Settings) -> PyResult<Self> {
        let mut network = settings.network.resolve(settings.size)?;
        if let Some(ranks) = settings.ranks_per_network_node {
            network = network.resize_nodes(ranks);
        }
        let mut cluster = Cluster::simulated(settings.size)
            .seed(settings.seed)
            .network(network)
            .restart_delay(duration("restart_delay", settings.restart_delay)?)
            .max_restarts(settings.max_restarts)
            .shrink_budget(settings.shrink_budget)
            .synchronous_sends(true)
            // The host gives its own, in PyTorch's terms.
            .warnings(false)
            // `GradScaler` overflows on purpose.
            .check_finite(false)
            .parallel_runs(settings.parallel_runs);
        if let Some(running) = settings.running {
            cluster = cluster.twins_of(running);
        }
        if let Some(sigma) = settings.noise {
            cluster = cluster.noise(Noise::log_normal(sigma));
        }
        for (rank, slowdown) in settings.stragglers {
            cluster = cluster.straggler(rank, slowdown);
        }
        for outage in settings.outages {
            cluster = cluster.outage(outage.resolve()?);
        }
        if let Some(limit) = settings.time_limit {
            cluster = cluster.time_limit(duration("time_limit", limit)?);
        }
        if let Some(timeout) = settings.failure_timeout {
            cluster = cluster.failure_timeout(duration("failure_timeout", timeout)?);
        }
        // An empty run checks the settings before any process is started. An error that has a
        // diagnosis is about the run itself, such as an outage that it has not met.
        if let Err(error) = cluster.run(async |_| Ok(()))
            && error.diagnosis().is_none()
        {
            return Err(PyValueError::new_err(error.to_string()));
        }
        if let Some((rank, call, is_after)) = settings.crash {
            let crash = if is_after { Crash::after_call } else { Crash::at_call };
            cluster = cluster.crash(crash(rank, call));
        }
        if let Some(file) = settings.trace {
            cluster = cluster.trace_to(file);
        }
        Ok(Simulator(cluster))
    }

    fn run(&self, py: Python<'_>, session: Py<PyAny>) -> PyResult<Totals> {
        let run = py.detach(|| Search::new(&self.0, Processes(session)).run());
        run.map(|run| totals(py, &run)).map_err(|error| raise(py, &error))
    }

    fn explore(
        &self,
        py: Python<'_>,
        session: Py<PyAny>,
        schedules: u64,
        check: Py<PyAny>,
    ) -> PyResult<u64> {
        // A restart would hide the failure that a schedule has brought out.
        let cluster = self.0.clone().max_restarts(0);
        let check = |run: &Run<Py<PyAny>>| {
            in_python(|py| check.call1(py, (totals(py, run),)).map(drop))
                .map_err(|error| error.with_kind(ErrorKind::Panic))
        };
        let search = Search::new(&cluster, Processes(session));
        let explored = py.detach(|| search.explore(schedules, check));
        explored.map(|explored| explored.runs).map_err(|error| raise(py, &error))
    }

    fn check_determinism(&self, py: Python<'_>, session: Py<PyAny>) -> PyResult<()> {
        let checked = py.detach(|| Search::new(&self.0, Processes(session)).check_determinism());
        checked.map_err(|error| raise(py, &error))
    }
}

impl OutageSetting {
    fn resolve(self) -> PyResult<Outage> {
        let start = duration("an outage's start", self.start)?;
        let end = duration("an outage's end", self.end)?;
        Ok(match self.slowdown {
            None => Outage::cut_off(self.ranks, start..end),
            Some(slowdown) => Outage::slow(self.ranks, start..end, slowdown),
        })
    }
}

pub fn duration(what: &str, seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        PyValueError::new_err(format!(
            "{what} is {seconds}; it must be 0 or more seconds, and finite"
        ))
    })
}

fn totals(py: Python<'_>, run: &Run<Py<PyAny>>) -> Totals {
    let outputs = run.outputs().iter().map(|output| output.clone_ref(py));
    let ranks = run.workers().iter().map(|rank| {
        let computing = rank.computing.as_secs_f64();
        (computing, rank.waiting.as_secs_f64(), rank.bytes_sent, rank.bytes_received)
    });
    (outputs.collect(), run.elapsed().as_secs_f64(), ranks.collect(), run.workers()[0].restarts)
}
