//! MPI's sends and receives that do not wait, on plain bytes.
//!
//! rsmpi ties a request to a scope and to one thread, and here a request outlives both. The threads
//! that call this take turns under the lock in `progress.rs`, as `MPI_THREAD_SERIALIZED` asks.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use mpi::ffi::{self, RSMPI_ANY_SOURCE, RSMPI_ANY_TAG, RSMPI_UINT8_T};
use smallvec::SmallVec;

use super::failure::{abort_job, checked};

/// MPI counts in 32 bits, so more bytes go as several messages. Those with one sender and tag do not
/// overtake each other (MPI 4.1, section 3.5).
const PIECE: usize = 1 << 30;

/// One of the process's communicators, which are freed only after its last run.
#[derive(Clone, Copy)]
pub(super) struct Channel(ffi::MPI_Comm);

// SAFETY: a handle is valid on every thread of the process.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    /// A new communicator of all processes, which all must ask for in the same order.
    pub fn open() -> Channel {
        let mut communicator = MaybeUninit::uninit();
        // SAFETY: MPI is initialised, and writes the handle.
        unsafe {
            checked!(MPI_Comm_dup(ffi::RSMPI_COMM_WORLD, communicator.as_mut_ptr()));
            Channel(communicator.assume_init())
        }
    }

    /// # Safety
    /// No copy of the channel may be used afterwards.
    pub unsafe fn close(mut self) {
        // SAFETY: the communicator is not used again.
        unsafe { checked!(MPI_Comm_free(&mut self.0)) }
    }

    /// The sum of every process's `own`. It calls `wait` between two looks at the result.
    pub fn sum(self, own: u32, mut wait: impl FnMut()) -> u32 {
        let mut sum = 0u32;
        let mut requests = Transfers::default();
        // SAFETY: both numbers stay where they are until the request has ended.
        requests.pending.push(started(|request| unsafe {
            let from = (&raw const own).cast();
            let to = (&raw mut sum).cast();
            let datatype = ffi::RSMPI_UINT32_T;
            checked!(MPI_Iallreduce(from, to, 1, datatype, ffi::RSMPI_SUM, self.0, request))
        }));
        while !requests.have_ended() {
            wait();
        }
        sum
    }

    /// Takes a message that no receive has matched, if there is one, and says whether there was.
    pub fn discard_any(self) -> bool {
        let mut message = MaybeUninit::uninit();
        let mut status = MaybeUninit::uninit();
        let mut has_come = 0;
        // SAFETY: the probe writes the message and the status if one has come, and the receive then
        // writes `len` bytes.
        unsafe {
            let message = message.as_mut_ptr();
            let status = status.as_mut_ptr();
            let (source, tag) = (RSMPI_ANY_SOURCE, RSMPI_ANY_TAG);
            checked!(MPI_Improbe(source, tag, self.0, &mut has_come, message, status));
            if has_come != 0 {
                let len = length(&*status);
                let mut bytes = vec![0u8; len as usize];
                checked!(MPI_Mrecv(bytes.as_mut_ptr().cast(), len, RSMPI_UINT8_T, message, status));
            }
        }
        has_come != 0
    }

    /// Starts a receive of one message.
    ///
    /// # Safety
    /// The bytes must be writable, and nothing else may use them until the request has ended.
    unsafe fn receive(self, from: c_int, tag: c_int, bytes: *mut [u8]) -> ffi::MPI_Request {
        let len = bytes.len() as c_int;
        // SAFETY: the caller's promise.
        started(|request| unsafe {
            checked!(MPI_Irecv(bytes.cast(), len, RSMPI_UINT8_T, from, tag, self.0, request))
        })
    }
}

/// The request that `start` writes.
fn started(start: impl FnOnce(&mut ffi::MPI_Request)) -> ffi::MPI_Request {
    // SAFETY: it is a constant of the library.
    let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
    start(&mut request);
    request
}

/// The status of a request, if it has ended.
fn test(request: &mut ffi::MPI_Request) -> Option<ffi::MPI_Status> {
    let mut has_ended = 0;
    let mut status = MaybeUninit::zeroed();
    // SAFETY: the request is pending, and a status is plain integers.
    unsafe {
        checked!(MPI_Test(request, &mut has_ended, status.as_mut_ptr()));
        (has_ended != 0).then_some(status.assume_init())
    }
}

/// The number of bytes in the message that has this status.
fn length(status: &ffi::MPI_Status) -> c_int {
    let mut len = 0;
    // SAFETY: MPI reads the status, and writes the number.
    unsafe { checked!(MPI_Get_count(status, RSMPI_UINT8_T, &mut len)) };
    len
}

