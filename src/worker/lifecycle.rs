//! The worker's rules for how it starts, crashes, recovers and retires, and what it leaves at the end.

use std::sync::Arc;

use super::call_table::CallTable;
use super::calls::Calls;
use super::checkpoints::Checkpoints;
use super::crash_plan::{CrashPlan, Reason};
use super::requests::Requests;
use super::rules::{Phase, RunningTrainer, WorkerRules};
use crate::diagnosis::{self, Activity, Status};
use crate::error::{ErrorKind, Result};
use crate::observe::{Event, Journal, Observations, Observer};
use crate::protocol::{
    Admission, Effect, Outbox, Signature, Site, Timer, ToCoordinator, Verb, When, WorkerId,
};
use crate::settings::{Crash, FiniteCheck, Nanos, Recovery, Settings};

/// Restarts without a new checkpoint, after which the run would probably never end.
pub(crate) const MOST_RESTARTS: u32 = 1000;

/// How a job starts again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Relaunch {
    /// How often it has crashed.
    pub crashes: u32,
    pub stopped_at: Nanos,
    pub starts_at: Nanos,
    /// That of the last checkpoint that the run has stored, or 0.
    pub version: u64,
}

impl WorkerRules {
    pub fn new(
        id: WorkerId,
        settings: &Arc<Settings>,
        journal: Option<Journal>,
        out: &mut Outbox,
    ) -> Self {
        let observer = Observer::new(id, settings.keeps_timeline(), journal);
        let mut rules = Self::down(id, settings, observer, CrashPlan::new(settings, id.index()));
        rules.begin_incarnation(out);
        rules
    }

    /// The worker in a later attempt of the job, in which it may have another `id`.
    pub fn relaunched(
        id: WorkerId,
        settings: &Arc<Settings>,
        (survivor, relaunch): (Survivor, Relaunch),
        out: &mut Outbox,
    ) -> Self {
        let mut rules = Self::down(id, settings, survivor.observer, survivor.crash_plan);
        (rules.now, rules.incarnation) = (relaunch.stopped_at, relaunch.crashes);
        rules.calls.table.last_number = survivor.last_call;
        (rules.observer.worker, rules.has_recorded_set_up) = (id, relaunch.version > 0);
        rules.note(Event::RolledBack(relaunch.version));
        out.push(Effect::SetTimer(Timer::Restart(id), When::At(relaunch.starts_at)));
        rules
    }

    fn down(
        id: WorkerId,
        settings: &Arc<Settings>,
        observer: Observer,
        crash_plan: CrashPlan,
    ) -> Self {
        let replay = settings.replays().then(Box::default);
        let mut requests = Requests::default();
        requests.losses = settings.regroups().then(Box::default);
        WorkerRules {
            id,
            now: 0,
            phase: Phase::Down { ready_at: Some(0) },
            incarnation: 0,
            trainer: RunningTrainer::default(),
            calls: Calls { table: CallTable::default(), replay },
            checks_all_calls: settings.has_crashes()
                || settings.keeps_timeline()
                || settings.keeps_journal
                || settings.finite_check == FiniteCheck::All,
            observer,
            requests,
            checkpoints: Checkpoints::default(),
            crash_plan,
            has_recorded_set_up: false,
            has_failed: false,
            settings: settings.clone(),
        }
    }

    pub(super) fn begin_incarnation(&mut self, out: &mut Outbox) {
        if self.phase == Phase::Dismissed {
            return;
        }
        assert!(matches!(self.phase, Phase::Down { .. }), "only a worker that is down starts");
        self.phase = Phase::Running;
        if self.settings.has_crashes() {
            self.note(Event::Restarted);
            let planned = self.crash_plan.on_start(self.now, self.settings.failure_timeout);
            let (worker, incarnation, at) = (self.id, self.incarnation, self.now);
            out.push(Effect::Started { worker, incarnation, at, planned });
        }
    }

    pub(super) fn on_crash_time(&mut self, incarnation: u32, is_planned: bool, out: &mut Outbox) {
        let reason = match is_planned {
            _ if !self.is_alive(incarnation) => None,
            true => self.crash_plan.at_time(self.now, self.settings.failure_timeout),
            false => Some(Reason::Fault),
        };
        if let Some(reason) = reason {
            self.crash(reason, out);
        }
    }

