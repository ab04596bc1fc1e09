//! The wording of the first NaN or infinity, for `check_finite`.

use super::divergence::element;
use crate::error::{Error, ErrorKind};
use crate::payload::{Data, Form};
use crate::protocol::{Add, Collective, Delta, Operation, Signature, Verb, ranks};

/// The error for a NaN or an infinity that `operation` hands to a table or a reduction, if it does.
pub(crate) fn not_finite(call: &Signature, operation: &Operation<'_>) -> Option<Error> {
    let (data, form) = match operation {
        Operation::Add { delta: Delta::EveryRow(data) | Delta::EveryColumn(data), .. } => {
            (data, Form::Nothing)
        }
        Operation::Add { delta, .. } => (delta.data()?, call.form.clone()),
        Operation::Collective(
            _,
            Collective::Allreduce(_, data)
            | Collective::ReduceScatter(_, data)
            | Collective::Reduce { data, .. },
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

/// The error for one in the `result` of a call, if that is a reduction. Its inputs were finite.
pub(crate) fn reduction_not_finite(call: &Signature, result: &Data) -> Option<Error> {
    let index = call.verb.reduces().then(|| result.first_non_finite())??;
    let whole = if call.verb == Verb::ReduceScatter { "this rank's share" } else { "the result" };
    let message = format!(
        "{call}: {} of {whole} is {}, though every rank's was finite\n\
         The reduction has overflowed {}. Reduce in a wider type, or divide by the number of \
         workers first.",
        element(&call.form, index),
        result.cell_text(index),
        result.dtype(),
    );
    Some(Error::new(ErrorKind::NotFinite, message))
}

/// The finite `adds`, which took effect together, have left `what` in a table.
pub(crate) fn update_not_finite(table: &str, adds: &[Add], what: &str) -> Error {
    let mut who = Vec::from_iter(adds.iter().map(|add| add.caller.worker.index()));
    who.sort_unstable();
    let (noun, verb) = if adds.len() == 1 { ("add", "makes") } else { ("adds", "make") };
    let message = format!(
        "the {noun} of {} on table {table:?} at {} {verb} {what}, though all that was added is finite\n\
         The update has overflowed. Lower the learning rate, clip the gradient, or use a wider type.",
        ranks(&who),
        adds[0].site,
    );
    Error::new(ErrorKind::NotFinite, message)
}
