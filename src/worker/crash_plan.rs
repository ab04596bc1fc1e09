//! When one worker's planned crashes fire, and when the watchdog gives it up for cut off.

use std::ops::Range;

use crate::settings::{Crash, Nanos, Settings, Trigger, nanos};

#[derive(Default)]
pub(super) struct CrashPlan {
    /// The worker's rank in the job's first attempt, by which the plans know it.
    pub place: usize,
    /// Those that have not fired.
    pending: Vec<Crash>,
    /// The calls of the first incarnation.
    calls: u64,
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
        let pending = settings.crashes.get(&rank).cloned().unwrap_or_default();
        CrashPlan { place: rank, pending, cuts: cuts.into(), ..CrashPlan::default() }
    }

    pub fn pending(&self) -> &[Crash] {
        &self.pending
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    #[inline]
    fn fire(&mut self, is_due: impl Fn(Trigger) -> bool) -> Option<Reason> {
        let index = self.pending.iter().position(|crash| is_due(crash.trigger))?;
        Some(if self.pending.remove(index).is_for_good { Reason::ForGood } else { Reason::Fault })
    }

    /// Like the next three, it gives the crash that fires at this point, if one does.
    #[inline]
    pub fn before_call(&mut self, incarnation: u32, is_collective: bool) -> Option<Reason> {
        let call = (incarnation == 0).then_some(Trigger::AtCall(self.calls));
        self.calls += u64::from(incarnation == 0);
        let place =
            self.position.as_mut().filter(|_| is_collective).map(|(version, collective)| {
                *collective += 1;
                Trigger::AtVersion { version: *version, collective: *collective - 1, incarnation }
            });
        self.fire(|trigger| Some(trigger) == call || Some(trigger) == place)
    }

    #[inline]
    pub fn after_call(&mut self, incarnation: u32) -> Option<Reason> {
        let call = self.calls.wrapping_sub(1);
        self.fire(|trigger| incarnation == 0 && trigger == Trigger::AfterCall(call))
    }

    /// On threads a trainer can pass a crash's time without an `await`. That crash fires here.
    pub fn at_return(&mut self, now: Nanos) -> Option<Reason> {
        self.at_time(now, None).or_else(|| self.fire(|trigger| trigger == Trigger::AtReturn))
    }

    /// Only a crash whose time lies within the present incarnation fires.
    pub fn at_time(&mut self, now: Nanos, timeout: Option<Nanos>) -> Option<Reason> {
        let span = self.started..=now;
        self.fire(|trigger| matches!(trigger, Trigger::AtTime(time) if span.contains(&nanos(time))))
            .or_else(|| {
                let cut = self.next_timeout(timeout?).filter(|cut| cut.start <= now)?;
                Some(Reason::CutOff { until: cut.end })
            })
    }

    /// From when this incarnation has first been cut off for `timeout`, until that cut ends.
    fn next_timeout(&self, timeout: Nanos) -> Option<Range<Nanos>> {
        let later = self.cuts.iter().filter(|cut| cut.end > self.started);
        let mut rests =
            later.map(|cut| cut.start.max(self.started).saturating_add(timeout)..cut.end);
        rests.find(|rest| rest.start <= rest.end)
    }

    pub fn is_cut_off(&self, now: Nanos) -> bool {
        self.cuts.iter().any(|cut| cut.contains(&now))
    }

    /// An incarnation begins. Returns the first time from now on at which a crash is due.
    pub fn on_start(&mut self, now: Nanos, timeout: Option<Nanos>) -> Option<Nanos> {
        (self.started, self.position) = (now, None);
        let times = self.pending.iter().filter_map(|crash| match crash.trigger {
            Trigger::AtTime(time) => Some(nanos(time)),
            _ => None,
        });
        let timed_out = timeout.and_then(|timeout| self.next_timeout(timeout));
        times.filter(|&time| time >= now).chain(timed_out.map(|cut| cut.start)).min()
    }

    /// The trainer is at the start of a round.
    pub fn set_version(&mut self, version: u64) {
        self.position = Some((version, 0));
    }
}
