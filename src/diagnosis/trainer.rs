//! The wording of what one trainer does wrong on its own.

use super::divergence::element;
use super::words::time;
use crate::error::{Error, ErrorKind};
use crate::payload::Form;
use crate::protocol::{Collective, Delta, Operation, Signature, Site, Spinning, Verb};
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

/// The error for a NaN or an infinity that `operation` hands to a table or a reduction, if it does.
pub(crate) fn not_finite(call: &Signature, operation: &Operation<'_>) -> Option<Error> {
    let (data, form) = match operation {
        Operation::Add { delta: Delta::EveryRow(data) | Delta::EveryColumn(data), .. } => {
            (data, Form::Nothing)
        }
        Operation::Add { delta, .. } => (delta.data()?, call.form.clone()),
        Operation::Collective(
            _,
            Collective::Allreduce(_, data) | Collective::ReduceScatter(_, data),
        ) => (data, call.form.clone()),
        Operation::Collective(_, Collective::Open { spec, init }) => {
            (init.as_ref()?, Form::matrix(spec.dtype, spec.shape()))
        }
        _ => return None,
    };
    let index = data.first_non_finite()?;
    let message = format!(
        "{call}: {} is {}\nLook at how this rank computed it: the usual causes are a division by \
         zero, the logarithm of zero, and a learning rate that is too high.",
        element(&form, index),
        data.cell_text(index),
    );
    Some(Error::new(ErrorKind::NotFinite, message))
}
