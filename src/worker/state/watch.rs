//! The checks and notes that go with each call: the timeline, the journal and the guards.

use super::State;
use crate::diagnosis;
use crate::error::{Error, ErrorKind};
use crate::observe::Timeline;
use crate::payload::{Data, Form};
use crate::protocol::{CallId, Caller, Step};
use crate::settings::Nanos;

/// Calls at one instant after which a worker is taken to be busy-waiting.
const MOST_CALLS: u32 = 100_000;
/// Likewise for delays of no length and for yields, which a trainer has better reasons to repeat.
const MOST_YIELDS: u32 = 1_000_000;

/// What a worker has done since time last moved.
#[derive(Default)]
pub(super) struct Spin {
    instant: Nanos,
    calls: u32,
    yields: u32,
}

impl State {
    /// Does nothing, and does not read the clock, unless the timeline is kept.
    pub(super) fn note(&mut self, call: CallId, note: impl FnOnce(&mut Timeline, Caller, Nanos)) {
        if let Some(timeline) = &mut self.timeline {
            let wire = &self.link.wire;
            note(timeline, Caller { rank: wire.rank, call }, wire.transport.now());
        }
    }

    /// Notes the start of the call or the cost in this slot.
    pub(super) fn note_start(&mut self, call: CallId) {
        if let Some(signature) = self
            .timeline
            .as_ref()
            .and_then(|_| self.slots.get(call))
            .map(|slot| slot.signature.clone())
        {
            self.note(call, |timeline, caller, now| timeline.open_call(caller, now, &signature));
        }
    }

    /// For `check_determinism`.
    pub(super) fn journal(&mut self, call: CallId, digest: impl FnOnce() -> u64) {
        if self.settings.keeps_journal
            && let Some(call) = self.slots.get(call).map(|slot| slot.signature.clone())
        {
            self.transport().journal(Step {
                rank: self.rank(),
                at: self.now(),
                call,
                digest: digest(),
            });
        }
    }

    /// Simulated time moves only when nobody can run, so a worker that polls without a pause would
    /// keep what it polls for from ever happening.
    pub fn count_spin(&mut self, calls: u32, yields: u32) {
        let (spin, instant) = (&mut self.spin, self.meter.counted_until());
        if spin.instant != instant {
            *spin = Spin { instant, calls: 0, yields: 0 };
        }
        (spin.calls, spin.yields) =
            (spin.calls.saturating_add(calls), spin.yields.saturating_add(yields));
        let what = match (spin.calls >= MOST_CALLS, spin.yields >= MOST_YIELDS) {
            (false, false) => return,
            (true, _) => "made 100,000 calls",
            (_, true) => "sent, added or yielded 1,000,000 times",
        };
        if self.transport().has_later_event() {
            let last = self
                .last_call
                .as_ref()
                .map(|(verb, site)| format!("; its last call was {} at {site}", verb.name()));
            let message = format!(
                "the worker has {what} at the one instant {}, which keeps simulated time from moving{}\n\
                 Put a `sleep` or a `spend` in a loop that polls.",
                diagnosis::time(instant),
                last.unwrap_or_default(),
            );
            self.fail(Error::new(ErrorKind::TimeLimit, message));
        }
    }

    /// With `check_finite`, ends the run if the call being made carries a NaN or an infinity.
    pub fn check_finite(&mut self, data: &Data, form: impl FnOnce() -> Form) {
        if self.settings.checks_finite
            && let Some(index) = data.first_non_finite()
            && let Some(slot) = self.slots.get(self.being_made)
        {
            let message = format!(
                "{}: {} is {}\nLook at how this rank computed it: the usual causes are a \
                 division by zero, the logarithm of zero, and a learning rate that is too high.",
                slot.signature,
                diagnosis::element(&form(), index),
                data.cell_text(index),
            );
            self.fail(Error::new(ErrorKind::NotFinite, message));
        }
    }
}
