//! One worker's state from its first `Init` until each `Init` has had its matching end.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::run::Connection;
use super::world::LocalWorkers;
use crate::settings::warn;
use crate::{Consistency, Updater};

/// Whose `Init` function was called. A program may use both, which then share the session.
#[derive(Clone, Copy, PartialEq)]
pub enum Interface {
    Multiverso,
    Rabit,
}

#[derive(Default)]
pub struct InitSession {
    /// This and the updater hold for the tables that are made from now on.
    pub consistency: Consistency,
    pub updater: Updater,
    /// The worker's tables, by the handle that C code has.
    pub tables: BTreeMap<usize, TableInfo>,
    /// The global and local state that `RabitLoadCheckPoint` last gave its caller pointers into.
    pub loaded_state: [Vec<u8>; 2],
    /// The interfaces that have been initialised and not yet ended.
    pub interfaces: Vec<Interface>,
    checkpoint_dir: Option<PathBuf>,
    has_checkpointed: bool,
    /// The run is joined only when a call needs it, so that either `Init` can name the directory.
    connection: Option<Connection>,
}

/// A table that the worker has made.
#[derive(Clone, Copy)]
pub struct TableInfo {
    /// Its place in [`Handles::tables`](super::run::Handles::tables).
    pub index: usize,
    pub shape: (usize, usize),
    pub kind: TableKind,
    pub consistency: Consistency,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TableKind {
    Array,
    Matrix,
}

impl InitSession {
    pub fn set_checkpoint_dir(&mut self, dir: PathBuf) -> Result<()> {
        let is_fixed = self.checkpoint_dir.is_some() || self.connection.is_some();
        if is_fixed && self.checkpoint_dir.as_ref() != Some(&dir) {
            bail!(
                "trainyard_checkpoint_dir cannot change once it is set or the workers have met; give it to the first Init"
            );
        }
        self.checkpoint_dir = Some(dir);
        Ok(())
    }

    /// Notes that the worker takes a checkpoint. Rank 0 says once if a job of processes stores none.
    pub fn note_checkpoint(&mut self, world: &LocalWorkers, rank: usize) {
        let is_first = !std::mem::replace(&mut self.has_checkpointed, true);
        if is_first && rank == 0 && world.processes > 1 && self.checkpoint_dir.is_none() {
            warn(
                "RabitCheckPoint stores nothing, so this job cannot resume after a failure; give \
                 trainyard_checkpoint_dir=PATH to RabitInit",
            );
        }
    }

    /// The connection to the worker's trainer. The first call joins the run.
    pub fn connection(&mut self, world: &LocalWorkers, rank: usize) -> Result<Connection> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => world.join(rank, self.checkpoint_dir.as_deref())?,
        };
        Ok(self.connection.insert(connection).clone())
    }

    /// Tells the other workers that this one has finished, and waits until they have too.
    pub fn finish(mut self, world: &LocalWorkers, rank: usize) -> Result<()> {
        match self.connection.take() {
            Some(connection) => connection.close(),
            // The child of a `fork` does not speak for its parent.
            None if world.is_inherited() => {}
            // The others wait for this worker's trainer to return, even if it never made a call.
            None => world.join(rank, self.checkpoint_dir.as_deref())?.close(),
        }
        Ok(())
    }
}
