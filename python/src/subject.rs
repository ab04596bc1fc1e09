//! Python's processes as what the library runs, restarts and compares.

use pyo3::prelude::*;
use trainyard::binding::{Fingerprint, Purpose, Subject};
use trainyard::{CallInfo, Difference, Result, Run, Worker};

use crate::failure::{Description, Failure, in_python};
use crate::trainer::act_for_rank;

/// It holds the `Session` of `_host/session.py`.
pub struct Processes(pub Py<PyAny>);

impl Subject for Processes {
    /// `Output` in `_host/plan.py`.
    type Output = Py<PyAny>;
    /// `Job` in `_host/job.py`.
    type Job = Py<PyAny>;

    fn begin(&self, purpose: Purpose) -> Result<Self::Job> {
        let arguments = (purpose == Purpose::First, purpose == Purpose::Twin);
        in_python(|py| self.0.call_method1(py, "begin", arguments))
    }

    async fn train(&self, job: &Self::Job, worker: Worker) -> Result<Self::Output> {
        act_for_rank(job, worker).await
    }

    fn end(&self, job: Self::Job, run: Result<Run<Self::Output>>) -> Result<Run<Self::Output>> {
        let Err(error) = &run else {
            in_python(|py| job.call_method0(py, "close"))?;
            return run;
        };
        let exception = in_python(|py| {
            let exception = job.call_method1(py, "fail", (Failure::new(py, error)?,))?;
            Ok(PyErr::from_value(exception.into_bound(py)))
        })?;
        Err(trainyard::Error::other(exception).with_kind(error.kind()))
    }

    fn difference(&self, outputs: [&Self::Output; 2]) -> Result<Option<Difference>> {
        let [expected, found] = outputs;
        let difference: Option<(String, String, String)> =
            in_python(|py| self.0.call_method1(py, "difference", (expected, found))?.extract(py))?;
        Ok(difference.map(|(place, one, other)| Difference { place, values: [one, other] }))
    }

    fn fingerprint(&self, rank: usize, call: &CallInfo, digest: u64) -> Option<Fingerprint> {
        // A call without a description is the library's own, such as the end of a trainer.
        let description = call.note::<Description>()?;
        let own = in_python(|py| {
            let arguments = (rank, description, digest);
            self.0.call_method1(py, "fingerprint", arguments)?.extract::<Option<(u64, u64)>>(py)
        });
        // Leaving the call out could hide a difference, so after a fault it is compared as it is.
        let (stream, digest) = own.unwrap_or(Some((0, digest)))?;
        Some(Fingerprint { stream, digest })
    }
}
