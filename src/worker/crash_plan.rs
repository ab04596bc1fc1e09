//! When one worker's planned crashes fire.

use crate::settings::{Crash, Nanos, Trigger, nanos};

#[derive(Default)]
pub(super) struct CrashPlan {
    /// Those that have not fired.
    pending: Vec<Crash>,
    /// The calls of the first incarnation.
    calls: u64,
    /// When the present incarnation began.
    started: Nanos,
    /// The version that the trainer is at and its collectives since, once set-up is over.
    position: Option<(u64, u64)>,
}

impl CrashPlan {
    pub fn new(pending: Vec<Crash>) -> CrashPlan {
        CrashPlan { pending, ..CrashPlan::default() }
    }

    pub fn pending(&self) -> &[Crash] {
        &self.pending
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    #[inline]
    fn fire(&mut self, is_due: impl Fn(Trigger) -> bool) -> bool {
        let index = self.pending.iter().position(|crash| is_due(crash.trigger));
        index.map(|index| self.pending.remove(index)).is_some()
    }

    /// Like the next three, it says whether a crash fires at this point.
    #[inline]
    pub fn before_call(&mut self, incarnation: u32, is_collective: bool) -> bool {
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
    pub fn after_call(&mut self, incarnation: u32) -> bool {
        let call = self.calls.wrapping_sub(1);
        incarnation == 0 && self.fire(|trigger| trigger == Trigger::AfterCall(call))
    }

    /// On threads a trainer can pass a crash's time without an `await`. That crash fires here.
    pub fn at_return(&mut self, now: Nanos) -> bool {
        self.at_time(now) || self.fire(|trigger| trigger == Trigger::AtReturn)
    }

    /// Only a crash whose time lies within the present incarnation fires.
    pub fn at_time(&mut self, now: Nanos) -> bool {
        let span = self.started..=now;
        self.fire(|trigger| matches!(trigger, Trigger::AtTime(time) if span.contains(&nanos(time))))
    }

    /// An incarnation begins. Returns the first time from now on at which a crash is planned.
    pub fn on_start(&mut self, now: Nanos) -> Option<Nanos> {
        self.started = now;
        let times = self.pending.iter().filter_map(|crash| match crash.trigger {
            Trigger::AtTime(time) => Some(nanos(time)),
            _ => None,
        });
        times.filter(|&time| time >= now).min()
    }

    /// The trainer is at the start of a round, or with `None` at the top.
    pub fn set_version(&mut self, version: Option<u64>) {
        self.position = version.map(|version| (version, 0));
    }
}
