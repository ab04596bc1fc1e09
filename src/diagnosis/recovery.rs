//! The wording of a trainer that cannot be recovered, or of a test that missed its fault.

use std::sync::Arc;

use super::words::{count, names, time};
use crate::error::{Error, ErrorKind};
use crate::protocol::{Signature, WorkerId};
use crate::settings::{Crash, Nanos, Outage};

const SHAPE: &str = "Shape the trainer as set-up (with any split), then load_checkpoint, then a \
                     loop whose rounds end in checkpoint.";

/// What a restarted trainer does that its earlier incarnation did not.
#[derive(Clone, Copy)]
pub(crate) enum Strayed<'a> {
    Called(&'a Signature),
    Waits(&'a Signature),
    Returned,
}

/// What its earlier incarnation did next.
#[derive(Clone, Copy)]
pub(crate) enum Earlier<'a> {
    Called(&'a Signature),
    SawEnd(&'a Signature),
}

pub(crate) fn replay(how: Strayed<'_>, earlier: Earlier<'_>) -> Error {
    let before = match earlier {
        Earlier::Called(call) => format!("called {call}"),
        Earlier::SawEnd(call) => format!("saw the end of {call}"),
    };
    let now = match how {
        Strayed::Called(call) => format!("calls {call}"),
        Strayed::Waits(call) => format!("waits in {call}"),
        Strayed::Returned => "returns".to_owned(),
    };
    mismatch(format!(
        "the restarted trainer does not repeat its calls\n  \
         before the crash  it {before}\n  \
         after the restart it {now}\n\
         {SHAPE}\n\
         Everything that decides which calls come next must be in the checkpoint or follow from \
         `version`."
    ))
}

pub(crate) fn checkpoint_before_load(checkpoint: &Signature) -> Error {
    mismatch(format!(
        "{checkpoint} comes before the first load_checkpoint, so a restart could not use it\n\
         {SHAPE}"
    ))
}

pub(crate) fn checkpoint_overlaps(checkpoint: &Signature, other: &Signature) -> Error {
    mismatch(format!(
        "{checkpoint} overlaps {other}\n\
         A checkpoint must be the worker's only unfinished call: await the others first."
    ))
}

pub(crate) fn load_overlaps(call: &Signature) -> Error {
    mismatch(format!(
        "{call} overlaps load_checkpoint, which replaces tables and messages with those on disk\n\
         Await load_checkpoint first."
    ))
}

/// `what` is a table or a message.
pub(crate) fn split_after_load(checkpoint: &Signature, what: &str) -> Error {
    mismatch(format!(
        "{checkpoint} cannot store {what} of a world that was split after load_checkpoint\n{SHAPE}"
    ))
}

/// It goes on from the name of the checkpoint's file.
pub(crate) fn perhaps_renamed<'a>(
    new: impl Iterator<Item = &'a Arc<str>>,
    unopened: impl Iterator<Item = &'a Arc<str>>,
) -> String {
    let (new, unopened) = (names(new), names(unopened));
    format!(
        "has no values for table {new}, and holds table {unopened}, which this run has not \
         opened. If a table was renamed, open it under its stored name. If it is meant to start \
         afresh, use allow_new_tables(true)."
    )
}

pub(crate) fn checkpoint_not_stored(checkpoint: &Signature) -> Error {
    let message = format!(
        "{checkpoint} would store nothing, since the cluster has no checkpoint_dir\n\
         Under MPI a failure ends the whole job, and the next can resume only from disk. Give a \
         checkpoint_dir, or use allow_unstored_checkpoints(true) if the job need not resume."
    );
    Error::new(ErrorKind::Checkpoint, message)
}

pub(crate) fn never_fired(crash: &Crash, calls: u64) -> Error {
    Error::invalid(format!(
        "{crash:?} never fired, so the run did not test it; rank {} made {} in its first life",
        crash.rank,
        count(calls, "call")
    ))
}

pub(crate) fn never_met(outage: &Outage) -> Error {
    Error::invalid(format!("no traffic met {outage:?}, so the run did not test it"))
}

/// The error of a call of `caller`'s that needs `worker`.
pub(crate) fn lost(worker: WorkerId, caller: WorkerId) -> Error {
    let message = if worker == caller {
        "this worker has crashed since that world was formed; it takes part again through `regroup`"
            .to_owned()
    } else {
        format!("rank {} is lost; `regroup` gives a world of those that are left", worker.0)
    };
    Error::new(ErrorKind::WorkerLost, message)
}

pub(crate) fn all_lost(now: Nanos) -> Error {
    let message = format!("by {}, every worker that the job still had is lost", time(now));
    Error::new(ErrorKind::WorkerLost, message)
}

pub(crate) fn locals_differ(version: u64) -> Error {
    let message = format!(
        "checkpoint {version} was written by another number of workers, whose local states differ. \
         Use load_checkpoint_all, and divide them anew."
    );
    Error::new(ErrorKind::Checkpoint, message)
}

/// Adds to the failure of a run in which a replayed worker got no further than this `call`.
pub(crate) fn after_resume(error: Error, rank: usize, call: &Signature) -> Error {
    error.reworded(|cause| {
        format!(
            "{cause}\nRank {rank} made {} right after it resumed from a checkpoint. A trainer that \
             talks to others only after a load cannot be replayed, since they have not restarted. \
             If this one does, test it with Recovery::Restart, which restarts all, as a cluster does.",
            call.brief()
        )
    })
}

pub(crate) fn too_many_restarts(who: &str, restarts: u32, now: Nanos) -> Error {
    let message = format!(
        "the {who} has crashed {restarts} times without a new checkpoint, by {}; checkpoint more \
         often, or leave more time between crashes",
        time(now)
    );
    Error::new(ErrorKind::TimeLimit, message)
}

fn mismatch(message: String) -> Error {
    Error::new(ErrorKind::Mismatch, message)
}
