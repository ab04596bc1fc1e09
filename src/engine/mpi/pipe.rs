//! Byte strings of any length between processes, in order, without ever waiting for a receiver.

use std::collections::{BTreeMap, VecDeque};

use mpi::Tag;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

/// MPI counts in 32 bits, so a longer string goes in pieces.
const PIECE: usize = 1 << 30;
// Messages that one receive could match do not overtake each other (MPI 4.1, section 3.5), and the
// probe here takes any tag. So the tags only mark the last piece.
const MORE: Tag = 0;
const LAST: Tag = 1;

pub(super) struct Pipe<'a> {
    comm: &'a SimpleCommunicator,
    /// By receiver, the oldest first.
    sending: BTreeMap<usize, VecDeque<Sending>>,
    to_self: VecDeque<Vec<u8>>,
}

/// The bytes must stay where they are until every request has completed.
struct Sending {
    requests: Vec<Request<'static, [u8]>>,
    bytes: Vec<u8>,
}

impl Sending {
    fn has_left(&mut self) -> bool {
        let requests = std::mem::take(&mut self.requests);
        self.requests = requests.into_iter().filter_map(|request| request.test().err()).collect();
        self.requests.is_empty()
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        // Only in a panic: MPI may still read the bytes.
        if !self.requests.is_empty() {
            std::mem::forget((std::mem::take(&mut self.requests), std::mem::take(&mut self.bytes)));
        }
    }
}

impl<'a> Pipe<'a> {
    pub fn new(comm: &'a SimpleCommunicator) -> Self {
        Pipe { comm, sending: BTreeMap::new(), to_self: VecDeque::new() }
    }

    /// `bytes` is not empty.
    pub fn send(&mut self, to: usize, bytes: Vec<u8>) {
        if to as i32 == self.comm.rank() {
            return self.to_self.push_back(bytes);
        }
        let mut sending = Sending { requests: Vec::new(), bytes };
        // SAFETY: `Sending` neither changes nor frees the bytes while it has a request.
        let mut rest: &'static [u8] =
            unsafe { std::slice::from_raw_parts(sending.bytes.as_ptr(), sending.bytes.len()) };
        while let Some(piece) =
            rest.split_off(..rest.len().min(PIECE)).filter(|piece| !piece.is_empty())
        {
            let tag = if rest.is_empty() { LAST } else { MORE };
            sending.requests.push(self.comm.process_at_rank(to as i32).immediate_send_with_tag(
                StaticScope,
                piece,
                tag,
            ));
        }
        self.sending.entry(to).or_default().push_back(sending);
    }

    /// Moves the sends on, and says whether any is unfinished.
    pub fn is_sending(&mut self) -> bool {
        self.sending.retain(|_, queue| {
            while queue.pop_front_if(Sending::has_left).is_some() {}
            !queue.is_empty()
        });
        !self.sending.is_empty()
    }

    /// The next string that has begun to arrive, and its sender.
    pub fn receive(&mut self) -> Option<(usize, Vec<u8>)> {
        if let Some(bytes) = self.to_self.pop_front() {
            return Some((self.comm.rank() as usize, bytes));
        }
        let (mut message, mut status) = self.comm.any_process().immediate_matched_probe()?;
        let mut bytes = Vec::new();
        loop {
            let start = bytes.len();
            bytes.resize(start + status.count(u8::equivalent_datatype()) as usize, 0);
            message.matched_receive_into(&mut bytes[start..]);
            if status.tag() == LAST {
                return Some((status.source_rank() as usize, bytes));
            }
            (message, status) = self.comm.process_at_rank(status.source_rank()).matched_probe();
        }
    }
}
