//! When one worker's planned crashes fire.

use crate::settings::{Crash, Nanos, When, nanos};

#[derive(Default)]
pub(super) struct CrashPlan {
    /// Those that have not fired.
    pending: Vec<Crash>,
    /// The calls of the first life.
    calls: u64,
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

    fn fire(&mut self, is_due: impl Fn(When) -> bool) -> bool {
        let index = self.pending.iter().position(|crash| is_due(crash.when));
        index.map(|index| self.pending.remove(index)).is_some()
    }

    pub fn before_call(&mut self, life: u32, is_collective: bool) -> bool {
        let call = (life == 0).then_some(When::AtCall(self.calls));
        self.calls += u64::from(life == 0);
        let place =
            self.position.as_mut().filter(|_| is_collective).map(|(version, collective)| {
                *collective += 1;
                When::AtVersion { version: *version, collective: *collective - 1, life }
            });
        self.fire(|when| Some(when) == call || Some(when) == place)
    }

    pub fn after_call(&mut self, life: u32) -> bool {
        let call = self.calls.wrapping_sub(1);
        life == 0 && self.fire(|when| when == When::AfterCall(call))
    }

    /// On threads a trainer can pass a crash's time without an `await`; then that fires here.
    pub fn at_return(&mut self, born: Nanos, now: Nanos) -> bool {
        self.at_time(born, now) || self.fire(|when| when == When::AtReturn)
    }

    /// Fires a crash whose time lies in the present life.
    pub fn at_time(&mut self, born: Nanos, now: Nanos) -> bool {
        self.fire(|when| matches!(when, When::AtTime(time) if (born..=now).contains(&nanos(time))))
    }

    /// The first time from `born` on at which a crash is planned.
    pub fn next_time(&self, born: Nanos) -> Option<Nanos> {
        let times = self.pending.iter().filter_map(|crash| match crash.when {
            When::AtTime(time) => Some(nanos(time)),
            _ => None,
        });
        times.filter(|&time| time >= born).min()
    }

    /// The trainer is at the start of a round, or with `None` at the top.
    pub fn set_version(&mut self, version: Option<u64>) {
        self.position = version.map(|version| (version, 0));
    }
}
