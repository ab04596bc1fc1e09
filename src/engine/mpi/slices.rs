//! Moves slices of the members' buffers for the exchanges, with no frame round them.
//!
//! When a run stops, its exchanges are abandoned. MPI can cancel a receive but not a send, so each
//! process tells each other how many slices it has sent it, and that one throws away those that it
//! has not taken. Nothing is then left in MPI for the next run.

use std::ffi::c_int;
use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Poll;

use super::requests::{Channel, Transfers};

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
        let is_abandoned = || self.is_abandoned.load(Relaxed);
        if is_abandoned() {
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
            self.sent[to.process].fetch_add(1, Relaxed);
            // SAFETY: as above.
            unsafe { sends.send(self.channel, to.process, to.tag, bytes) };
        }
        let mut has_cancelled = false;
        poll_fn(|_| {
            if is_abandoned() && !std::mem::replace(&mut has_cancelled, true) {
                receives.cancel();
            }
            let has_ended = receives.have_ended() && sends.have_ended();
            if has_ended { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.received.fetch_add(receives.completed, Relaxed);
        if has_cancelled { Err(Abandoned) } else { Ok(()) }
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