/// The largest tag that this MPI takes. The standard promises only 32,767.
pub(super) fn largest_tag() -> u32 {
    let mut bound = std::ptr::null::<c_int>();
    let mut is_set = 0;
    // SAFETY: MPI is initialised, and this attribute is a pointer to an `int` that it keeps.
    unsafe {
        let key = ffi::MPI_TAG_UB as c_int;
        let place = (&raw mut bound).cast();
        checked!(MPI_Comm_get_attr(ffi::RSMPI_COMM_WORLD, key, place, &mut is_set));
        if is_set == 0 { 32_767 } else { *bound as u32 }
    }
}

/// Receives a channel's messages from any sender, one at a time. A receive that is already waiting
/// for a message is quicker than a probe.
pub(super) struct Listener {
    channel: Channel,
    bytes: Vec<u8>,
    request: Option<ffi::MPI_Request>,
}

// SAFETY: a handle is valid on every thread of the process.
unsafe impl Send for Listener {}

impl Listener {
    pub fn new(channel: Channel, longest: usize) -> Listener {
        Listener { channel, bytes: vec![0; longest], request: None }
    }

    /// The next message, if it has come: its sender, its tag and its bytes.
    pub fn next(&mut self) -> Option<(usize, c_int, &[u8])> {
        // SAFETY: nothing else uses the bytes while there is a request.
        let status = test(self.request.get_or_insert_with(|| unsafe {
            self.channel.receive(RSMPI_ANY_SOURCE, RSMPI_ANY_TAG, &mut self.bytes[..])
        }))?;
        self.request = None;
        Some((status.MPI_SOURCE as usize, status.MPI_TAG, &self.bytes[..length(&status) as usize]))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(request) = &mut self.request {
            // SAFETY: the request is pending, and MPI is done with the bytes after the wait.
            unsafe {
                checked!(MPI_Cancel(request));
                checked!(MPI_Wait(request, ffi::RSMPI_STATUS_IGNORE));
            }
        }
    }
}

/// Sends or receives that are under way.
#[derive(Default)]
pub(super) struct Transfers {
    pending: SmallVec<[ffi::MPI_Request; 2]>,
    /// How many have ended without being cancelled.
    pub completed: u64,
}

// SAFETY: a handle is valid on every thread of the process.
unsafe impl Send for Transfers {}

impl Transfers {
    /// # Safety
    /// The bytes must stay where and as they are until `have_ended` says so.
    pub unsafe fn send(&mut self, channel: Channel, to: usize, tag: c_int, bytes: &[u8]) {
        for piece in bytes.chunks(PIECE) {
            let start = piece.as_ptr().cast();
            let len = piece.len() as c_int;
            // SAFETY: the caller keeps the bytes.
            self.pending.push(started(|request| unsafe {
                checked!(MPI_Isend(start, len, RSMPI_UINT8_T, to as c_int, tag, channel.0, request))
            }));
        }
    }

    /// # Safety
    /// The bytes must be writable, and nothing else may use them until `have_ended` says so.
    pub unsafe fn receive(&mut self, channel: Channel, from: usize, tag: c_int, bytes: *mut [u8]) {
        for at in (0..bytes.len()).step_by(PIECE) {
            let start = bytes.cast::<u8>().wrapping_add(at);
            let piece = std::ptr::slice_from_raw_parts_mut(start, PIECE.min(bytes.len() - at));
            // SAFETY: the piece lies within the bytes, which the caller keeps.
            self.pending.push(unsafe { channel.receive(from as c_int, tag, piece) });
        }
    }

    pub fn have_ended(&mut self) -> bool {
        while let Some(request) = self.pending.last_mut() {
            let Some(status) = test(request) else { return false };
            let mut is_cancelled = 0;
            // SAFETY: MPI reads the status, and writes the flag.
            unsafe { checked!(MPI_Test_cancelled(&status, &mut is_cancelled)) };
            self.completed += u64::from(is_cancelled == 0);
            self.pending.pop();
        }
        true
    }

    /// Receives that no message has matched end soon after this. It must not be used on sends.
    pub fn cancel(&mut self) {
        for request in &mut self.pending {
            // SAFETY: the request is pending.
            unsafe { checked!(MPI_Cancel(request)) };
        }
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // This happens only in a panic. MPI would go on using memory that is about to be freed.
        if !self.pending.is_empty() {
            abort_job();
        }
    }
}
