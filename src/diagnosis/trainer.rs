//! The wording of what one trainer does wrong on its own.

use super::words::time;
use crate::error::{Error, ErrorKind};
use crate::payload::Form;
use crate::protocol::{Collective, Operation, Signature, Site, Spinning, Verb};
use crate::settings::{Nanos, Scale};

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

/// The warning for a payload that looks like a part of the model, and that `payload_scale` leaves as
/// it is: an array of over half the limit, or one of several parts that together pass it.
pub(crate) fn left_unscaled(
    call: &Signature,
    operation: &Operation<'_>,
    scale: Scale,
) -> Option<Box<str>> {
    let Scale::IfLarge(factor) = scale else { return None };
    let is_small = |size: &usize| (1..=Scale::SMALL).contains(size);
    let (size, parts) = match operation {
        Operation::Collective(member, collective) => match collective {
            Collective::Allgather(part) | Collective::Gather { part, .. } => {
                (part.size(), member.world.size())
            }
            Collective::Alltoall(parts) | Collective::Scatter { parts, .. } => {
                (parts.sizes().filter(is_small).max()?, member.world.size())
            }
            Collective::Open { .. } | Collective::EnsureSame(_) => return None,
            other => (other.size(), 1),
        },
        Operation::Add { delta, .. } => (delta.size(), 1),
        Operation::Send { message, .. } => (message.packet.size(), 1),
        _ => return None,
    };
    let is_array = match &call.form {
        Form::Cells(_, shape) => !shape.is_empty(),
        other => matches!(other, Form::Vector(_) | Form::Array(..)),
    };
    let bites = is_array && is_small(&size) && (2 * size).max(parts * size) > Scale::SMALL;
    let warning = || {
        format!(
            "{call}: payload_scale({factor}) does not apply to payloads of 64 bytes or less, so \
             this one of {size} bytes keeps its size. If it stands for a part of the model, make \
             the call through `w.scaled({factor})`; if not, `w.scaled(1.0)` says so."
        )
    };
    bites.then(|| warning().into())
}
