//! Failures in both directions: Python's exceptions as the library's errors, and those as data.

use std::error::Error as _;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use trainyard::{CallInfo, Diagnosis, Error, ErrorKind};

pyo3::create_exception!(
    trainyard_torch._native,
    SimulatorError,
    PyException,
    "Its only argument is a `Failure`."
);

/// `Call` in `_protocol.py`, which every call of a rank has as its note.
pub type Description = Py<PyAny>;

/// An error with its diagnosis. `_native.pyi` explains the fields.
#[pyclass(frozen, get_all)]
pub struct Failure {
    kind: String,
    message: String,
    cause: Option<Py<PyAny>>,
    schedule: Option<String>,
    time: f64,
    ranks: Vec<Py<RankStatus>>,
    disputed: Vec<(usize, Option<Description>)>,
    difference: Option<(String, String, String)>,
    calls_without_crash: Option<u64>,
    unmet_outage: Option<usize>,
}

/// The library's type of this name, with the ranks' own descriptions of their calls.
#[pyclass(frozen, get_all)]
pub struct RankStatus {
    has_returned: bool,
    awaited: Vec<Description>,
    collectives: u64,
    unreceived: Option<(usize, Description)>,
}

#[pymethods]
impl Failure {
    /// The cause's traceback holds this object, and the garbage collector has to see that cycle.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.cause)
    }
}

impl Failure {
    pub fn new(py: Python<'_>, error: &Error) -> PyResult<Self> {
        let none = Diagnosis::default();
        let diagnosis = error.diagnosis().unwrap_or(&none);
        let describe = |call: &CallInfo| description(py, call);
        let mut ranks = Vec::new();
        for rank in &diagnosis.ranks {
            let unreceived = rank.unreceived.as_ref();
            let status = RankStatus {
                has_returned: rank.has_returned,
                awaited: rank.awaited.iter().filter_map(describe).collect(),
                collectives: rank.collectives,
                unreceived: unreceived.and_then(|(sender, send)| Some((*sender, describe(send)?))),
            };
            ranks.push(Py::new(py, status)?);
        }
        let cause = error.source().and_then(|source| source.downcast_ref::<PyErr>());
        let disputed = diagnosis.disputed.iter();
        Ok(Failure {
            kind: format!("{:?}", error.kind()),
            message: error.to_string(),
            cause: cause.map(|cause| cause.clone_ref(py).into_value(py).into_any()),
            schedule: error.schedule().map(str::to_owned),
            time: diagnosis.time.as_secs_f64(),
            ranks,
            disputed: disputed
                .map(|(rank, call)| (*rank, call.as_ref().and_then(describe)))
                .collect(),
            difference: diagnosis.difference.clone().map(|difference| {
                let [one, other] = difference.values;
                (difference.place, one, other)
            }),
            calls_without_crash: diagnosis.unfired.as_ref().map(|(_, calls)| *calls),
            unmet_outage: diagnosis.unmet_outage,
        })
    }
}

fn description(py: Python<'_>, call: &CallInfo) -> Option<Description> {
    call.note::<Description>().map(|description| description.clone_ref(py))
}

pub fn raise(py: Python<'_>, error: &Error) -> PyErr {
    match Failure::new(py, error).and_then(|failure| Py::new(py, failure)) {
        Ok(failure) => SimulatorError::new_err((failure,)),
        Err(own) => own,
    }
}

/// Calls into Python. The class of an exception decides what the library does about it.
pub fn in_python<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> trainyard::Result<T> {
    Python::attach(|py| {
        body(py).map_err(|exception| {
            let class = exception.get_type(py).name().map(|name| name.to_string());
            let kind = match class.as_deref() {
                // Only this kind restarts the job.
                Ok("RankFailed") => ErrorKind::Other,
                Ok("Mismatch" | "CheckFailed") => ErrorKind::Mismatch,
                Ok("EndlessPolling" | "EndlessWaiting") => ErrorKind::Deadlock,
                // What is left is a limit of real time or a fault of the host. Neither depends on
                // the schedule, and so this kind is not shrunk.
                _ => ErrorKind::Limit,
            };
            Error::other(exception).with_kind(kind)
        })
    })
}
