//! The trainer that acts for one Python process.
//!
//! It lets the process run until that has to wait, starts the calls that the process has made
//! meanwhile, and awaits one of those that it waits for. The simulator's only thread is blocked
//! while the process runs, so simulated time stands still, and only one rank runs at a time.

use std::collections::HashMap;

use futures_util::stream::{AbortHandle, Abortable, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use pyo3::prelude::*;
use trainyard::{Error, Result, Worker};

use crate::calls::{Call, CallId, Outcome, Worlds};
use crate::memory::MemoryFile;

/// What a rank hands over with: `Turn` in `_protocol.py`.
#[derive(FromPyObject)]
struct Turn {
    calls: Vec<Call>,
    cancelled: Vec<CallId>,
    /// The rank goes on when any one of these has finished.
    awaited: Vec<CallId>,
}

pub async fn act_for_rank(host: &Py<PyAny>, w: Worker) -> Result<()> {
    let memory: Py<MemoryFile> = Python::attach(|py| {
        PyResult::Ok(host.call_method1(py, "start", (w.rank(),))?.extract(py)?)
    })
    .map_err(Error::other)?;
    let worlds = Worlds::new(&w);
    let mut unfinished = FuturesUnordered::new();
    let mut cancellers = HashMap::new();
    let mut finished = Vec::new();
    while let Some(turn) = resume(host, &w, std::mem::take(&mut finished))? {
        for call in turn.calls {
            let id = call.id;
            let (canceller, registration) = AbortHandle::new_pair();
            cancellers.insert(id, canceller);
            let outcome = Abortable::new(call.start(&worlds, memory.get())?, registration);
            unfinished.push(outcome.map(move |outcome| (id, outcome.ok())));
        }
        turn.cancelled.iter().filter_map(|id| cancellers.get(id)).for_each(AbortHandle::abort);
        while let Some((id, outcome)) = unfinished.next().await {
            cancellers.remove(&id);
            let Some(outcome) = outcome else { continue };
            finished.push((id, outcome?));
            if turn.awaited.contains(&id) {
                break;
            }
        }
    }
    Ok(())
}

/// Gives `None` once the rank has returned.
fn resume(host: &Py<PyAny>, w: &Worker, finished: Vec<(CallId, Outcome)>) -> Result<Option<Turn>> {
    Python::attach(|py| {
        let replies = Vec::from_iter(
            finished.into_iter().map(|(id, outcome)| (id, outcome.sender, outcome.received)),
        );
        let arguments = (w.rank(), w.now().as_secs_f64(), replies);
        host.call_method1(py, "resume", arguments)?.extract::<Option<Turn>>(py)
    })
    .map_err(Error::other)
}
