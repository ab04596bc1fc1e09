//! The checkpoint that a trainer has last seen, and the shape that it must have to be recovered.

use std::sync::Arc;

use super::call_table::CallTable;
use crate::diagnosis;
use crate::error::Result;
use crate::protocol::{Saved, SavedTensors, Signature, Verb};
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
    /// From a replay's load of a checkpoint until another call has ended: the first call since.
    pub since_resume: Option<Option<Box<Signature>>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Load {
    #[default]
    NotStarted,
    Unfinished,
    Done,
}

impl Checkpoints {
    /// Whether a checkpoint or the first load is unfinished, which limits what else may start.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.under_way.is_some() | (self.first_load == Load::Unfinished)
    }

    /// Checks that this call may start now.
    pub fn admit(
        &mut self,
        call: &Signature,
        table: &CallTable,
        settings: &Settings,
    ) -> Result<()> {
        if !call.verb.is_call() {
            return Ok(());
        }
        if let Some(first @ None) = &mut self.since_resume
            && call.verb != Verb::Open
        {
            *first = Some(Box::new(call.clone()));
        }
        match call.verb {
            verb if verb.loads() && self.first_load == Load::NotStarted => {
                self.first_load = Load::Unfinished
            }
            verb if verb.saves() && settings.recovers() && self.first_load != Load::Done => {
                return Err(diagnosis::checkpoint_before_load(call));
            }
            verb if verb.saves() => {
                if let Some(other) = table.oldest_call() {
                    return Err(diagnosis::checkpoint_overlaps(call, other));
                }
                self.under_way = Some(Box::new(call.clone()));
                return Ok(());
            }
            Verb::Open => {}
            verb if self.first_load == Load::Unfinished
                && settings.stores_checkpoints()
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

    /// The trainer takes the reply to a `checkpoint` or a load. Says whether a round begins here.
    pub fn on_take(
        &mut self,
        verb: Verb,
        saved: &mut Option<Arc<Saved>>,
        replays: bool,
        settings: &Settings,
    ) -> bool {
        let is_checkpoint = verb.saves();
        let is_first =
            !is_checkpoint && std::mem::replace(&mut self.first_load, Load::Done) != Load::Done;
        if is_first && replays && self.latest.is_some() {
            // A replayed load has the reply of the first, and the trainer has seen newer ones since.
            (*saved, self.since_resume) = (self.latest.clone(), Some(None));
        } else if is_first || is_checkpoint {
            self.latest = saved.as_ref().map(|saved| to_keep(saved, settings));
        }
        self.version = saved.as_ref().map_or(0, |saved| saved.version).max(self.version);
        if is_checkpoint {
            (self.under_way, self.restarts_since) = (None, 0);
        }
        is_checkpoint || is_first
    }

    pub fn on_crash(&mut self) {
        let (latest, restarts_since) = (self.latest.take(), self.restarts_since + 1);
        *self = Checkpoints { latest, restarts_since, ..Checkpoints::default() };
    }
}

/// Only a crash needs the tensors of the checkpoint that this worker last saw. Otherwise a later load
/// asks for them again, so that no worker keeps an old copy of the model alive.
fn to_keep(saved: &Arc<Saved>, settings: &Settings) -> Arc<Saved> {
    if settings.has_crashes() || matches!(&saved.tensors, SavedTensors::Own(own) if own.is_empty())
    {
        return saved.clone();
    }
    Arc::new(Saved { tensors: SavedTensors::Own(Vec::new()), ..Saved::clone(saved) })
}
