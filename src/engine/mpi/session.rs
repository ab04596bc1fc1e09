//! The MPI thread during one run: it carries frames, and takes part in the agreement on the end.
//!
//! Rank 0 says `Stop` when all have retired or anything has failed. Then each process flushes, so
//! that the tables get their last messages, stops its actors, and reports to all. A report is a
//! process's last frame, so nothing of this run is left in MPI for the next.

use std::sync::atomic::Ordering;
use std::sync::mpsc;

use super::frame::{Frame, Report, decode, encode};
use super::node::Node;
use super::post::Post;
use super::process::{Backoff, Channels};
use super::quiet::{Traffic, Waves};
use crate::engine::ending::Cause;
use crate::protocol::{CallId, Envelope, Reply, Route, ToWorker, Transport, World};

/// What the process's other threads ask of the MPI thread.
pub(super) enum Order {
    Send(usize, Vec<u8>),
    /// Frames that start one exchange. All must leave before this process joins it and blocks.
    Exchange(Vec<(usize, Vec<u8>)>),
    Report(Box<Report>),
}

/// Frames and orders take turns in batches, so that a flood of one does not starve the other.
const BATCH: usize = 64;

struct Session<'a> {
    node: &'a Node,
    channels: &'a Channels,
    post: Post<'a>,
    received: u64,
    /// On rank 0.
    retired: usize,
    waves: Waves,
    has_said_stop: bool,
    flushed: usize,
    /// This process's report, until the others have flushed.
    unsent: Option<Box<Report>>,
    reports: Vec<Option<Report>>,
    unreported: usize,
}

/// Returns every process's report.
pub(super) fn run(node: &Node, channels: &Channels, orders: &mpsc::Receiver<Order>) -> Vec<Report> {
    let mut session = Session {
        node,
        channels,
        post: Post::new(&channels.frames),
        received: 0,
        retired: 0,
        waves: Waves::default(),
        has_said_stop: false,
        flushed: 0,
        unsent: None,
        reports: (0..node.size).map(|_| None).collect(),
        unreported: node.size,
    };
    let mut backoff = Backoff::default();
    while session.post.is_sending() || session.unreported > 0 {
        let obeyed = orders.try_iter().take(BATCH).map(|order| session.obey(order)).count();
        let heard = (0..BATCH)
            .map_while(|_| session.post.receive().map(|(from, bytes)| session.hear(from, bytes)))
            .count();
        session.move_on();
        if obeyed + heard > 0 {
            backoff = Backoff::default();
        } else if let Some(order) =
            backoff.nap(session.post.is_sending()).and_then(|nap| orders.recv_timeout(nap).ok())
        {
            session.obey(order);
            backoff = Backoff::default();
        }
    }
    session.reports.into_iter().flatten().collect()
}

impl Session<'_> {
    fn obey(&mut self, order: Order) {
        match order {
            Order::Send(..) if self.reports[self.node.rank].is_some() => {}
            Order::Send(to, bytes) => self.post.send(to, bytes),
            // A process that has heard `Stop` may have gone on, and would never join.
            Order::Exchange(_) if self.has_said_stop => {}
            Order::Exchange(frames) => {
                frames.into_iter().for_each(|(to, bytes)| self.post.send(to, bytes))
            }
            Order::Report(report) => self.unsent = Some(report),
        }
    }

    fn hear(&mut self, from: usize, bytes: Vec<u8>) {
        let (host, frame) = (&self.node.host, decode(&bytes));
        drop(bytes);
        match frame {
            Frame::Envelope(envelope) => self.deliver(envelope),
            Frame::Exchange(call, world) => self.exchange(call, &world),
            Frame::Failed(cause) => host.end(cause),
            Frame::Retired => self.retired += 1,
            Frame::Probe if self.reports[self.node.rank].is_some() => {}
            Frame::Probe => {
                let traffic = || Traffic {
                    sent: self.node.sent.load(Ordering::SeqCst),
                    received: self.received,
                };
                self.post.send(0, encode(&Frame::Still(host.is_still().then(traffic))));
            }
            Frame::Still(traffic) => {
                if self.waves.answer(traffic) && !self.has_said_stop {
                    host.end(Cause::Deadlock(host.now()));
                }
            }
            Frame::Stop { has_failed } => {
                if has_failed {
                    host.stop();
                }
                self.tell_all(&Frame::Flushed);
            }
            Frame::Flushed => {
                self.flushed += 1;
                if self.flushed == self.node.size {
                    host.retire(self.node.rank);
                }
            }
            Frame::Report(report) => self.file(from, *report),
        }
    }

    fn deliver(&mut self, envelope: Envelope) {
        self.node.host.post(envelope, Route::Direct);
        self.received += 1;
    }

    /// A process takes part even if it has failed, since the other members are waiting.
    fn exchange(&mut self, call: CallId, world: &World) {
        let reduction =
            self.node.held.lock().remove(&call).expect("the data was held when the header left");
        let result = reduction.exchange(&self.channels.slices, world);
        let reply =
            ToWorker::Reply { call, bytes: result.size() as u64, reply: Reply::Data(result) };
        self.deliver(Envelope::Worker(self.node.rank, reply));
    }

    /// Takes the next step towards the end, if it is due.
    fn move_on(&mut self) {
        let (node, has_failed) = (self.node, self.node.has_stopped());
        if node.rank == 0 && !self.has_said_stop {
            if has_failed || self.retired == node.size {
                self.has_said_stop = true;
                self.tell_all(&Frame::Stop { has_failed });
            } else if node.host.is_still() && self.waves.begin(node.size) {
                self.tell_all(&Frame::Probe);
            }
        }
        if let Some(report) = self.unsent.take_if(|_| self.flushed == node.size) {
            let frame = Frame::Report(report);
            let bytes = encode(&frame);
            (0..node.size)
                .filter(|&rank| rank != node.rank)
                .for_each(|rank| self.post.send(rank, bytes.clone()));
            let Frame::Report(report) = frame else { unreachable!("it was just made") };
            self.file(node.rank, *report);
        }
    }

    fn file(&mut self, from: usize, report: Report) {
        self.reports[from] = Some(report);
        self.unreported -= 1;
    }

    fn tell_all(&mut self, frame: &Frame) {
        let bytes = encode(frame);
        (0..self.node.size).for_each(|rank| self.post.send(rank, bytes.clone()));
    }
}
