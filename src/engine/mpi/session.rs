//! One process's dealings with the others during a run: it carries frames, holds meetings, and takes
//! part in the agreement on the end.
//!
//! Rank 0 says `Stop` when all have retired or anything has failed. Then each process abandons its
//! collectives and flushes, so that the tables get their last messages. It stops its actors, and
//! reports to all. A report is a process's last frame, so nothing of this run is left in MPI for the next.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::agreed::Step;
use super::commands::{Command, Commands};
use super::exchange::Exchanges;
use super::frame::{Frame, Lent, ProcessReport};
use super::loans::{self, Loans};
use super::meetings::Meetings;
use super::pipe::Pipe;
use super::quiescence::{Counts, Waves};
use super::requests::Channel;
use super::slices::Slices;
use crate::collective::Received;
use crate::engine::threads::ThreadHost;
use crate::engine::verdict::Cause;
use crate::error::{Error, ErrorKind};
use crate::payload::Parcel;
use crate::protocol::{Address, CallId, Envelope, Host, ToWorker, WorkerId};
use crate::settings::Settings;

/// Separate communicators, so that a receive from any sender meets only what it looks for.
#[derive(Clone, Copy)]
pub(super) struct Channels {
    pub frames: Channel,
    pub attachments: Channel,
    pub slices: Channel,
    pub largest_tag: u32,
}

/// The frames of one poll, so that a flood of them does not starve the commands.
const BATCH: usize = 64;

pub(super) enum Polled {
    /// Something has happened.
    Busy,
    /// Data is on its way.
    Moving,
    Idle,
    /// All have reported.
    Over,
}

pub(super) struct Session {
    rank: usize,
    size: usize,
    host: ThreadHost,
    commands: Arc<Commands>,
    loans: Arc<Loans>,
    pipe: Pipe,
    /// `None` once this process has heard `Stop`.
    meetings: Option<Meetings>,
    steps: Vec<Step>,
    exchanges: Exchanges,
    slices: Arc<Slices>,
    largest_tag: u32,
    /// The frames sent and received that can make a worker go on, for finding a deadlock.
    counts: Counts,
    end: RunEnd,
}

/// How far the processes have come in agreeing on the run's end.
#[derive(Default)]
struct RunEnd {
    /// Only rank 0 uses this and the next two fields.
    retired: usize,
    waves: Waves,
    has_said_stop: bool,
    flushed: usize,
    /// The slices that those who have flushed have sent to this process.
    slices_due: u64,
    /// This process's report, until the others have flushed.
    unsent: Option<Box<ProcessReport>>,
    has_reported: bool,
    /// By rank.
    reports: BTreeMap<usize, ProcessReport>,
}

impl Session {
    pub fn new(
        (rank, channels): (usize, Channels),
        settings: &Arc<Settings>,
        host: ThreadHost,
        commands: Arc<Commands>,
        loans: Arc<Loans>,
    ) -> Session {
        let size = settings.workers;
        Session {
            rank,
            size,
            host,
            commands,
            loans,
            pipe: Pipe::new(rank, channels.frames, channels.attachments),
            meetings: Some(Meetings::new(settings)),
            steps: Vec::new(),
            exchanges: Exchanges::default(),
            slices: Arc::new(Slices::new(channels.slices, size)),
            largest_tag: channels.largest_tag,
            counts: Counts::default(),
            end: RunEnd::default(),
        }
    }

    pub fn execute(&mut self, command: Command) {
        match command {
            Command::Send(..) | Command::SendCounted(..) if self.end.has_reported => {}
            Command::Send(to, parcel) => self.pipe.send(to, parcel),
            Command::SendCounted(to, parcel) => {
                self.counts.sent += 1;
                self.pipe.send(to, parcel);
            }
            Command::Join(join) => self.meet(|meetings, steps| meetings.join(join, steps)),
            Command::Retire => {
                self.meet(Meetings::retire);
                // The notices are in the queue of commands now, and must reach rank 0 first.
                self.commands.push(Command::Send(0, Parcel::of(&Frame::Retired)));
            }
            Command::Report(report) => self.end.unsent = Some(report),
        }
    }

    /// Handles what has arrived, until there is no more or `has_enough`. Looking once more would be
    /// costly: with more processes than cores, MPI gives the core away when it finds nothing.
    pub fn poll(&mut self, has_enough: impl Fn() -> bool) -> Polled {
        let mut is_busy = self.move_data_on();
        for _ in (0..BATCH).take_while(|_| !has_enough()) {
            let Some((from, frame)) = self.pipe.receive() else { break };
            self.on_frame(from, frame);
            is_busy = true;
        }
        self.move_on();
        match self.pipe.is_moving() || !self.exchanges.is_empty() {
            _ if is_busy => Polled::Busy,
            true => Polled::Moving,
            false if self.end.reports.len() == self.size => Polled::Over,
            false => Polled::Idle,
        }
    }

    pub fn tick(&mut self) {
        self.meet(Meetings::tick);
    }

    pub fn into_reports(self) -> Vec<ProcessReport> {
        self.end.reports.into_values().collect()
    }

    /// Says whether an exchange has got further.
    fn move_data_on(&mut self) -> bool {
        self.pipe.move_sends_on();
        let received = self.slices.received();
        let mut has_replied = false;
        self.exchanges.move_on(|call, received| {
            reply(&self.host, self.rank, call, received);
            has_replied = true;
        });
        has_replied || self.slices.received() > received
    }