    /// Its trainer may be in the middle of a poll, and may still use its handles. They carry the
    /// number of their incarnation, and do nothing from now on.
    pub(super) fn crash(&mut self, reason: Reason, out: &mut Outbox) {
        self.note(Event::Crashed);
        let (timeout, cut_until) = match reason {
            Reason::CutOff { until } => (0, until),
            _ => (self.settings.failure_timeout.unwrap_or(0), 0),
        };
        let noticed = self.now.saturating_add(timeout);
        let ready_at = noticed.saturating_add(self.settings.restart_delay).max(cut_until);
        let returns = reason != Reason::ForGood;
        self.drop_trainer(Phase::Down { ready_at: returns.then_some(ready_at) }, out);
        self.checkpoints.on_crash();
        if let Some(replay) = &mut self.calls.replay {
            replay.rewind();
            self.requests.inbox.cancel_all();
            out.push(Effect::SetTimer(Timer::Restart(self.id), When::At(ready_at)));
            if self.checkpoints.restarts_since == MOST_RESTARTS {
                self.fail(diagnosis::too_many_restarts("worker", MOST_RESTARTS, self.now), out);
            }
            return;
        }
        if self.settings.regroups() {
            self.requests.on_own_loss(self.id, &mut self.calls.table);
        }
        out.push(Effect::SetTimer(Timer::Notice(self.id), When::At(noticed)));
    }

    fn drop_trainer(&mut self, phase: Phase, out: &mut Outbox) {
        (self.phase, self.incarnation) = (phase, self.incarnation + 1);
        let timed = self.calls.table.crash().into_iter();
        out.extend(timed.map(|call| Effect::CancelTimer(Timer::Alarm(self.id, call))));
        out.push(Effect::Crashed(self.id));
        let trainer = &mut self.trainer;
        (trainer.last_call, trainer.loss, trainer.deferred_receives) = (None, None, Vec::new());
    }

    pub(super) fn on_noticed(&mut self, out: &mut Outbox) {
        let Phase::Down { ready_at } = self.phase else { return };
        let Some(losses) = &mut self.requests.losses else { return out.push(Effect::RestartJob) };
        let mut loss = losses.unnoticed.take().expect("a crash is noticed once");
        if self.crash_plan.is_cut_off(self.now) {
            loss.clocks.clear();
        }
        out.push(Effect::to_coordinator(ToCoordinator::Lost(loss)));
        out.extend(ready_at.map(|time| Effect::SetTimer(Timer::Restart(self.id), When::At(time))));
    }

    pub(super) fn on_admitted(&mut self, Admission { call, version, saved, clocks }: Admission) {
        // It may have crashed again since it asked.
        if self.calls.table.progress(call).is_some() {
            (self.checkpoints.version, self.checkpoints.latest) = (version, saved);
            let Requests { tables, lanes, .. } = &mut self.requests;
            for (id, spec, adds) in clocks {
                tables.learn_of(id, spec, lanes).rejoin(adds);
            }
        }
    }

    pub(super) fn on_dismissed(&mut self, out: &mut Outbox) {
        if matches!(self.phase, Phase::Down { .. } | Phase::Running) {
            self.drop_trainer(Phase::Dismissed, out);
            self.note(Event::Retired);
            let timers = [Timer::Notice(self.id), Timer::Restart(self.id)];
            out.extend(timers.map(Effect::CancelTimer).into_iter().chain([Effect::Retired]));
        }
    }

    pub fn on_return(&mut self, result: Result<()>, out: &mut Outbox) {
        let loss = self.trainer.loss.take().map_or(Ok(()), Err);
        if let Err(error) = result.and(loss).and_then(|()| self.calls.check_return()) {
            if self.settings.max_restarts > 0
                && matches!(error.kind(), ErrorKind::Other | ErrorKind::Io)
            {
                let error = error.on_rank(self.id.index());
                out.push(Effect::Warn(format!("{error}\nAll ranks start again.")));
                self.has_failed = true;
                return self.crash(Reason::Fault, out);
            }
            return self.fail(error, out);
        }
        if let Some(reason) = self.crash_plan.at_return(self.now) {
            return self.crash(reason, out);
        }
        (self.calls.replay, self.phase) = (None, Phase::Returned);
        let (requests, mut cx) = self.context(out);
        requests.tables.close(&mut requests.lanes, &mut cx);
        out.push(Effect::to_coordinator(ToCoordinator::Finished(self.id)));
        self.retire_if_settled(out);
    }

    #[inline]
    pub(super) fn retire_if_settled(&mut self, out: &mut Outbox) {
        if self.phase == Phase::Returned
            && self.requests.lanes.fences.have_all_arrived()
            && self.checkpoints.under_way.is_none()
        {
            self.note(Event::Retired);
            self.phase = Phase::Retired;
            out.push(Effect::Retired);
        }
    }

