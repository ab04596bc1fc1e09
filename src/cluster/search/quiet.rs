//! Runs that are expected to fail, without their logs and their panics' messages.

use std::cell::Cell;
use std::sync::Once;
use std::{panic, thread};

use crate::engine;

thread_local! {
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` on a thread of its own. `None` if none can be started.
pub(super) fn quietly<T: Send>(body: impl FnOnce() -> T + Send) -> Option<T> {
    // The hook belongs to the whole process, so it is wrapped once, and stays as it was for other threads.
    static WRAP: Once = Once::new();
    let quiet = || {
        WRAP.call_once(|| {
            let usual = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                if !IS_QUIET.get() {
                    usual(panic);
                }
            }));
        });
        IS_QUIET.set(true);
        tracing::dispatcher::with_default(&tracing::Dispatch::none(), body)
    };
    thread::scope(|scope| {
        engine::spawn(scope, "trainyard-shrink".into(), quiet).map(engine::join).ok()
    })
}
