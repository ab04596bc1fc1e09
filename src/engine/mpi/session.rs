//! The MPI thread during one run: it carries frames, and takes part in the agreement on the end.
//!
//! Rank 0 says `Stop` when all have retired or anything has failed. Then each process flushes, so
//! that the tables get their last messages, stops its actors, and reports to all. A report is a
//! process's last frame, so nothing of this run is left in MPI for the next.

use std::sync::atomic::Ordering;
use std::sync::mpsc;

use mpi::topology::SimpleCommunicator;

use super::backoff::Backoff;
use super::frame::{Command, Frame, Lent, Report, decode, encode};
use super::loans;
use super::pipe::Pipe;
use super::quiescence::{Counts, Waves};
use super::router::Router;
use crate::engine::threads::ThreadHost;
use crate::engine::verdict::Cause;
use crate::protocol::{CallId, Envelope, Host, Reply, ToWorker, WorkerId, World};

/// Separate communicators, so that a probe for frames never meets a slice of an exchange.
pub(super) struct Channels {
    pub frames: SimpleCommunicator,
    pub slices: SimpleCommunicator,
}

/// Frames and commands take turns in batches, so that a flood of one does not starve the other.
const BATCH: usize = 64;

struct Session<'a> {
    host: &'a ThreadHost,
    router: &'a Router,
    channels: &'a Channels,
    pipe: Pipe<'a>,
    received: u64,
    /// On rank 0.
    retired: usize,
    waves: Waves,
    has_said_stop: bool,
    flushed: usize,
    /// This process's report, until the others have flushed.
    unsent: Option<Box<Report>>,
    has_reported: bool,
    reports: Vec<Option<Report>>,
    unreported: usize,
}

/// Returns every process's report.
pub(super) fn run(
    host: &ThreadHost,
    router: &Router,
    channels: &Channels,
    commands: &mpsc::Receiver<Command>,
) -> Vec<Report> {
    let mut session = Session {
        host,
        router,
        channels,
        pipe: Pipe::new(&channels.frames),
        received: 0,
        retired: 0,
        waves: Waves::default(),
        has_said_stop: false,
        flushed: 0,
        unsent: None,
        has_reported: false,
        reports: (0..router.size).map(|_| None).collect(),
        unreported: router.size,
    };
    let mut backoff = Backoff::default();
    while session.pipe.is_sending() || session.unreported > 0 {
        let executed =
            commands.try_iter().take(BATCH).map(|command| session.execute(command)).count();
        let heard = (0..BATCH)
            .map_while(|_| {
                session.pipe.receive().map(|(from, bytes)| session.on_frame(from, bytes))
            })
            .count();
        session.move_on();
        if executed + heard > 0 {
            backoff = Backoff::default();
        } else if let Some(command) =
            backoff.nap(session.pipe.is_sending()).and_then(|nap| commands.recv_timeout(nap).ok())
        {
            session.execute(command);
            backoff = Backoff::default();
        }
    }
    session.reports.into_iter().flatten().collect()
}

impl Session<'_> {
    fn execute(&mut self, command: Command) {
        match command {
            Command::Send(..) if self.has_reported => {}
            Command::Send(to, bytes) => self.pipe.send(to, bytes),
            // A process that has heard `Stop` may have gone on, and would never join.
            Command::Exchange(_) if self.has_said_stop => {}
            Command::Exchange(frames) => {
                frames.into_iter().for_each(|(to, bytes)| self.pipe.send(to, bytes))
            }
            Command::Report(report) => self.unsent = Some(report),
        }
    }

    fn on_frame(&mut self, from: usize, bytes: Vec<u8>) {
        let (host, frame) = (self.host, decode(&bytes));
        drop(bytes);
        match frame {
            Frame::Envelope(envelope) => self.deliver(envelope),
            Frame::Exchange(call, world) => self.exchange(call, &world),
            Frame::Lending(envelope, lent) => self.borrow(from, lent, envelope),
            Frame::Request(request) => {
                self.router.loans.on_request(from, request).unwrap_or_else(|error| host.fail(error))
            }
            Frame::Answer(request, answer) => self.router.loans.on_answer(request, answer),
            Frame::Return(loan) => self.router.loans.on_return(loan),
            Frame::Failed(cause) => host.end(cause),
            Frame::Retired => self.retired += 1,
            Frame::Probe if self.has_reported => {}
            Frame::Probe => {
                let counts = || Counts {
                    sent: self.router.sent.load(Ordering::SeqCst),
                    received: self.received,
                };
                self.pipe.send(0, encode(&Frame::Quiescent(host.is_quiescent().then(counts))));
            }
            Frame::Quiescent(counts) => {
                if self.waves.answer(counts) && !self.has_said_stop {
                    host.end(Cause::Deadlock(host.now()));
                }
            }
            Frame::Stop { has_failed } => {
                if has_failed {
                    host.verdict.stop();
                    host.wake_all();
                }
                self.tell_all(&Frame::Flushed);
            }
            Frame::Flushed => {
                self.flushed += 1;
                if self.flushed == self.router.size {
                    host.retire();
                }
            }
            Frame::Report(report) => self.keep_report(from, *report),
        }
    }

    fn deliver(&mut self, envelope: Envelope) {
        self.host.deliver(envelope);
        self.received += 1;
    }

    /// The coordinator takes an envelope with stand-ins. A worker or a shard gets its own once the
    /// pieces are here. Later envelopes may overtake that one, but none of them depends on it: the
    /// coordinator and the trainer go on from a load only when it has ended.
    fn borrow(&mut self, lender: usize, lent: Lent, mut envelope: Envelope) {
        self.router.loans.borrow(lender, lent, &mut envelope);
        if let Envelope::Coordinator(_) = envelope {
            return self.deliver(envelope);
        }
        self.host.deliver_later(|_| loans::fetch_all(envelope));
        self.received += 1;
    }

    /// A process takes part even if it has failed, since the other members are waiting.
    fn exchange(&mut self, call: CallId, world: &World) {
        let reduction =
            self.router.kept.lock().remove(&call).expect("the data was kept when the join left");
        let result = reduction.exchange(&self.channels.slices, world);
        let reply =
            ToWorker::Reply { call, bytes: result.size() as u64, reply: Reply::Data(result) };
        self.deliver(Envelope::Worker(WorkerId::new(self.router.rank), reply));
    }

    /// Takes the next step towards the end, if it is due.
    fn move_on(&mut self) {
        let (router, has_failed) = (self.router, self.host.has_stopped());
        if router.rank == 0 && !self.has_said_stop {
            if has_failed || self.retired == router.size {
                self.has_said_stop = true;
                self.tell_all(&Frame::Stop { has_failed });
            } else if self.host.is_quiescent() && self.waves.begin(router.size) {
                self.tell_all(&Frame::Probe);
            }
        }
        if let Some(report) = self.unsent.take_if(|_| self.flushed == router.size) {
            // Its own copy comes back through the pipe, as every other process's does.
            self.tell_all(&Frame::Report(report));
            self.has_reported = true;
        }
    }

    fn keep_report(&mut self, from: usize, report: Report) {
        self.router.loans.close();
        self.reports[from] = Some(report);
        self.unreported -= 1;
    }

    fn tell_all(&mut self, frame: &Frame) {
        let bytes = encode(frame);
        (0..self.router.size).for_each(|rank| self.pipe.send(rank, bytes.clone()));
    }
}
