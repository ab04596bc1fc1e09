//! What each worker and each shard did when.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::{CallId, Caller, Signature};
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

/// Collects spans, each of which is open under the call that it belongs to.
#[derive(Default)]
pub(crate) struct Timeline {
    open: BTreeMap<(usize, CallId), Span>,
    closed: Vec<Span>,
    /// When the last cost ended.
    computed_until: Duration,
}

impl Timeline {
    pub fn open(&mut self, caller: Caller, now: Nanos, kind: SpanKind, name: String, site: String) {
        let start = Duration::from_nanos(now);
        self.open.insert(
            (caller.rank, caller.call),
            Span { start, end: start, rank: caller.rank, kind, name, site },
        );
    }

    pub fn open_call(&mut self, caller: Caller, now: Nanos, call: &Signature) {
        let kind = if call.verb.is_call() { SpanKind::Call } else { SpanKind::Computing };
        self.open(caller, now, kind, call.title(), call.site.to_string());
    }

    pub fn close(&mut self, caller: Caller, now: Nanos) {
        if let Some(span) = self.open.remove(&(caller.rank, caller.call)) {
            self.push(span, now);
        }
    }

    /// Cuts short whatever is open.
    pub fn close_all(&mut self, now: Nanos) {
        std::mem::take(&mut self.open).into_values().for_each(|span| self.push(span, now));
    }

    fn push(&mut self, mut span: Span, now: Nanos) {
        if span.kind == SpanKind::Computing {
            span.start = span.start.max(self.computed_until);
            self.computed_until = span.start.max(Duration::from_nanos(now));
        }
        span.end = span.start.max(Duration::from_nanos(now));
        self.closed.push(span);
    }

    /// In the order of their starts.
    pub fn into_spans(mut self, now: Nanos) -> Vec<Span> {
        self.close_all(now);
        self.closed.sort_by_key(|span| span.start);
        self.closed
    }
}
