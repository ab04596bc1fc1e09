//! The state that the worker actor shares with the trainer's handles. It outlives the trainer.

mod calls;
mod crashes;
mod life;
mod log;
mod recovery;
mod replay;
mod slots;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub(super) use self::calls::Wait;
use self::crashes::CrashPlan;
use self::life::Phase;
pub(crate) use self::life::Summary;
use self::log::Log;
use self::recovery::Recovery;
use self::slots::Slots;
use self::watch::Spin;
use super::call_map::CallMap;
use super::link::{Link, Request};
use crate::error::Error;
use crate::observe::{Meter, Point, Recorder, Timeline};
use crate::protocol::{CallId, NO_CALL, Signature, Site, ToWorker, Transport, Verb, WorldId};
use crate::settings::{Nanos, Settings, TableSpec};

pub(super) struct State {
    settings: Arc<Settings>,
    link: Link,
    slots: Slots,
    next_id: CallId,
    /// The call whose request is being put together.
    pub being_made: CallId,
    /// Each `spend` and `compute` that has not ended, awaited or not.
    costs: CallMap<Site>,
    last_call: Option<(Verb, Site)>,
    /// What a dropped call has lost. It fails the run at the next call or the return.
    loss: Option<Error>,

    phase: Phase,
    is_polling: bool,
    calls_this_turn: u32,
    /// Whether the trainer waits for the other actors to have a turn.
    is_yielding: bool,

    /// How often the worker has crashed.
    life: u32,
    crashes: CrashPlan,
    recovery: Recovery,
    /// The checkpoint that is under way.
    checkpoint: Option<Box<Signature>>,
    /// Kept only in a run that has crashes.
    log: Option<Box<Log>>,
    was_replaying: bool,
    /// Receives that start again when the log has run out.
    held_receives: Vec<(CallId, Request)>,

    meter: Meter,
    recorder: Recorder,
    timeline: Option<Box<Timeline>>,
    spin: Spin,
}

impl State {
    pub fn new(rank: usize, settings: &Arc<Settings>, transport: Arc<dyn Transport>) -> State {
        let mut state = State {
            settings: settings.clone(),
            link: Link::new(rank, settings.scale, transport),
            slots: Slots::default(),
            next_id: NO_CALL,
            being_made: NO_CALL,
            costs: CallMap::default(),
            last_call: None,
            loss: None,
            phase: Phase::Down,
            is_polling: false,
            calls_this_turn: 0,
            is_yielding: false,
            life: 0,
            crashes: CrashPlan::new(settings.crashes.get(&rank).cloned().unwrap_or_default()),
            recovery: Recovery::default(),
            checkpoint: None,
            log: settings.has_crashes().then(Box::default),
            was_replaying: false,
            held_receives: Vec::new(),
            meter: Meter::default(),
            recorder: Recorder::default(),
            timeline: settings.keeps_timeline().then(Box::default),
            spin: Spin::default(),
        };
        state.begin_life();
        state
    }

    /// In the whole run.
    pub fn rank(&self) -> usize {
        self.link.wire.rank
    }

    pub fn life(&self) -> u32 {
        self.life
    }

    fn transport(&self) -> &dyn Transport {
        &*self.link.wire.transport
    }

    pub fn now(&self) -> Nanos {
        self.transport().now()
    }

    pub fn processor_name(&self) -> String {
        self.transport().processor_name(self.rank())
    }

    /// The table that opening this name would return without a meeting, live or replayed.
    pub fn table_named(&self, world: WorldId, name: &Arc<str>) -> Option<Arc<TableSpec>> {
        let is_replayed = self.log.as_ref().is_some_and(|log| log.next_opens(world, name));
        self.link.tables.named(world, name).filter(|_| !is_replayed)
    }

    pub fn record(&mut self, life: u32, series: &str, step: u64, value: f64) {
        if life == self.life {
            let time = Duration::from_nanos(self.now());
            self.recorder.record(series, Point { step, time, rank: self.rank(), value });
        }
    }

    /// Handles a message to the worker actor.
    pub fn receive(&mut self, message: ToWorker) {
        match message {
            ToWorker::Reply { call, reply, bytes } => self.link.on_reply(call, reply, bytes),
            ToWorker::Answer { call, part, data } => self.link.on_answer(call, part, data),
            ToWorker::Receipt { call, arrived, applied } => {
                self.link.on_receipt(call, arrived, applied)
            }
            ToWorker::Letter(sender, letter) => self.link.on_letter(sender, *letter),
            ToWorker::Snapshot => self.link.snapshot(),
            ToWorker::Restore { snapshot, answer_to } => self.link.restore(*snapshot, answer_to),
            ToWorker::Worked { token, panic } => self.on_worked(token, panic),
            ToWorker::Alarm(token) => self.on_alarm(token),
            ToWorker::Resume => self.is_yielding = false,
            ToWorker::Crash { life, is_planned } => self.on_fuse(life, is_planned),
            ToWorker::Restart => self.begin_life(),
        }
        self.collect_replies(None);
        self.retire_if_settled();
    }

    /// Holds the trainer back until the messages now on their way have been handled.
    pub fn yield_turn(&mut self) {
        if !std::mem::replace(&mut self.is_yielding, true) {
            self.transport().tell(self.rank(), ToWorker::Resume);
        }
    }

    pub fn fail(&self, error: Error) {
        self.transport().fail(error.on_rank(self.rank()));
    }
}
