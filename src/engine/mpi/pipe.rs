//! Frames of any size between processes, in order, without ever waiting for the other side.
//!
//! A frame's attachments are messages of their own. They go straight from the sender's memory into
//! that which the receiver will keep.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::mem;

use super::frame::Frame;
use super::requests::{Channel, Listener, Transfers};
use crate::kernels::memory;
use crate::number::{Dtype, Number, with_dtype};
use crate::payload::{Data, Parcel};

/// The tag of a message that is a parcel's bytes and no more.
const WHOLE: c_int = 0;
/// The tag of a message that is a [`List`].
const LIST: c_int = 1;
/// The tag of every attachment. Their receives are started in the order of their sends.
const ATTACHMENT: c_int = 0;
/// A parcel with more bytes than this has them attached, last.
const MOST_BYTES: usize = 32 << 10;
/// This leaves room for the longest list, at a byte for a type and ten for a length.
const LONGEST_MESSAGE: usize = MOST_BYTES + 16 * Parcel::MOST_ATTACHED;

/// The type and the length of each attachment, and the parcel's bytes. Those are empty if they are
/// attached; a frame always has some.
type List = (Vec<(Dtype, usize)>, serde_bytes::ByteBuf);

pub(super) struct Pipe {
    rank: usize,
    frames: Channel,
    attachments: Channel,
    listener: Listener,
    /// The parcels on their way to each receiver, the oldest first.
    leaving: BTreeMap<usize, VecDeque<Leaving>>,
    /// The parcels on their way from each sender, the oldest first.
    arriving: BTreeMap<usize, VecDeque<Arriving>>,
    spares: Spares,
}

struct Leaving {
    requests: Transfers,
    _message: Vec<u8>,
    attached: Vec<Data>,
}

enum Arriving {
    Here(Parcel),
    Moving {
        requests: Transfers,
        bytes: Vec<u8>,
        /// Each owns an attachment's memory, and must be called only once that is filled.
        attached: Vec<Box<dyn FnOnce() -> Data + Send>>,
    },
}

impl Pipe {
    pub fn new(rank: usize, frames: Channel, attachments: Channel) -> Pipe {
        Pipe {
            rank,
            frames,
            attachments,
            listener: Listener::new(frames, LONGEST_MESSAGE),
            leaving: BTreeMap::new(),
            arriving: BTreeMap::new(),
            spares: Spares::default(),
        }
    }

    /// Starts sending `parcel`, which must hold a frame.
    pub fn send(&mut self, to: usize, parcel: Parcel) {
        if to == self.rank {
            return self.arriving.entry(to).or_default().push_back(Arriving::Here(parcel));
        }
        let Parcel { bytes: mut message, mut attached } = parcel;
        if message.len() > MOST_BYTES {
            attached.push(Data::from_vec(mem::take(&mut message)));
        }
        let tag = if attached.is_empty() { WHOLE } else { LIST };
        if tag == LIST {
            let lengths = attached.iter().map(|data| (data.dtype(), data.len()));
            let list: List = (lengths.collect(), message.into());
            message = Parcel::of(&list).bytes;
        }
        let mut requests = Transfers::default();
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

    /// Frees the parcels that have been sent, or keeps their memory as spares.
    pub fn move_sends_on(&mut self) {
        self.leaving.retain(|_, queue| {
            while let Some(left) = queue.pop_front_if(|oldest| oldest.requests.have_ended()) {
                for data in left.attached {
                    self.spares.offer(data);
                }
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
        let mut requests = Transfers::default();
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
        Arriving::Moving { requests, bytes: bytes.into_vec(), attached }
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
            Arriving::Moving { mut bytes, attached, .. } => {
                let mut attached = Vec::from_iter(attached.into_iter().map(|filled| filled()));
                if let Some(last) = attached.pop_if(|_| bytes.is_empty()) {
                    bytes = last.into_vec();
                }
                Parcel { bytes, attached }
            }
        };
        Some((from, parcel))
    }
}

const MOST_SPARE_BYTES: usize = 64 << 20;

/// The memory of what has been sent, kept for what arrives next. The system zeroes new memory page by
/// page, which takes about as long as the transfer. An alltoall or a pipeline's stage sends and receives
/// buffers of one size again and again, and so needs none.
#[derive(Default)]
struct Spares {
    /// The type and the length of what arrived last. Every spare has them.
    kind: Option<(Dtype, usize)>,
    spares: Vec<Data>,
}

impl Spares {
    pub fn offer(&mut self, data: Data) {
        let has_room = (self.spares.len() + 1) * data.size() <= MOST_SPARE_BYTES;
        if self.kind == Some((data.dtype(), data.len())) && has_room && !data.is_shared() {
            self.spares.push(data);
        }
    }

    /// A `Vec` with a capacity of at least `len`, and any contents.
    pub fn room_for<E: Number>(&mut self, len: usize) -> Vec<E> {
        if self.kind.replace((E::DTYPE, len)) != self.kind {
            self.spares.clear();
        }
        self.spares.pop().map_or_else(|| memory::with_capacity(len), Data::into_vec)
    }
}
