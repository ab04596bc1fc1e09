//! MPI's sends and receives that do not wait, on plain bytes.
//!
//! rsmpi ties a request to a scope and to one thread, and here a request outlives both. The threads
//! that call this take turns under the lock in `progress.rs`, as `MPI_THREAD_SERIALIZED` asks.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use mpi::ffi;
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
        let mut requests = Requests::default();
        // SAFETY: both numbers stay where they are until the request has ended.
        requests.start(|request| unsafe {
            let (from, to) = ((&raw const own).cast(), (&raw mut sum).cast());
            checked!(MPI_Iallreduce(
                from,
                to,
                1,
                ffi::RSMPI_UINT32_T,
                ffi::RSMPI_SUM,
                self.0,
                request
            ))
        });
        while !requests.have_ended() {
            wait();
        }
        sum
    }

    /// Takes a message that no receive has matched, if there is one, and says whether there was.
    pub fn discard_any(self) -> bool {
        let (mut message, mut status) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        let (mut has_come, mut len) = (0, 0);
        // SAFETY: the probe writes the message and the status if one has come, and the receive then
        // writes `len` bytes.
        unsafe {
            let (source, tag) = (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_ANY_TAG);
            let (message, status) = (message.as_mut_ptr(), status.as_mut_ptr());
            checked!(MPI_Improbe(source, tag, self.0, &mut has_come, message, status));
            if has_come != 0 {
                checked!(MPI_Get_count(status, ffi::RSMPI_UINT8_T, &mut len));
                let mut bytes = vec![0u8; len as usize];
                checked!(MPI_Mrecv(
                    bytes.as_mut_ptr().cast(),
                    len,
                    ffi::RSMPI_UINT8_T,
                    message,
                    status
                ));
            }
        }
        has_come != 0
    }
}

/// The largest tag that this MPI takes. The standard promises only 32,767.
pub(super) fn largest_tag() -> u32 {
    let mut bound = std::ptr::null::<c_int>();
    let mut is_set = 0;
    // SAFETY: MPI is initialised, and this attribute is a pointer to an `int` that it keeps.
    unsafe {
        let key = ffi::MPI_TAG_UB as c_int;
        checked!(MPI_Comm_get_attr(
            ffi::RSMPI_COMM_WORLD,
            key,
            (&raw mut bound).cast(),
            &mut is_set
        ));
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
        let (mut has_come, mut len, mut status) = (0, 0, MaybeUninit::uninit());
        // SAFETY: nothing else uses the bytes while there is a request, and the test writes the status
        // if the request has ended.
        let status = unsafe {
            let request = self.request.get_or_insert_with(|| {
                let (start, room) = (self.bytes.as_mut_ptr().cast(), self.bytes.len() as c_int);
                let (source, tag, mut request) =
                    (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_ANY_TAG, ffi::RSMPI_REQUEST_NULL);
                checked!(MPI_Irecv(
                    start,
                    room,
                    ffi::RSMPI_UINT8_T,
                    source,
                    tag,
                    self.channel.0,
                    &mut request
                ));
                request
            });
            checked!(MPI_Test(request, &mut has_come, status.as_mut_ptr()));
            if has_come == 0 {
                return None;
            }
            checked!(MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut len));
            status.assume_init()
        };
        self.request = None;
        Some((status.MPI_SOURCE as usize, status.MPI_TAG, &self.bytes[..len as usize]))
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
pub(super) struct Requests {
    pending: SmallVec<[ffi::MPI_Request; 2]>,
    /// Those that have ended, and were not cancelled.
    pub completed: u64,
}

// SAFETY: a handle is valid on every thread of the process.
unsafe impl Send for Requests {}

impl Requests {
    /// # Safety
    /// The bytes must stay where and as they are until `have_ended` says so.
    pub unsafe fn send(&mut self, channel: Channel, to: usize, tag: c_int, bytes: &[u8]) {
        for piece in bytes.chunks(PIECE) {
            let (start, len) = (piece.as_ptr().cast(), piece.len() as c_int);
            // SAFETY: the caller keeps the bytes.
            self.start(|request| unsafe {
                checked!(MPI_Isend(
                    start,
                    len,
                    ffi::RSMPI_UINT8_T,
                    to as c_int,
                    tag,
                    channel.0,
                    request
                ))
            });
        }
    }

    /// # Safety
    /// The bytes must be writable, and nothing else may use them until `have_ended` says so.
    pub unsafe fn receive(&mut self, channel: Channel, from: usize, tag: c_int, bytes: *mut [u8]) {
        for at in (0..bytes.len()).step_by(PIECE) {
            let (from, len) = (from as c_int, PIECE.min(bytes.len() - at) as c_int);
            // SAFETY: the piece lies within the bytes, which the caller keeps.
            self.start(|request| unsafe {
                let start = bytes.cast::<u8>().add(at).cast();
                checked!(MPI_Irecv(start, len, ffi::RSMPI_UINT8_T, from, tag, channel.0, request))
            });
        }
    }

    fn start(&mut self, start: impl FnOnce(&mut ffi::MPI_Request)) {
        // SAFETY: it is a constant of the library.
        let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
        start(&mut request);
        self.pending.push(request);
    }

    pub fn have_ended(&mut self) -> bool {
        while let Some(request) = self.pending.last_mut() {
            let (mut has_ended, mut is_cancelled, mut status) = (0, 0, MaybeUninit::uninit());
            // SAFETY: the request is pending, and the test writes the status if it has ended.
            unsafe {
                checked!(MPI_Test(request, &mut has_ended, status.as_mut_ptr()));
                if has_ended == 0 {
                    return false;
                }
                checked!(MPI_Test_cancelled(status.as_ptr(), &mut is_cancelled));
            }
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

impl Drop for Requests {
    fn drop(&mut self) {
        // Only in a panic. MPI would go on using memory that is about to be freed.
        if !self.pending.is_empty() {
            abort_job();
        }
    }
}
