//! What each worker and each shard did when.

use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::event::Event;
use crate::protocol::{CallId, Caller, Site, Verb, WorkerId};
use crate::settings::Nanos;

/// One `spend`, `compute`, call or time down, from [`Run::timeline`](crate::Run::timeline). Spans
/// are never merged, and calls may overlap others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Span {
    /// Since the run began. A cost starts when the worker's earlier costs have ended.
    pub start: Duration,
    /// A call ends when the trainer takes its reply or drops it.
    pub end: Duration,
    /// The worker, as a rank of the whole run.
    pub rank: usize,
    /// What the worker did.
    pub kind: SpanKind,
    /// The method, such as `spend`, `allreduce` or `get on table "weights"`; or `down`.
    pub name: String,
    /// The trainer's `file:line`; empty for time down.
    pub site: String,
}

/// The kinds of [`Span`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SpanKind {
    /// A `spend` or a `compute`.
    Computing,
    /// A collective, a message or a table operation.
    Call,
    /// The time from a crash to the restart.
    Down,
}

/// The requests to one shard, each from its arrival until it was answered or took effect.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct ShardTrack {
    pub name: String,
    pub spans: Vec<Span>,
}

/// Makes the spans of one worker or one shard from its events.
#[derive(Default)]
pub(crate) struct Timeline {
    /// The spans that have not ended, by their call. Each has its place in the order of opening.
    open: FxHashMap<Caller, (usize, Span)>,
    closed: Vec<Span>,
    /// When the last cost ended.
    computed_until: Duration,
}

impl Timeline {
    #[inline(never)]
    pub fn note_of_worker(&mut self, worker: WorkerId, now: Nanos, event: Event<'_>) {
        let caller = |call| Caller { worker, call };
        match event {
            Event::Started(id, call) if call.verb != Verb::Sleep => {
                let kind = if call.verb.is_call() { SpanKind::Call } else { SpanKind::Computing };
                self.open(caller(id), now, kind, call.title(), call.site.to_string());
            }
            Event::Closed(id, verb) if verb.is_call() => self.close(caller(id), now),
            Event::Worked(id) => self.close(caller(id), now),
            Event::Crashed | Event::Stopped => {
                self.close_all(now);
                self.open(caller(CallId::NONE), now, SpanKind::Down, "down".into(), "".into());
            }
            Event::Restarted => self.close_all(now),
            _ => {}
        }
    }

    /// A request has reached a shard: an add with its site, or a read. Its span is closed when it is served.
    pub fn open_request(&mut self, caller: Caller, now: Nanos, site: Option<&Site>) {
        let what = if site.is_some() { "add" } else { "read" };
        let name = format!("{what} from rank {}", caller.worker.0);
        self.open(caller, now, SpanKind::Call, name, site.map(Site::to_string).unwrap_or_default());
    }

    fn open(&mut self, caller: Caller, now: Nanos, kind: SpanKind, name: String, site: String) {
        let start = Duration::from_nanos(now);
        let rank = caller.worker.index();
        let place = self.open.len() + self.closed.len();
        self.open.insert(caller, (place, Span { start, end: start, rank, kind, name, site }));
    }

    pub fn close(&mut self, caller: Caller, now: Nanos) {
        if let Some((_, span)) = self.open.remove(&caller) {
            self.push(span, now);
        }
    }

    /// Cuts short whatever is open.
    fn close_all(&mut self, now: Nanos) {
        let mut open = Vec::from_iter(std::mem::take(&mut self.open).into_values());
        open.sort_unstable_by_key(|(place, _)| *place);
        for (_, span) in open {
            self.push(span, now);
        }
    }

    fn push(&mut self, mut span: Span, now: Nanos) {
        if span.kind == SpanKind::Computing {
            span.start = span.start.max(self.computed_until);
            self.computed_until = span.start.max(Duration::from_nanos(now));
        }
        span.end = span.start.max(Duration::from_nanos(now));
        self.closed.push(span);
    }

    /// Ends the open spans, and returns all spans in the order of their starts.
    pub fn into_spans(mut self, now: Nanos) -> Vec<Span> {
        self.close_all(now);
        self.closed.sort_by_key(|span| span.start);
        self.closed
    }
}
