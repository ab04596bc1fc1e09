//! Frames of any size between processes, in order, without ever waiting for the other side.
//!
//! A frame's attachments are messages of their own. They go straight from the sender's memory into
//! that which the receiver will keep.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;

use super::frame::Frame;
use super::requests::{Channel, Listener, Requests};
use super::spares::Spares;
use crate::number::{Dtype, with_dtype};
use crate::payload::{Data, Parcel};

/// The tag of a message that is a parcel's bytes and no more.
const WHOLE: c_int = 0;
/// The tag of a message that is a [`List`].
const LIST: c_int = 1;
/// The tag of every attachment. Their receives are started in the order of their sends.
const ATTACHMENT: c_int = 0;
/// A parcel with more bytes than this has them attached, last.
const MOST_BYTES: usize = 32 << 10;
/// With room for the longest list, at a byte for a type and ten for a length.
const LONGEST_MESSAGE: usize = MOST_BYTES + 16 * Parcel::MOST_ATTACHED;

/// The type and the length of each attachment, and the parcel's bytes unless they are attached.
type List = (Vec<(Dtype, usize)>, Option<serde_bytes::ByteBuf>);

pub(super) struct Pipe {
    rank: usize,
    frames: Channel,
    attachments: Channel,
    listener: Listener,
    /// By receiver, the oldest first.
    leaving: BTreeMap<usize, VecDeque<Leaving>>,
    /// By sender, the oldest first.
    arriving: BTreeMap<usize, VecDeque<Arriving>>,
    spares: Spares,
}

struct Leaving {
    requests: Requests,
    _message: Vec<u8>,
    attached: Vec<Data>,
}

enum Arriving {
    Here(Parcel),
    Moving {
        requests: Requests,
        bytes: Option<Vec<u8>>,
        /// Each owns an attachment's memory, and must be called only once that is filled.
        attached: Vec<Box<dyn FnOnce() -> Data + Send>>,
    },
}

impl Pipe {
    pub fn new(rank: usize, frames: Channel, attachments: Channel) -> Pipe {
        let (listener, (leaving, arriving, spares)) =
            (Listener::new(frames, LONGEST_MESSAGE), Default::default());
        Pipe { rank, frames, attachments, listener, leaving, arriving, spares }
    }

    /// `parcel` holds a frame.
    pub fn send(&mut self, to: usize, parcel: Parcel) {
        if to == self.rank {
            return self.arriving.entry(to).or_default().push_back(Arriving::Here(parcel));
        }
        let Parcel { bytes, mut attached } = parcel;
        let bytes = if bytes.len() <= MOST_BYTES {
            Some(bytes)
        } else {
            attached.push(Data::from_vec(bytes));
            None
        };
        let (tag, message) = match bytes {
            Some(bytes) if attached.is_empty() => (WHOLE, bytes),
            bytes => {
                let lengths = attached.iter().map(|data| (data.dtype(), data.len()));
                let list: List = (lengths.collect(), bytes.map(Into::into));
                (LIST, Parcel::of(&list).bytes)
            }
        };
        let mut requests = Requests::default();
        // SAFETY: all these bytes are on the heap, and `Leaving` keeps them until the requests have
        // ended. Whoever shares an attachment copies it before writing.
        unsafe {
            requests.send(self.frames, to, tag, &message);
            for data in &attached {
                requests.send(self.attachments, to, ATTACHMENT, data.bytes());
            }
        }
        if tag == LIST || !requests.have_ended() {
            let leaving = Leaving { requests, _message: message, attached };
            self.leaving.entry(to).or_default().push_back(leaving);
        }
    }

    /// Lets go of what has left.
    pub fn move_sends_on(&mut self) {
        self.leaving.retain(|_, queue| {
            while let Some(left) = queue.pop_front_if(|oldest| oldest.requests.have_ended()) {
                left.attached.into_iter().for_each(|data| self.spares.offer(data));
            }
            !queue.is_empty()
        });
    }

    pub fn is_moving(&self) -> bool {
        !self.leaving.is_empty() || !self.arriving.is_empty()
    }

    /// The next frame that has arrived, and its sender.
    pub fn receive(&mut self) -> Option<(usize, Frame)> {
        if let Some((from, parcel)) = self.take_arrived() {
            return Some((from, parcel.open()));
        }
        loop {
            let (from, tag, bytes) = self.listener.next()?;
            let arriving = match tag {
                WHOLE if !self.arriving.contains_key(&from) => {
                    return Some((from, Parcel::read(bytes, Vec::new())));
                }
                WHOLE => Arriving::Here(Parcel { bytes: bytes.to_vec(), attached: Vec::new() }),
                _ => {
                    let list = Parcel::read(bytes, Vec::new());
                    self.start_receiving(from, list)
                }
            };
            self.arriving.entry(from).or_default().push_back(arriving);
        }
    }

    fn start_receiving(&mut self, from: usize, (lengths, bytes): List) -> Arriving {
        let mut requests = Requests::default();
        let start = |(dtype, len): (Dtype, usize)| -> Box<dyn FnOnce() -> Data + Send> {
            with_dtype!(dtype, E => {
                let mut cells = self.spares.room_for::<E>(len);
                let room = std::ptr::slice_from_raw_parts_mut(cells.as_mut_ptr().cast(), len * dtype.size());
                // SAFETY: the memory is on the heap, and the closure keeps it.
                unsafe { requests.receive(self.attachments, from, ATTACHMENT, room) };
                Box::new(move || {
                    // SAFETY: the receive has written every byte, and any bytes are a number.
                    unsafe { cells.set_len(len) };
                    Data::from_vec(cells)
                })
            })
        };
        let attached = lengths.into_iter().map(start).collect();
        Arriving::Moving { requests, bytes: bytes.map(|bytes| bytes.into_vec()), attached }
    }

    fn take_arrived(&mut self) -> Option<(usize, Parcel)> {
        let has_arrived = |oldest: &mut Arriving| match oldest {
            Arriving::Here(_) => true,
            Arriving::Moving { requests, .. } => requests.have_ended(),
        };
        let mut queues = self.arriving.iter_mut();
        let (from, arrived) =
            queues.find_map(|(&from, queue)| Some((from, queue.pop_front_if(has_arrived)?)))?;
        if self.arriving[&from].is_empty() {
            self.arriving.remove(&from);
        }
        let parcel = match arrived {
            Arriving::Here(parcel) => parcel,
            Arriving::Moving { bytes, attached, .. } => {
                let mut attached = Vec::from_iter(attached.into_iter().map(|filled| filled()));
                let bytes = bytes.or_else(|| attached.pop().map(Data::into_vec));
                Parcel { bytes: bytes.expect("the bytes are listed or attached"), attached }
            }
        };
        Some((from, parcel))
    }
}
