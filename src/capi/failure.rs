//! Reporting trouble. The C functions cannot return an error, so a failure ends the process.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::exit::fail;

/// A failure is only ever printed, so its text is all that matters.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs the body of the exported `function`, and ends the process if it fails or panics.
pub fn or_exit<T>(function: &str, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(cause)) => fail(format_args!("{function}: {cause}")),
        Err(_) => fail(format_args!("{function}: the library panicked")),
    }
}
