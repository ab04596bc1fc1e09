//! Shrinks a failing schedule: leaves faults out, and makes the rest smaller, until none can go.

use std::cell::Cell;
use std::sync::Once;
use std::{panic, thread};

use crate::error::{Error, ErrorKind};
use crate::observe::JournalEntry;
use crate::settings::{Fault, Faults, Settings, Stage, Warnings};
use crate::{diagnosis, engine};

/// The budget is counted in the trainer's calls and not in time, so that the result is repeatable.
const CALL_BUDGET: u64 = 2_000_000;
const RUNS: std::ops::RangeInclusive<u64> = 50..=1000;
/// A fault is made no smaller than this, in nanoseconds.
const SMALLEST: f64 = 1e3;

/// A run that has failed.
pub(super) struct Failure {
    pub error: Error,
    /// Those of all workers.
    pub calls: u64,
    pub journal: Vec<JournalEntry>,
    pub faults: Vec<Fault>,
}

type Rerun<'a> = &'a (dyn Fn(Settings) -> Option<Failure> + Sync);

pub(super) struct Shrunk {
    pub error: Error,
    pub faults: Vec<Fault>,
    /// The faults in words.
    pub lines: Vec<String>,
}

/// `None` if the run with these `settings` does not fail in that way again.
pub(super) fn shrink(settings: &Settings, kind: ErrorKind, attempt: Rerun<'_>) -> Option<Shrunk> {
    let settings = &Settings { warnings: Warnings::None, ..settings.clone() };
    quietly(|| {
        let Failure { faults, calls, .. } =
            attempt(Settings { faults: Faults::Recorded, ..settings.clone() })?;
        let usual = (CALL_BUDGET / calls.max(1)).clamp(*RUNS.start(), *RUNS.end());
        let runs_left = settings.shrink_budget.unwrap_or(usual);
        let mut shrinker = Shrinker { settings, kind, attempt, faults, runs_left };
        shrinker.run(&shrinker.faults, false)?;
        shrinker.shrink();
        let Failure { error, journal, .. } = shrinker.run(&shrinker.faults, true)?;
        let mut lines = diagnosis::faults(&shrinker.faults, &journal);
        if lines.is_empty() {
            lines.push("nothing: it fails with nobody late or slow".to_owned());
        }
        if shrinker.runs_left == 0 {
            lines.push("(or less: shrinking has used its budget)".to_owned());
        }
        Some(Shrunk { error, faults: shrinker.faults, lines })
    })?
}

struct Shrinker<'a> {
    settings: &'a Settings,
    kind: ErrorKind,
    attempt: Rerun<'a>,
    /// The smallest schedule that is known to fail.
    faults: Vec<Fault>,
    runs_left: u64,
}

impl Shrinker<'_> {
    fn run(&self, faults: &[Fault], keeps_journal: bool) -> Option<Failure> {
        let faults = Faults::Listed(faults.into());
        let settings = Settings { faults, keeps_journal, ..self.settings.clone() };
        (self.attempt)(settings).filter(|failure| failure.error.kind() == self.kind)
    }

    /// Takes `faults` for its own if they fail too.
    fn adopt(&mut self, faults: Vec<Fault>) -> bool {
        let fails = self.runs_left > 0 && self.run(&faults, false).is_some();
        self.runs_left = self.runs_left.saturating_sub(1);
        if fails {
            self.faults = faults;
        }
        fails
    }

    fn adopt_only(&mut self, is_kept: fn(&Fault) -> bool) {
        self.adopt(self.faults.iter().copied().filter(is_kept).collect());
    }

    fn shrink(&mut self) {
        if self.faults.is_empty() || self.adopt(Vec::new()) {
            return;
        }
        // Of the faults that would do, a late request is the plainest to read, and an early message the oddest.
        self.adopt_only(|fault| fault.nanos > 0.0);
        self.adopt_only(|fault| matches!(fault.target.stage, Stage::Request(_)));
        loop {
            self.leave_out();
            if !self.merge() {
                break;
            }
        }
        for index in 0..self.faults.len() {
            self.reduce(index);
        }
        self.leave_out();
    }

    /// Tries without each half, then each quarter, and so on down to each single fault.
    fn leave_out(&mut self) {
        let mut size = self.faults.len().div_ceil(2);
        while size > 0 && self.runs_left > 0 {
            let (before, mut end) = (self.faults.len(), self.faults.len());
            while end > 0 && self.runs_left > 0 {
                let start = end.saturating_sub(size);
                self.adopt([&self.faults[..start], &self.faults[end..]].concat());
                end = start;
            }
            let has_shrunk = self.faults.len() < before;
            size =
                if size == 1 { has_shrunk.into() } else { size.min(self.faults.len()).div_ceil(2) };
        }
    }

    /// Delays that only fail together may be one long delay in pieces. Says whether one could go.
    fn merge(&mut self) -> bool {
        let is_delay = |fault: &Fault| fault.target.stage != Stage::Crash;
        let delays =
            Vec::from_iter((0..self.faults.len()).filter(|&index| is_delay(&self.faults[index])));
        let total: f64 = delays.iter().map(|&index| self.faults[index].nanos.abs()).sum();
        let pairs = delays.iter().flat_map(|&kept| delays.iter().map(move |&gone| (kept, gone)));
        // Enough of the budget must be left to make what remains smaller.
        let tries = self.runs_left as usize / 2;
        pairs.filter(|(kept, gone)| kept != gone).take(tries).any(|(kept, gone)| {
            let mut faults = self.faults.clone();
            faults[kept].nanos = 2.0 * total;
            faults.remove(gone);
            self.adopt(faults)
        })
    }

    /// Looks by bisection for the smallest round delay that still fails.
    fn reduce(&mut self, index: usize) {
        let Fault { target, nanos } = self.faults[index];
        let decades = std::iter::successors(Some(SMALLEST), |decade| Some(decade * 10.0));
        let round = decades.flat_map(|decade| [1.0, 2.0, 3.0, 5.0].map(|digit| digit * decade));
        let is_candidate = |&round: &f64| round < 2.0 * nanos && target.stage != Stage::Crash;
        let candidates = Vec::from_iter(round.take_while(is_candidate));
        let mut open = &candidates[..];
        while !open.is_empty() {
            let (middle, mut faults) = (open.len() / 2, self.faults.clone());
            faults[index].nanos = open[middle];
            open = if self.adopt(faults) { &open[..middle] } else { &open[middle + 1..] };
        }
    }
}

thread_local! {
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` on a thread of its own, without its logs and its panics' messages. `None` if none can be started.
fn quietly<T: Send>(body: impl FnOnce() -> T + Send) -> Option<T> {
    // The hook belongs to the whole process, so it is wrapped once, and stays as it was for other threads.
    static WRAP: Once = Once::new();
    let quiet = || {
        WRAP.call_once(|| {
            let usual = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                if !IS_QUIET.get() {
                    usual(panic);
                }
            }));
        });
        IS_QUIET.set(true);
        tracing::dispatcher::with_default(&tracing::Dispatch::none(), body)
    };
    thread::scope(|scope| {
        engine::spawn(scope, "trainyard-shrink".into(), quiet).map(engine::join).ok()
    })
}
