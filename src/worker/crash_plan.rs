//! When one worker's planned crashes fire, and when the watchdog gives it up for cut off.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use crate::protocol::Signature;
use crate::settings::{Crash, Nanos, Settings, Trigger, nanos};

#[derive(Default)]
pub(super) struct CrashPlan {
    /// The worker's rank in the job's first attempt, by which the plans know it.
    pub place: usize,
    /// Those that have not fired, each under its trigger and its place in the settings.
    pending: BTreeMap<(Trigger, usize), Crash>,
    /// The call at which one has fired last.
    pub fired_at: Option<Box<Signature>>,
    /// The calls of the first incarnation.
    pub calls: u64,
    /// When the present incarnation began.
    started: Nanos,
    /// The version that the trainer is at and its collectives since, once set-up is over.
    position: Option<(u64, u64)>,
    /// The times at which the worker is cut off, in order and with gaps between them.
    cuts: Box<[Range<Nanos>]>,
}

/// Why a worker crashes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reason {
    Fault,
    /// It never starts again.
    ForGood,
    /// It has been cut off for the failure timeout, and is until then.
    CutOff {
        until: Nanos,
    },
}

impl CrashPlan {
    pub fn new(settings: &Settings, rank: usize) -> CrashPlan {
        let own = settings.outages.iter().filter(|outage| outage.is_cut() && outage.holds(rank));
        let mut cuts = Vec::from_iter(own.map(|outage| outage.times()));
        cuts.sort_unstable_by_key(|cut| cut.start);
        cuts.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            earlier.end = if touches { earlier.end.max(later.end) } else { earlier.end };
            touches
        });
        let planned = settings.crashes.get(&rank).into_iter().flatten().zip(0..);
        let pending = planned.map(|(crash, at)| ((crash.trigger, at), crash.clone())).collect();
        CrashPlan { place: rank, pending, cuts: cuts.into(), ..CrashPlan::default() }
    }

    pub fn unfired(&self) -> Vec<Crash> {
        self.pending.values().cloned().collect()
    }

    /// The first pending crash whose trigger lies from `first` to `last`.
    fn first_due(&self, first: Trigger, last: Trigger) -> Option<(Trigger, usize)> {
        self.pending.range((first, 0)..=(last, usize::MAX)).next().map(|(key, _)| *key)
    }

    fn fire(&mut self, first: Trigger, last: Trigger) -> Option<Reason> {
        let crash = self.pending.remove(&self.first_due(first, last)?)?;
        Some(if crash.is_for_good { Reason::ForGood } else { Reason::Fault })
    }

    /// Like the next three, it gives the crash that fires at this point, if one does.
    pub fn before_call(&mut self, incarnation: u32, is_collective: bool) -> Option<Reason> {
        let call = (incarnation == 0).then_some(Trigger::AtCall(self.calls));
        self.calls += u64::from(incarnation == 0);
        let place =
            self.position.as_mut().filter(|_| is_collective).map(|(version, collective)| {
                *collective += 1;
                Trigger::AtVersion { version: *version, collective: *collective - 1, incarnation }
            });
        [call, place].into_iter().flatten().find_map(|trigger| self.fire(trigger, trigger))
    }

    pub fn after_call(&mut self, incarnation: u32) -> Option<Reason> {
        let trigger = Trigger::AfterCall(self.calls.wrapping_sub(1));
        if incarnation == 0 { self.fire(trigger, trigger) } else { None }
    }

    /// On threads a trainer can pass a crash's time without an `await`. That crash fires here.
    pub fn at_return(&mut self, now: Nanos) -> Option<Reason> {
        self.at_time(now, None).or_else(|| self.fire(Trigger::AtReturn, Trigger::AtReturn))
    }

    /// Only a crash whose time lies within the present incarnation fires.
    pub fn at_time(&mut self, now: Nanos, timeout: Option<Nanos>) -> Option<Reason> {
        self.fire(at(self.started), at(now.max(self.started))).or_else(|| {
            let cut = self.next_timeout(timeout?).filter(|cut| cut.start <= now)?;
            Some(Reason::CutOff { until: cut.end })
        })
    }

    /// From when this incarnation has first been cut off for `timeout`, until that cut ends.
    fn next_timeout(&self, timeout: Nanos) -> Option<Range<Nanos>> {
        let later = self.cuts_after(self.started).iter();
        let mut rests =
            later.map(|cut| cut.start.max(self.started).saturating_add(timeout)..cut.end);
        rests.find(|rest| rest.start <= rest.end)
    }

    pub fn is_cut_off(&self, now: Nanos) -> bool {
        self.cuts_after(now).first().is_some_and(|cut| cut.start <= now)
    }

    /// The cuts that are not over at this time.
    fn cuts_after(&self, time: Nanos) -> &[Range<Nanos>] {
        &self.cuts[self.cuts.partition_point(|cut| cut.end <= time)..]
    }

    /// An incarnation begins. Returns the first time from now on at which a crash is due.
    pub fn on_start(&mut self, now: Nanos, timeout: Option<Nanos>) -> Option<Nanos> {
        (self.started, self.position) = (now, None);
        let planned = match self.first_due(at(now), Trigger::AtTime(Duration::MAX)) {
            Some((Trigger::AtTime(time), _)) => Some(nanos(time)),
            _ => None,
        };
        let timed_out = timeout.and_then(|timeout| self.next_timeout(timeout));
        planned.into_iter().chain(timed_out.map(|cut| cut.start)).min()
    }

    /// The trainer is at the start of a round.
    pub fn set_version(&mut self, version: u64) {
        self.position = Some((version, 0));
    }
}

fn at(time: Nanos) -> Trigger {
    Trigger::AtTime(Duration::from_nanos(time))
}
