//! The checkpoint that a trainer has last seen, and the shape that it must have to be recovered.

use std::sync::Arc;

use super::call_table::CallTable;
use crate::diagnosis;
use crate::error::Result;
use crate::protocol::{Saved, Signature, Verb};
use crate::settings::Settings;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// The newest that the trainer saw, in any incarnation.
    pub latest: Option<Arc<Saved>>,
    pub restarts_since: u32,
    /// What the present incarnation has seen.
    pub version: u64,
    pub first_load: Load,
    /// The `checkpoint` call that is unfinished.
    pub under_way: Option<Box<Signature>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Load {
    #[default]
    NotStarted,
    Unfinished,
    Done,
}

impl Checkpoints {
    /// Checks that this call may start now.
    #[inline]
    pub fn admit(
        &mut self,
        call: &Signature,
        table: &CallTable,
        settings: &Settings,
    ) -> Result<()> {
        match call.verb {
            Verb::LoadCheckpoint if self.first_load == Load::NotStarted => {
                self.first_load = Load::Unfinished
            }
            Verb::Checkpoint if settings.recovers() && self.first_load != Load::Done => {
                return Err(diagnosis::checkpoint_before_load(call));
            }
            Verb::Checkpoint => {
                if let Some(other) = table.oldest_call() {
                    return Err(diagnosis::checkpoint_overlaps(call, other));
                }
                self.under_way = Some(Box::new(call.clone()));
                return Ok(());
            }
            Verb::Open => {}
            verb if self.first_load == Load::Unfinished
                && settings.checkpoint_dir.is_some()
                && (verb == Verb::Send || call.table().is_some()) =>
            {
                return Err(diagnosis::load_overlaps(call));
            }
            _ => {}
        }
        match &self.under_way {
            Some(checkpoint) => Err(diagnosis::checkpoint_overlaps(checkpoint, call)),
            None => Ok(()),
        }
    }

    /// The trainer takes the reply to a `checkpoint` or a `load_checkpoint`; what it gets is
    /// `latest`. Says whether a round begins here.
    pub fn on_take(&mut self, verb: Verb, saved: Option<Arc<Saved>>) -> bool {
        let is_checkpoint = verb == Verb::Checkpoint;
        // A replayed load has the reply of the first, and the trainer has seen newer ones since.
        if is_checkpoint || self.latest.is_none() {
            self.latest = saved;
        }
        self.version = self.latest.as_ref().map_or(0, |saved| saved.version);
        if is_checkpoint {
            (self.under_way, self.restarts_since) = (None, 0);
        }
        is_checkpoint || std::mem::replace(&mut self.first_load, Load::Done) != Load::Done
    }

    pub fn on_crash(&mut self) {
        let (latest, restarts_since) = (self.latest.take(), self.restarts_since + 1);
        *self = Checkpoints { latest, restarts_since, ..Checkpoints::default() };
    }
}
