//! How the process ends: through handlers that are told its status, or at once after a failure.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::{process, ptr};

use parking_lot::Mutex;

/// A handler is given the exit status, or `None` where the C library does not tell it. It must not unwind.
type Handler = fn(Option<c_int>);

/// Each handler is listed with the id of the process that registered it.
static HANDLERS: Mutex<Vec<(Handler, u32)>> = Mutex::new(Vec::new());

/// Has `handler` run when this process exits, before those that were registered earlier.
///
/// It does not run in the child of a `fork`, which has none of the threads that it would wait for.
pub(crate) fn at_exit(handler: Handler) {
    HANDLERS.lock().push((handler, process::id()));
    c_library::call_at_exit();
}

/// Prints one line to standard error, in one write, so that processes do not mix their lines.
pub(crate) fn report(message: impl Display) {
    let _ = io::stderr().write_all(format!("trainyard: {message}\n").as_bytes());
}

/// Prints the cause and exits with status 1.
///
/// Exit handlers are skipped: they would wait for other workers, end the run as if all were well,
/// and destroy what other threads use.
pub(crate) fn fail(cause: impl Display) -> ! {
    // The lock is never released, so that of several threads that fail at once only one prints.
    let _stderr = io::stderr().lock();
    report(cause);
    // SAFETY: a null stream stands for all streams, and `_exit` has no preconditions.
    unsafe {
        libc::fflush(ptr::null_mut());
        libc::_exit(1)
    }
}

/// The C library calls this once for each call of [`at_exit`].
fn run_newest_handler(status: Option<c_int>) {
    let newest = HANDLERS.lock().pop();
    if let Some((handler, _)) = newest.filter(|&(_, owner)| owner == process::id()) {
        handler(status);
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod c_library {
    use std::ffi::{c_int, c_void};
    use std::{mem, ptr};

    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        // The parent sees the low byte only.
        super::run_newest_handler(Some(status & 0xff));
    }

    pub fn call_at_exit() {
        // SAFETY: `Dl_info` is plain pointers, which `dladdr` fills in if it succeeds. `exiting`
        // stays in memory until the exit, because the shared library that holds it, if it is in
        // one, is first marked so that `dlclose` leaves it loaded.
        unsafe {
            let mut library: libc::Dl_info = mem::zeroed();
            if libc::dladdr(exiting as *const c_void, &mut library) != 0 {
                let keep = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
                libc::dlopen(library.dli_fname, keep);
            }
            on_exit(exiting, ptr::null_mut());
        }
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod c_library {
    extern "C" fn exiting() {
        super::run_newest_handler(None);
    }

    pub fn call_at_exit() {
        // SAFETY: the function takes nothing and does not unwind.
        unsafe { libc::atexit(exiting) };
    }
}
