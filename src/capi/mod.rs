//! The C interfaces of Multiverso and Rabit, as `include/trainyard.h` declares them.
//!
//! C calls block, but a trainer is async and runs on the engine's thread. So each C worker has a
//! stand-in trainer, which makes the calls that the C code sends it. Imports point down this list:
//!
//! - [`multiverso`], [`rabit`] and [`launch`] are the exported functions.
//! - [`caller`] finds the worker that the calling thread belongs to, and keeps its session.
//! - [`run`] is the workers of this process, their stand-in trainers and the connection to each.
//! - [`arguments`] and [`pointers`] check what comes from C.
//!
//! Every exported function that takes a pointer has the same contract: the pointer is null, or
//! valid for the size that comes with it.

mod arguments;
mod caller;
mod launch;
mod multiverso;
mod pointers;
mod rabit;
mod run;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::exit::fail;

/// Runs the body of the exported `function`. The C functions cannot return an error, so the process
/// ends if it fails or panics.
fn or_exit<T>(function: &str, body: impl FnOnce() -> anyhow::Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(cause)) => fail(format_args!("{function}: {cause}")),
        Err(_) => fail(format_args!("{function}: the library panicked")),
    }
}
