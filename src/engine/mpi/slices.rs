//! Moves slices of the members' buffers for the exchanges, with no frame round them.
//!
//! When a run stops, its exchanges are abandoned. MPI can cancel a receive but not a send, so each
//! process tells each other how many slices it has sent it, and that one throws away those that it
//! has not taken. Nothing is then left in MPI for the next run.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Poll;

use super::requests::{Channel, Transfers};

/// A relay waits for this many slices at once, so that a sender need not wait for its receiver's turn.
const RELAY_WINDOW: usize = 4;

/// A process, and the tag under which it takes the slices of one exchange.
#[derive(Clone, Copy)]
pub(super) struct Port {
    pub process: usize,
    pub tag: c_int,
}

pub(super) struct Abandoned;

/// Only the thread that holds the session uses this, so the atomics order nothing.
pub(super) struct Slices {
    channel: Channel,
    /// How many slices have been sent to each process.
    sent: Box<[AtomicU64]>,
    received: AtomicU64,
    is_abandoned: AtomicBool,
}

impl Slices {
    pub fn new(channel: Channel, processes: usize) -> Slices {
        let sent = (0..processes).map(|_| AtomicU64::new(0)).collect();
        Slices { channel, sent, received: AtomicU64::new(0), is_abandoned: AtomicBool::new(false) }
    }

    /// Sends and receives slices of under 1 GiB, all at once. An empty one is left out. The future
    /// wakes nobody, and dropping it before its end aborts the job.
    pub async fn swap(
        &self,
        mut outgoing: Vec<(Port, &[u8])>,
        incoming: Vec<(Port, &mut [u8])>,
    ) -> Result<(), Abandoned> {
        if self.is_abandoned() {
            return Err(Abandoned);
        }
        let mut sends = Transfers::default();
        let mut receives = Transfers::default();
        for (from, bytes) in incoming {
            // SAFETY: the future borrows the bytes, and lasts until the requests have ended.
            unsafe { receives.receive(self.channel, from.process, from.tag, bytes) };
        }
        outgoing.retain(|(_, bytes)| !bytes.is_empty());
        for (to, bytes) in outgoing {
            // SAFETY: as above.
            unsafe { self.send(&mut sends, to, bytes) };
        }
        let mut has_cancelled = false;
        poll_fn(|_| {
            if self.is_abandoned() && !std::mem::replace(&mut has_cancelled, true) {
                receives.cancel();
            }
            let has_ended = receives.have_ended() && sends.have_ended();
            if has_ended { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.received.fetch_add(receives.completed, Relaxed);
        if has_cancelled { Err(Abandoned) } else { Ok(()) }
    }

    /// Receives the slices, none of which is empty, and passes each on as soon as it and those before it
    /// have come. It is like `swap` otherwise.
    pub async fn relay(
        &self,
        from: Port,
        to: &[Port],
        mut slices: impl Iterator<Item = &mut [u8]>,
    ) -> Result<(), Abandoned> {
        let mut arriving = VecDeque::<(Transfers, &mut [u8])>::new();
        let mut sends = Transfers::default();
        let mut has_cancelled = false;
        poll_fn(|_| {
            if self.is_abandoned() && !std::mem::replace(&mut has_cancelled, true) {
                arriving.iter_mut().for_each(|(receive, _)| receive.cancel());
            }
            loop {
                let room = if has_cancelled { 0 } else { RELAY_WINDOW - arriving.len() };
                for bytes in slices.by_ref().take(room) {
                    let mut receive = Transfers::default();
                    // SAFETY: the future borrows the bytes, and lasts until the requests have ended.
                    unsafe { receive.receive(self.channel, from.process, from.tag, bytes) };
                    arriving.push_back((receive, bytes));
                }
                let arrived = arriving.pop_front_if(|(receive, _)| receive.have_ended());
                let Some((receive, bytes)) = arrived else { break };
                self.received.fetch_add(receive.completed, Relaxed);
                for &port in to.iter().filter(|_| !has_cancelled) {
                    // SAFETY: as above.
                    unsafe { self.send(&mut sends, port, bytes) };
                }
            }
            if arriving.is_empty() && sends.have_ended() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        if has_cancelled { Err(Abandoned) } else { Ok(()) }
    }

    /// # Safety
    /// As for [`Transfers::send`].
    unsafe fn send(&self, sends: &mut Transfers, to: Port, bytes: &[u8]) {
        self.sent[to.process].fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { sends.send(self.channel, to.process, to.tag, bytes) };
    }

    fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    /// No slice is sent from now on, and each swap ends once its sends have been taken.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub fn sent_to(&self, process: usize) -> u64 {
        self.sent[process].load(Relaxed)
    }

    pub fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    /// After `abandon`, takes the slices that no receive has matched.
    pub fn throw_away(&self) {
        while self.channel.discard_any() {
            self.received.fetch_add(1, Relaxed);
        }
    }
}