    /// The run is over, or if `restarts`, this attempt of it.
    pub fn report(&mut self, restarts: bool) -> WorkerReport {
        let activity = match self.phase {
            Phase::Down { .. } | Phase::Dismissed => Activity::Down,
            Phase::Running => running(&self.calls.table, self.trainer.last_call.clone()),
            Phase::Returned | Phase::Retired => returned(&self.requests),
        };
        let place = self.crash_plan.place;
        let (calls, unfired) = (self.crash_plan.calls, self.crash_plan.unfired());
        let crashed_at = self.crash_plan.fired_at.clone();
        let survivor = restarts.then(|| Box::new(self.take_survivor()));
        WorkerReport {
            status: status(self.id, activity, &self.requests),
            observed: self.observer.finish(self.now),
            place,
            calls,
            unfired,
            crashed_at,
            has_returned: matches!(self.phase, Phase::Returned | Phase::Retired) && !restarts,
            call_after_resume: self.checkpoints.since_resume.take().flatten(),
            survivor,
        }
    }

    fn take_survivor(&mut self) -> Survivor {
        debug_assert!(self.settings.recovery == Recovery::Restart, "only then does a job restart");
        let ready_at = match self.phase {
            // A crash that nobody has noticed yet does not put the restart off, but a cut does.
            Phase::Down { ready_at } => {
                ready_at.map(|at| if self.crash_plan.is_cut_off(self.now) { at } else { 0 })
            }
            _ => {
                self.note(Event::Stopped);
                Some(0)
            }
        };
        Survivor {
            observer: std::mem::replace(&mut self.observer, Observer::new(self.id, false, None)),
            crash_plan: std::mem::take(&mut self.crash_plan),
            last_call: self.calls.table.last_number,
            ready_at,
            has_failed: self.has_failed,
        }
    }
}

#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct WorkerReport {
    /// Its rank in the job's first attempt.
    pub place: usize,
    pub status: Status,
    pub observed: Observations,
    /// The calls of its first incarnation.
    pub calls: u64,
    /// Its planned crashes that never fired.
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub unfired: Vec<Crash>,
    /// The call at which its last planned crash fired, unless that was at no call.
    pub crashed_at: Option<Box<Signature>>,
    /// Whether its trainer has returned.
    pub has_returned: bool,
    /// The call that it made after a replay's load, if no call has ended since.
    pub call_after_resume: Option<Box<Signature>>,
    /// In place of `observed`, if the job restarts.
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub survivor: Option<Box<Survivor>>,
}

/// What outlasts a restart of the whole job.
pub(crate) struct Survivor {
    pub(super) observer: Observer,
    pub(super) crash_plan: CrashPlan,
    pub(super) last_call: u64,
    /// `None` if it has crashed for good. Otherwise it cannot start before then.
    pub ready_at: Option<Nanos>,
    /// Whether it is its trainer's error that restarts the job.
    pub has_failed: bool,
}

impl WorkerReport {
    /// The worker takes part in no further attempt.
    pub fn close(&mut self, now: Nanos) {
        if let Some(mut survivor) = self.survivor.take() {
            self.observed = survivor.observer.finish(now);
        }
    }
}

/// What a trainer that is still running waits for.
fn running(table: &CallTable, last_call: Option<(Verb, Site)>) -> Activity {
    let awaited = table.awaited().into_iter().map(|(_, call, waits_for)| (call.clone(), waits_for));
    match Vec::from_iter(awaited) {
        calls if calls.is_empty() => Activity::Outside(last_call),
        calls => Activity::Waiting(calls),
    }
}

fn returned(requests: &Requests) -> Activity {
    match requests.tables.opened.iter().find(|table| requests.lanes.is_blocked(table.lane)) {
        Some(table) => Activity::Draining(table.spec.name.clone()),
        None => Activity::Returned,
    }
}

fn status(worker: WorkerId, activity: Activity, requests: &Requests) -> Status {
    let clocked = requests.tables.clocks();
    let clocks = clocked
        .map(|table| (table.id.world.of_tables(), table.spec.name.clone(), table.clock.reading()));
    let mut messages = requests.inbox.messages();
    let count = messages.len();
    let unreceived = messages.next().map(|oldest| (count, oldest.from, oldest.send(worker)));
    Status { activity, clocks: clocks.collect(), collectives: requests.collectives, unreceived }
}
