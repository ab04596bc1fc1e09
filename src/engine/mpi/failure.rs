//! Ends the whole job after a failure of MPI, or of this library in the middle of using it.
//!
//! MPI usually does so itself. But a program that has initialised it, as mpi4py does, may have asked
//! for error codes, and our communicators inherit that.

use std::ffi::c_int;

use mpi::ffi;
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

use crate::exit::report;

/// Calls a function of MPI, and ends the job if it fails.
macro_rules! checked {
    ($function:ident($($argument:expr),*)) => {
        $crate::engine::mpi::failure::check(stringify!($function), ffi::$function($($argument),*))
    };
}
pub(super) use checked;

#[inline]
pub(super) fn check(function: &str, code: c_int) {
    if code != ffi::MPI_SUCCESS as c_int {
        fail(function, code);
    }
}

/// The processes could not agree on the run's end without MPI, so there is no error to return.
#[cold]
fn fail(function: &str, code: c_int) -> ! {
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize];
    let mut len = 0;
    // SAFETY: the buffer is as long as the standard asks.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let why = String::from_utf8_lossy(&text[..len as usize]);
    let rank = SimpleCommunicator::world().rank();
    report(format_args!("{function} has failed on rank {rank}, so the job ends: {why}"));
    abort_job()
}

/// Otherwise the other processes would wait for this one for ever.
pub(super) fn abort_job() -> ! {
    SimpleCommunicator::world().abort(101)
}
