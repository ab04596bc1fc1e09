//! Crashes and restarts, and the checkpoint that a new life starts from.

use std::sync::Arc;
use std::time::Duration;

use super::State;
use super::life::Phase;
use crate::diagnosis;
use crate::error::{Error, ErrorKind};
use crate::observe::{SpanKind, Timeline};
use crate::protocol::{Envelope, NO_CALL, Reply, Saved, Signature, Timer, ToWorker, Verb};
use crate::settings::Nanos;
use crate::worker::call_map::CallMap;

/// Restarts without a new checkpoint, after which the run would probably never end.
const MOST_RESTARTS: u32 = 1000;

#[derive(Default)]
pub(super) struct Recovery {
    /// The newest checkpoint that the trainer saw, in any life.
    latest: Option<Arc<Saved>>,
    restarts_since: u32,
    /// What this life has seen.
    version: u64,
    load: Load,
    pub born: Nanos,
    /// The next crash that is due at a time.
    fuse: Option<Timer>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Load {
    #[default]
    NotStarted,
    Unfinished,
    Done,
}

impl State {
    pub fn version(&self) -> u64 {
        self.recovery.version
    }

    pub fn is_first_load(&self) -> Result<bool, String> {
        match self.recovery.load {
            Load::Unfinished => Err("the first load_checkpoint has not been awaited".to_owned()),
            load => Ok(load == Load::NotStarted),
        }
    }

    /// Holds a call that starts to the shape of a trainer that can be recovered.
    pub(super) fn check_shape(&mut self, call: &Signature) -> Result<(), Error> {
        match call.verb {
            Verb::LoadCheckpoint if self.recovery.load == Load::NotStarted => {
                self.recovery.load = Load::Unfinished
            }
            Verb::Checkpoint if self.settings.recovers() && self.recovery.load != Load::Done => {
                return Err(diagnosis::checkpoint_before_load(call));
            }
            Verb::Checkpoint => {
                if let Some(other) = self.slots.oldest_call() {
                    return Err(diagnosis::checkpoint_overlaps(call, &other));
                }
                self.checkpoint = Some(Box::new(call.clone()));
                return Ok(());
            }
            Verb::Open => {}
            verb if self.recovery.load == Load::Unfinished
                && self.settings.checkpoint_dir.is_some()
                && (verb == Verb::Send || call.table().is_some()) =>
            {
                return Err(diagnosis::load_overlaps(call));
            }
            _ => {}
        }
        self.checkpoint
            .as_ref()
            .map_or(Ok(()), |checkpoint| Err(diagnosis::checkpoint_overlaps(checkpoint, call)))
    }

    /// The trainer takes the reply to a `checkpoint` or a `load_checkpoint`, and gets this one.
    pub(super) fn take_saved(&mut self, verb: Verb, saved: Option<Arc<Saved>>) -> Reply {
        let recovery = &mut self.recovery;
        let is_checkpoint = verb == Verb::Checkpoint;
        if is_checkpoint || recovery.latest.is_none() {
            recovery.latest = saved;
        }
        recovery.version = recovery.latest.as_ref().map_or(0, |saved| saved.version);
        if is_checkpoint {
            self.checkpoint = None;
            recovery.restarts_since = 0;
            self.log.iter_mut().for_each(|log| log.end_round(self.slots.sites()));
            self.crashes.set_version(Some(recovery.version));
        } else if std::mem::replace(&mut recovery.load, Load::Done) != Load::Done {
            self.log.iter_mut().for_each(|log| log.end_set_up());
            self.crashes.set_version(Some(recovery.version));
        }
        Reply::Saved(recovery.latest.clone())
    }

    /// A life begins: the first, or one after a crash.
    pub(super) fn begin_life(&mut self) {
        self.phase = Phase::Running;
        if self.log.is_none() {
            return;
        }
        self.note(NO_CALL, Timeline::close);
        let born = if self.life == 0 { 0 } else { self.account(false) };
        let (rank, transport) = (self.rank(), self.transport());
        let planned = self.crashes.next_time(born).map(|at| (at, true));
        let random = transport.time_to_crash().map(|time| (born.saturating_add(time), false));
        self.recovery.fuse =
            planned.into_iter().chain(random).min_by_key(|fuse| fuse.0).map(|(at, is_planned)| {
                transport.set_fuse(
                    at,
                    Envelope::Worker(rank, ToWorker::Crash { life: self.life, is_planned }),
                )
            });
        self.recovery.born = born;
    }

    pub(super) fn on_fuse(&mut self, life: u32, is_planned: bool) {
        if self.is_alive(life)
            && (!is_planned || self.crashes.at_time(self.recovery.born, self.now()))
        {
            self.crash();
        }
    }

    /// Ends this life at once. The trainer may be in the middle of a poll, and its handles may
    /// still be used; they carry the number of their life, and do nothing from now on.
    pub(super) fn crash(&mut self) {
        let (rank, now) = (self.rank(), self.account(self.is_polling));
        let time = Duration::from_nanos(now);
        tracing::info!(target: "trainyard", parent: None, rank, ?time, "the worker crashes");
        self.phase = Phase::Down;
        self.life += 1;
        let transport = &self.link.wire.transport;
        self.slots
            .clear()
            .into_iter()
            .chain(self.recovery.fuse)
            .for_each(|timer| transport.cancel(timer));
        transport.halt(rank);
        let restart = Envelope::Worker(rank, ToWorker::Restart);
        transport.set_timer(now.saturating_add(self.settings.restart_delay), restart);
        self.note(NO_CALL, |timeline, worker, now| {
            timeline.close_all(now);
            timeline.open(worker, now, SpanKind::Down, "down".to_owned(), String::new());
        });
        self.costs = CallMap::default();
        self.held_receives.clear();
        self.link.inbox.cancel_all();
        (self.loss, self.last_call, self.checkpoint) = (None, None, None);
        self.recorder.end_life();
        self.crashes.set_version(None);
        self.log.iter_mut().for_each(|log| log.rewind());
        self.was_replaying = true;
        let Recovery { latest, restarts_since, .. } = std::mem::take(&mut self.recovery);
        self.recovery =
            Recovery { latest, restarts_since: restarts_since + 1, ..Recovery::default() };
        if self.recovery.restarts_since == MOST_RESTARTS {
            let message = format!(
                "the worker has crashed {MOST_RESTARTS} times without a new checkpoint, by {}; checkpoint more \
                 often, or leave more time between crashes",
                diagnosis::time(now)
            );
            self.fail(Error::new(ErrorKind::TimeLimit, message));
        }
    }
}
