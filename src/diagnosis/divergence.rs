//! The wording of workers that should hold the same bits, and do not.

use super::ranks::Listing;
use crate::error::{Error, ErrorKind};
use crate::payload::Form;
use crate::protocol::Signature;

/// `element 7` or `element [1, 2]`, for the cell at `index` in logical order.
pub(crate) fn element(form: &Form, index: usize) -> String {
    match form {
        Form::Cells(_, shape) if shape.len() > 1 => {
            let along = |axis| index / shape[axis + 1..].iter().product::<usize>() % shape[axis];
            format!("element {:?}", Vec::from_iter((0..shape.len()).map(along)))
        }
        _ => format!("element {index}"),
    }
}

/// `values` has each member's rank, in rising order, and its element at `index`.
pub(crate) fn buffers_differ(
    call: &Signature,
    index: usize,
    values: impl Iterator<Item = (usize, String)>,
) -> Error {
    let mut listing = Listing::default();
    values.for_each(|(rank, value)| {
        listing.add(rank, ["has", "have"], "other values".to_owned(), value)
    });
    let message = format!(
        "{call}: workers differ, first at {}{}\n\
         Look for a starting value that was not broadcast, or an update that only some ranks make.",
        element(&call.form, index),
        listing.render()
    );
    Error::new(ErrorKind::Diverged, message)
}

/// `states` has each rank's bytes, in rank order.
pub(crate) fn globals_differ(call: &Signature, states: &[&[u8]]) -> Error {
    let mut listing = Listing::default();
    for (rank, &state) in states.iter().enumerate() {
        let same = state.iter().zip(states[0]).take_while(|(a, b)| a == b).count();
        let text = if state == states[0] {
            format!("the state of rank 0, {} bytes", state.len())
        } else {
            format!("one that differs from it at byte {same} of {}", state.len())
        };
        listing.add(rank, ["has", "have"], "other states".to_owned(), text);
    }
    let message = format!(
        "{call}: the global state differs between workers{}\n\
         What is a worker's own belongs in `local`. A HashMap serialises in a random order: \
         use a BTreeMap.",
        listing.render()
    );
    Error::new(ErrorKind::Diverged, message)
}
