//! The wording of workers that should hold the same bits, and do not.

use super::serialised::Place;
use super::words::Listing;
use crate::error::{Error, ErrorKind};
use crate::payload::Form;
use crate::protocol::{Signature, Tensor};

/// `element 7` or `element [1, 2]`, for the cell at `index` in logical order.
pub(crate) fn element(form: &Form, index: usize) -> String {
    match form {
        Form::Cells(_, shape) if shape.len() > 1 => {
            let along = |axis| index / shape[axis + 1..].iter().product::<usize>() % shape[axis];
            format!("element {:?}", Vec::from_iter((0..shape.len()).map(along)))
        }
        Form::Slices(_, lengths) => {
            let mut index = index;
            let passed =
                lengths.iter().map_while(|&len| index.checked_sub(len).map(|rest| index = rest));
            let buffer = passed.count();
            format!("element {index} of buffer {buffer}")
        }
        _ => format!("element {index}"),
    }
}

/// `values` has each member's rank, and its element at `index`.
pub(crate) fn buffers_differ(
    call: &Signature,
    index: usize,
    values: impl Iterator<Item = (usize, String)>,
) -> Error {
    differ_at(call, element(&call.form, index), values.collect())
}

/// The same for a tensor of a checkpoint.
pub(crate) fn tensors_differ(
    call: &Signature,
    tensor: &Tensor,
    index: usize,
    values: Vec<(usize, String)>,
) -> Error {
    let place = format!("{} of tensor {:?}", element(&tensor.form(), index), tensor.name);
    differ_at(call, place, values)
}

fn differ_at(call: &Signature, place: String, mut values: Vec<(usize, String)>) -> Error {
    values.sort_unstable();
    let message = format!(
        "{call}: workers differ, first at {place}{}\n\
         Look for a starting value that was not broadcast, or an update that only some ranks make.",
        Listing::of_values("other values", values)
    );
    Error::new(ErrorKind::Diverged, message)
}

/// `states` has each member's rank, in rising order, and its serialised state.
pub(crate) fn globals_differ(call: &Signature, states: &[(usize, &[u8])]) -> Error {
    const DRIFT: &str = "The replicas have drifted apart. Look for a starting value that was not \
        broadcast, then for an update that uses something of the rank's own, such as the norm of its \
        gradient. Only what is meant to differ belongs in `local`.";
    const ORDER: &str = "A HashMap or a HashSet serialises in a random order: use a BTreeMap or a \
        BTreeSet.";
    let first = states[0].1;
    let same = |state: &[u8]| state.iter().zip(first).take_while(|(a, b)| a == b).count();
    let others = states.iter().filter(|(_, state)| *state != first);
    let place = Place::of_byte(first, others.map(|(_, state)| same(state)).min().unwrap_or(0));
    let values = states.iter().map(|(rank, state)| (*rank, place.value_in(state)));
    let (key, causes) =
        if place.is_key { ("a key of ", [ORDER, DRIFT]) } else { ("", [DRIFT, ORDER]) };
    let message = format!(
        "{call}: the global state differs between workers, first at {key}global{}{}\n{}",
        place.path,
        Listing::of_values("other values", values),
        causes.join("\n"),
    );
    Error::new(ErrorKind::Diverged, message)
}
