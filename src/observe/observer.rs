//! Passes one worker's events to all that is made from them.

use std::time::Duration;

use super::event::Event;
use super::journal::{Journal, JournalEntry, digest};
use super::series::{Point, Recorder, Series};
use super::stats::{Meter, WorkerStats};
use super::timeline::{Span, Timeline};
use crate::protocol::WorkerId;
use crate::settings::Nanos;

pub(crate) struct Observer {
    pub worker: WorkerId,
    /// A plain call tells only this of its start and its end.
    pub meter: Meter,
    timeline: Option<Box<Timeline>>,
    journal: Option<Journal>,
    recorder: Option<Box<Recorder>>,
}

/// What was observed of one worker.
#[derive(Debug, Default)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Observations {
    pub stats: WorkerStats,
    pub series: Series,
    pub spans: Vec<Span>,
    /// When it retired.
    pub end: Nanos,
}

impl Observer {
    pub fn new(worker: WorkerId, keeps_timeline: bool, journal: Option<Journal>) -> Observer {
        let timeline = keeps_timeline.then(Box::default);
        Observer { worker, meter: Meter::default(), timeline, journal, recorder: None }
    }

    /// Always inlined, so that of each `match` on the event only the one arm is left.
    #[inline(always)]
    pub fn note(&mut self, now: Nanos, event: Event<'_>) {
        self.meter.note(now, event);
        if let Some(timeline) = &mut self.timeline {
            timeline.note_of_worker(self.worker, now, event);
        }
        let (rank, time) = (self.worker.index(), || Duration::from_nanos(now));
        match (event, &self.journal) {
            (Event::Submitted(id, call, operation), Some(journal)) => {
                let (call, digest) = (call.clone(), digest(operation));
                journal.lock().push(JournalEntry {
                    rank,
                    number: id.number,
                    at: now,
                    call,
                    digest,
                });
            }
            (Event::Recorded { series, step, value }, _) => {
                self.recorder().record(series, Point { step, time: time(), rank, value });
            }
            (Event::Crashed, _) => {
                tracing::info!(target: "trainyard", parent: None, rank, time = ?time(), "the worker crashes");
            }
            (Event::Restarted, _) => self.recorder().on_restart(),
            (Event::Checkpointing(version), _) => self.recorder().mark(version),
            (Event::RolledBack(version), _) => self.recorder().roll_back(version),
            _ => {}
        }
    }

    fn recorder(&mut self) -> &mut Recorder {
        self.recorder.get_or_insert_default()
    }

    pub fn finish(&mut self, now: Nanos) -> Observations {
        let (stats, end) = self.meter.finish(now);
        let spans = self.timeline.take().map_or_else(Vec::new, |timeline| timeline.into_spans(end));
        let series = self.recorder.take().unwrap_or_default().into_series();
        Observations { stats, series, spans, end }
    }
}
