//! What the actors tell each other, under `Recovery::Regroup`, of a worker that is lost or rejoins.

use std::sync::Arc;

use super::ids::{CallId, TableId, WorkerId, WorldId};
use super::snapshot::Saved;
use crate::settings::TableSpec;

/// What a crashed worker leaves. The coordinator gets it when the crash is noticed.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Loss {
    pub worker: WorkerId,
    /// The number of its last call, by which late requests are told from those of a later incarnation.
    pub last_call: u64,
    /// Its clocks, counting the adds that have left. None is given if it is cut off, so that no round waits.
    pub clocks: Vec<(TableId, u64)>,
    /// Its messages that may still be on their way, oldest first.
    pub sent: Vec<SentMessage>,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct SentMessage {
    pub call: CallId,
    pub to: WorkerId,
    pub world: WorldId,
    pub tag: u32,
}

/// What a restarted worker learns as it is admitted, just before the reply to its `regroup`.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Admission {
    pub call: CallId,
    pub version: u64,
    pub saved: Option<Arc<Saved>>,
    /// The shared tables that keep clocks, each with the clock at which it takes part again.
    pub clocks: Vec<(TableId, Arc<TableSpec>, u64)>,
}
