//! Writes a timeline in the Trace Event Format, which Perfetto and Chrome open.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::{Series, ShardTrack, Span, SpanKind};
use crate::error::{Error, ErrorKind, Result};
use crate::network::LinkUsage;
use crate::redirection;

/// It is opened before the run, so that a wrong path does not cost the run's results.
pub(crate) struct TraceFile {
    path: PathBuf,
    file: File,
    /// This is false for a pipe, a device or a redirection, which the trace is only added to.
    replaces_contents: bool,
}

impl TraceFile {
    pub fn open(path: &Path) -> Result<TraceFile> {
        let open = || {
            if let Some(file) = redirection::duplicate(path)? {
                return Ok((file, false));
            }
            let file = File::options().write(true).create(true).truncate(false).open(path)?;
            file.metadata().map(|metadata| (file, metadata.is_file()))
        };
        let (file, replaces_contents) = open().map_err(|cause| unwritable(path, cause))?;
        Ok(TraceFile { path: path.to_owned(), file, replaces_contents })
    }

    /// `workers` has each worker's spans, in rank order.
    pub fn write(
        self,
        workers: &[&[Span]],
        shards: &[ShardTrack],
        links: &[LinkUsage],
        series: &Series,
    ) -> Result<()> {
        let write = || {
            if self.replaces_contents {
                self.file.set_len(0)?;
            }
            let mut trace = TraceWriter { out: BufWriter::new(&self.file), events: 0 };
            trace.out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
            // Perfetto gives track 0 a meaning of its own.
            for (rank, spans) in workers.iter().enumerate() {
                trace.track(rank + 1, &format!("worker {rank}"), spans)?;
            }
            for (track, shard) in (workers.len() + 1..).zip(shards) {
                trace.track(track, &shard.name, &shard.spans)?;
            }
            let network = workers.len() + shards.len() + 1;
            if !links.is_empty() {
                trace.track(network, "network", &[])?;
            }
            for LinkUsage { level, steps } in links {
                for &(time, share) in steps {
                    trace.counter(network, level, time, json!({"% busy": 100.0 * share}))?;
                }
            }
            for (name, points) in series {
                // JSON has no NaN or infinity, and Perfetto takes no stand-in for them.
                for point in points.iter().filter(|point| point.value.is_finite()) {
                    let value = json!({"value": point.value});
                    trace.counter(point.rank + 1, name, point.time, value)?;
                }
            }
            trace.out.write_all(b"\n]}\n")?;
            trace.out.flush()
        };
        write().map_err(|cause| unwritable(&self.path, cause))
    }
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("the trace {} cannot be written: {cause}", path.display()))
        .caused_by(cause)
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

struct TraceWriter<'a> {
    out: BufWriter<&'a File>,
    events: u64,
}

impl TraceWriter<'_> {
    fn counter(&mut self, track: usize, name: &str, time: Duration, args: Value) -> io::Result<()> {
        self.event(track, json!({"ph": "C", "name": name, "ts": micros(time), "args": args}))
    }

    /// Perfetto drops spans that partly overlap on one track. So a call that overlaps anything
    /// becomes a pair of async events, which it shows in rows of their own below the track.
    fn track(&mut self, track: usize, name: &str, spans: &[Span]) -> io::Result<()> {
        for kind in ["process_name", "thread_name"] {
            self.event(track, json!({"ph": "M", "name": kind, "args": {"name": name}}))?;
        }
        let order = json!({"ph": "M", "name": "process_sort_index", "args": {"sort_index": track}});
        self.event(track, order)?;
        let mut spans: Vec<&Span> = spans.iter().collect();
        spans.sort_by_key(|span| (span.start, span.end));
        let mut busy_until = Duration::ZERO;
        for (index, span) in spans.iter().enumerate() {
            let overlaps = span.start < busy_until
                || spans.get(index + 1).is_some_and(|next| next.start < span.end);
            busy_until = busy_until.max(span.end);
            let category = format!("{:?}", span.kind).to_lowercase();
            let mut event = json!({
                "name": span.name, "cat": category, "ts": micros(span.start),
                "args": {"rank": span.rank, "site": span.site},
            });
            if overlaps && span.kind == SpanKind::Call {
                // A local id ties the pair to this track's process; a plain `id` is global.
                event["ph"] = "b".into();
                event["id2"] = json!({"local": format!("{:#x}", self.events)});
                self.event(track, event.clone())?;
                event["ph"] = "e".into();
                event["ts"] = micros(span.end).into();
            } else {
                event["ph"] = "X".into();
                event["dur"] = micros(span.end - span.start).into();
            }
            self.event(track, event)?;
        }
        Ok(())
    }

    fn event(&mut self, track: usize, mut event: Value) -> io::Result<()> {
        event["pid"] = track.into();
        event["tid"] = track.into();
        self.out.write_all(if self.events == 0 { b"\n" } else { b",\n" })?;
        self.events += 1;
        Ok(serde_json::to_writer(&mut self.out, &event)?)
    }
}
