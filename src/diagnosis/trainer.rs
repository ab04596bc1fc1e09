//! The wording of what one trainer does wrong on its own.

use super::words::time;
use crate::error::{Error, ErrorKind};
use crate::protocol::{Site, Spinning, Verb};
use crate::settings::Nanos;

pub(crate) fn panicked(last_call: Option<&(Verb, Site)>, message: &str) -> Error {
    let place = match last_call {
        Some((verb, site)) => format!("after {} at {site}", verb.name()),
        None => "before its first call".to_owned(),
    };
    Error::new(ErrorKind::Panic, format!("the trainer panicked {place}: {message}"))
}

pub(crate) fn dropped_refusal(refusal: &Error) -> Error {
    let kind = if refusal.is_refusal() { ErrorKind::InvalidInput } else { refusal.kind() };
    let why = "The call was dropped, so the trainer never saw this. Await every call.";
    Error::new(kind, format!("{refusal}\n{why}"))
}

pub(crate) fn dropped_buffer() -> Error {
    Error::invalid(
        "the call was dropped before its end, which loses its buffer; await it, or use a call that \
         owns its data",
    )
}

pub(crate) fn busy_wait(Spinning { worker, what, last_call }: Spinning, now: Nanos) -> Error {
    let last =
        last_call.map(|(verb, site)| format!("; its last call was {} at {site}", verb.name()));
    let message = format!(
        "the worker has {what} at the one instant {}, which keeps simulated time from moving{}\n\
         Put a `sleep` or a `spend` in a loop that polls.",
        time(now),
        last.unwrap_or_default(),
    );
    Error::new(ErrorKind::TimeLimit, message).on_rank(worker.index())
}
