//! Reporting trouble. The C functions cannot return an error, so a failure ends the process.

use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

/// A failure is only ever printed, so its text is all that matters.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs the body of the exported `function`, and ends the process if it fails or panics.
pub fn or_exit<T>(function: &str, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(cause)) => exit(format_args!("{function}: {cause}")),
        Err(_) => exit(format_args!("{function}: the library panicked")),
    }
}

/// Prints one line to standard error, in one write, so that processes do not mix their lines.
pub fn report(message: impl Display) {
    let _ = io::stderr().write_all(format!("trainyard: {message}\n").as_bytes());
}

/// Prints the cause and exits with status 1.
///
/// Exit handlers are skipped: they would wait for other workers, and destroy what other threads
/// use.
fn exit(cause: impl Display) -> ! {
    // The lock is never released, so that of several threads that fail at once only one prints.
    let _stderr = io::stderr().lock();
    report(cause);
    // SAFETY: a null stream stands for all streams, and `_exit` has no preconditions.
    unsafe {
        libc::fflush(ptr::null_mut());
        libc::_exit(1)
    }
}
