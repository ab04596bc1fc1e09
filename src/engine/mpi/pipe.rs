//! Parcels of any size between processes, in order, without ever waiting for the other side.
//!
//! A parcel's attachments are messages of their own. They go straight from the sender's memory into
//! that which the receiver will keep.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;

use super::requests::{Channel, Requests};
use crate::kernels::memory;
use crate::number::{Dtype, with_dtype};
use crate::payload::{Data, Parcel};

/// The tag of a message that is a parcel's bytes and no more.
const WHOLE: c_int = 0;
/// The tag of a message that lists the type and length of each attachment. The last of those is the
/// parcel's bytes.
const LIST: c_int = 1;
/// The tag of every attachment. Their receives are started in the order of their sends.
const ATTACHMENT: c_int = 0;

pub(super) struct Pipe {
    rank: usize,
    parcels: Channel,
    attachments: Channel,
    /// By receiver, the oldest first.
    leaving: BTreeMap<usize, VecDeque<Leaving>>,
    /// By sender, the oldest first.
    arriving: BTreeMap<usize, VecDeque<Arriving>>,
    /// Where the next probe's message is put.
    bytes: Vec<u8>,
}

struct Leaving {
    requests: Requests,
    _message: Vec<u8>,
    _attached: Vec<Data>,
}

enum Arriving {
    Here(Parcel),
    /// Each closure owns an attachment's memory, and must be called only once that is filled.
    Moving(Requests, Vec<Box<dyn FnOnce() -> Data + Send>>),
}

impl Pipe {
    pub fn new(rank: usize, parcels: Channel, attachments: Channel) -> Pipe {
        let (leaving, arriving, bytes) = Default::default();
        Pipe { rank, parcels, attachments, leaving, arriving, bytes }
    }

    pub fn send(&mut self, to: usize, parcel: Parcel) {
        if to == self.rank {
            return self.arriving.entry(to).or_default().push_back(Arriving::Here(parcel));
        }
        let Parcel { bytes, mut attached } = parcel;
        let (tag, message) = if attached.is_empty() && bytes.len() < Parcel::ATTACHED_FROM {
            (WHOLE, bytes)
        } else {
            attached.push(Data::from_vec(bytes));
            let list = Vec::from_iter(attached.iter().map(|data| (data.dtype(), data.len())));
            (LIST, Parcel::of(&list).bytes)
        };
        let mut requests = Requests::default();
        // SAFETY: all these bytes are on the heap, and `Leaving` keeps them until the requests have
        // ended. Whoever shares an attachment copies it before writing.
        unsafe {
            requests.send(self.parcels, to, tag, &message);
            for data in &attached {
                requests.send(self.attachments, to, ATTACHMENT, data.bytes());
            }
        }
        if tag == LIST || !requests.have_ended() {
            let leaving = Leaving { requests, _message: message, _attached: attached };
            self.leaving.entry(to).or_default().push_back(leaving);
        }
    }

    /// Lets go of what has left.
    pub fn move_sends_on(&mut self) {
        self.leaving.retain(|_, queue| {
            while queue.pop_front_if(|oldest| oldest.requests.have_ended()).is_some() {}
            !queue.is_empty()
        });
    }

    pub fn is_moving(&self) -> bool {
        !self.leaving.is_empty() || !self.arriving.is_empty()
    }

    /// The next parcel that has arrived, and its sender.
    pub fn receive(&mut self) -> Option<(usize, Parcel)> {
        loop {
            if let Some(arrived) = self.take_arrived() {
                return Some(arrived);
            }
            let (from, tag) = self.parcels.receive_any(&mut self.bytes)?;
            let parcel = Parcel { bytes: std::mem::take(&mut self.bytes), attached: Vec::new() };
            let arriving = match tag {
                WHOLE if !self.arriving.contains_key(&from) => return Some((from, parcel)),
                WHOLE => Arriving::Here(parcel),
                _ => self.start_receiving(from, parcel.open()),
            };
            self.arriving.entry(from).or_default().push_back(arriving);
        }
    }

    fn start_receiving(&self, from: usize, list: Vec<(Dtype, usize)>) -> Arriving {
        let mut requests = Requests::default();
        let start = |(dtype, len): (Dtype, usize)| -> Box<dyn FnOnce() -> Data + Send> {
            with_dtype!(dtype, E => {
                let mut cells = memory::with_capacity::<E>(len);
                let bytes = std::ptr::slice_from_raw_parts_mut(cells.as_mut_ptr().cast(), len * dtype.size());
                // SAFETY: the memory is on the heap, and the closure keeps it.
                unsafe { requests.receive(self.attachments, from, ATTACHMENT, bytes) };
                Box::new(move || {
                    // SAFETY: the receive has written every byte, and any bytes are a number.
                    unsafe { cells.set_len(len) };
                    Data::from_vec(cells)
                })
            })
        };
        let attached = list.into_iter().map(start).collect();
        Arriving::Moving(requests, attached)
    }

    fn take_arrived(&mut self) -> Option<(usize, Parcel)> {
        let has_arrived = |oldest: &mut Arriving| match oldest {
            Arriving::Here(_) => true,
            Arriving::Moving(requests, _) => requests.have_ended(),
        };
        let mut queues = self.arriving.iter_mut();
        let (from, arrived) =
            queues.find_map(|(&from, queue)| Some((from, queue.pop_front_if(has_arrived)?)))?;
        if self.arriving[&from].is_empty() {
            self.arriving.remove(&from);
        }
        let parcel = match arrived {
            Arriving::Here(parcel) => parcel,
            Arriving::Moving(_, attached) => {
                let mut attached = Vec::from_iter(attached.into_iter().map(|filled| filled()));
                Parcel { bytes: attached.pop().expect("the bytes come last").into_vec(), attached }
            }
        };
        Some((from, parcel))
    }
}