    /// Runs `rule` and takes the steps that it lists, unless the run has stopped.
    fn meet(&mut self, rule: impl FnOnce(&mut Meetings, &mut Vec<Step>)) {
        let Some(meetings) = &mut self.meetings else { return };
        rule(meetings, &mut self.steps);
        let mut has_exchange = false;
        for step in self.steps.drain(..) {
            match step {
                Step::Send(to, frame) => {
                    self.counts.sent += 1;
                    self.pipe.send(to, Parcel::of(&frame));
                }
                Step::Reply(call, received) => reply(&self.host, self.rank, call, received),
                Step::Exchange(exchange)
                    if exchange.tags.iter().any(|&tag| tag > self.largest_tag) =>
                {
                    let why = format!(
                        "a worker has started a large collective while over {} of its calls were \
                         unfinished, which is more than this MPI has tags for (MPI_TAG_UB); await \
                         some of them first",
                        self.largest_tag
                    );
                    self.host.fail(Error::new(ErrorKind::Limit, why));
                }
                Step::Exchange(exchange) => {
                    self.exchanges.push(exchange, &self.slices);
                    has_exchange = true;
                }
                Step::Effect(effect) => self.host.apply(Address::Coordinator, &mut vec![effect]),
            }
        }
        if has_exchange {
            self.move_data_on();
        }
    }

    fn on_frame(&mut self, from: usize, frame: Frame) {
        if let Frame::Envelope(_) | Frame::Lending(..) | Frame::Round(..) | Frame::Part(..) = frame
        {
            self.counts.received += 1;
        }
        match frame {
            Frame::Envelope(envelope) => self.host.deliver(envelope),
            Frame::Round(id, distance, entries) => {
                self.meet(|meetings, steps| meetings.on_round(id, distance, entries, steps))
            }
            Frame::Part(id, rank, part) => {
                self.meet(|meetings, steps| meetings.on_part(id, rank, part, steps))
            }
            Frame::Lending(envelope, lent) => self.borrow(from, lent, envelope),
            Frame::Request(request) => {
                self.loans.on_request(from, request).unwrap_or_else(|error| self.host.fail(error))
            }
            Frame::Answer(request, answer) => self.loans.on_answer(request, answer),
            Frame::Return(loan) => self.loans.on_return(loan),
            Frame::Failed(cause) => self.host.end(cause),
            Frame::Retired => self.end.retired += 1,
            Frame::Probe if self.end.has_reported => {}
            Frame::Probe => {
                let counts = self.is_quiescent().then_some(self.counts);
                self.pipe.send(0, Parcel::of(&Frame::Quiescent(counts)));
            }
            Frame::Quiescent(counts) => {
                if self.end.waves.answer(counts) && !self.end.has_said_stop {
                    self.host.end(Cause::Deadlock(self.host.now()));
                }
            }
            Frame::Stop { has_failed } => self.stop(has_failed),
            Frame::Flushed { slices } => {
                self.end.flushed += 1;
                self.end.slices_due += slices;
                if self.end.flushed == self.size {
                    self.host.retire();
                }
            }
            Frame::Report(report) => {
                self.loans.close();
                self.end.reports.insert(from, *report);
            }
        }
    }

    /// The actors are looked at first, since each gives its commands before it comes to rest.
    fn is_quiescent(&self) -> bool {
        self.host.is_quiescent()
            && self.commands.is_empty()
            && self.exchanges.is_empty()
            && self.meetings.as_ref().is_none_or(Meetings::has_notified_all)
    }

    /// The coordinator takes an envelope with stand-ins. A worker or a shard gets its own once the
    /// pieces are here. Later envelopes may overtake that one, but none of them depends on it: the
    /// coordinator and the trainer go on from a load only when it has ended.
    fn borrow(&mut self, lender: usize, lent: Lent, mut envelope: Envelope) {
        self.loans.borrow(lender, lent, &mut envelope);
        match envelope {
            Envelope::Coordinator(_) => self.host.deliver(envelope),
            _ => self.host.deliver_later(|_| loans::fetch_all(envelope)),
        }
    }

    fn stop(&mut self, has_failed: bool) {
        if has_failed {
            self.host.verdict.stop();
            self.host.wake_all();
        }
        self.meetings = None;
        self.slices.abandon();
        for to in 0..self.size {
            let flushed = Frame::Flushed { slices: self.slices.sent_to(to) };
            self.commands.push(Command::Send(to, Parcel::of(&flushed)));
        }
    }

    /// Takes the next step towards the end, if it is due.
    fn move_on(&mut self) {
        let has_failed = self.host.has_stopped();
        if self.rank == 0 && !self.end.has_said_stop {
            if has_failed || self.end.retired == self.size {
                self.end.has_said_stop = true;
                self.tell_all(&Frame::Stop { has_failed });
            } else if self.host.is_quiescent() && self.end.waves.begin(self.size) {
                self.tell_all(&Frame::Probe);
            }
        }
        if self.meetings.is_some() || self.end.has_reported {
            return;
        }
        self.slices.throw_away();
        let is_drained =
            self.end.flushed == self.size && self.slices.received() == self.end.slices_due;
        if let Some(report) = self.end.unsent.take_if(|_| is_drained) {
            // Its own copy comes back through the pipe, as every other process's does.
            self.tell_all(&Frame::Report(report));
            self.end.has_reported = true;
        }
    }

    fn tell_all(&mut self, frame: &Frame) {
        let parcel = Parcel::of(frame);
        for rank in 0..self.size {
            self.pipe.send(rank, parcel.clone());
        }
    }
}

/// Ends a collective of this process's worker.
fn reply(host: &ThreadHost, rank: usize, call: CallId, (reply, bytes): Received) {
    host.directory.deliver_to_worker(WorkerId::new(rank), ToWorker::Reply { call, reply, bytes });
}
