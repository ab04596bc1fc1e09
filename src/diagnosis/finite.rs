//! The wording of the first NaN or infinity that ends a run.

use super::divergence::element;
use crate::error::{Error, ErrorKind};
use crate::payload::{Data, Form};
use crate::protocol::{Add, Combine, Contribution, Delta, Operation, Signature, ranks};
use crate::settings::FiniteCheck;

const IF_MEANT: &str = "If it is meant, use check_finite(false).";

/// The error for a NaN or an infinity that `operation` hands to a table or a reduction, if `check`
/// forbids it.
#[inline]
pub(crate) fn not_finite(
    call: &Signature,
    operation: &Operation<'_>,
    check: FiniteCheck,
) -> Option<Error> {
    let is_strict = check == FiniteCheck::All;
    let data = match operation {
        Operation::Add { delta, .. } if check != FiniteCheck::Off => delta.data()?,
        Operation::Collective(_, own) if is_strict => match own {
            Contribution::Table { init, .. } => init.as_ref()?,
            _ => own.buffer().filter(|_| call.verb.combine() == Some(Combine::Fold))?,
        },
        _ => return None,
    };
    let index = data.non_finite().find(|&index| is_strict || data.is_nan(index))?;
    let form = match operation {
        Operation::Add { delta: Delta::EveryRow(_) | Delta::EveryColumn(_), .. } => Form::Nothing,
        Operation::Collective(_, Contribution::Table { spec, .. }) => {
            Form::matrix(spec.dtype, spec.shape())
        }
        _ => call.form.clone(),
    };
    let message = format!(
        "{call}: {} is {}\nLook at how this rank computed it: the usual causes are a division by \
         zero, the logarithm of zero, and a learning rate that is too high. {IF_MEANT}",
        element(&form, index),
        data.cell_text(index),
    );
    Some(Error::new(ErrorKind::NotFinite, message))
}

/// The `result` of a reduction, or one rank's share of it, is not finite at `index`.
pub(crate) fn reduction_overflowed(
    call: &Signature,
    result: &Data,
    index: usize,
    is_share: bool,
) -> Error {
    let whole = if is_share { "this rank's share" } else { "the result" };
    let message = format!(
        "{call}: {} of {whole} is {}, though every rank's was finite\n\
         The reduction has overflowed {}. Reduce in a wider type, or divide by the number of \
         workers first. {IF_MEANT}",
        element(&call.form, index),
        result.cell_text(index),
        result.dtype(),
    );
    Error::new(ErrorKind::NotFinite, message)
}

/// The finite `adds`, which took effect together, have left `what` in a table.
pub(crate) fn update_not_finite(table: &str, adds: &[Add], what: &str) -> Error {
    let mut who = Vec::from_iter(adds.iter().map(|add| add.caller.worker.index()));
    who.sort_unstable();
    let (noun, verb) = if adds.len() == 1 { ("add", "makes") } else { ("adds", "make") };
    let message = format!(
        "the {noun} of {} on table {table:?} at {} {verb} {what}, though all that was added is finite\n\
         The update has overflowed. Lower the learning rate, clip the gradient, or use a wider type. \
         {IF_MEANT}",
        ranks(&who),
        adds[0].site,
    );
    Error::new(ErrorKind::NotFinite, message)
}
