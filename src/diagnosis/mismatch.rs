//! The wording of workers that came to one meeting, or one round, with different calls.

use super::data::CallInfo;
use super::words::Listing;
use crate::error::{Error, ErrorKind};
use crate::payload::Form;
use crate::protocol::{Add, Lines, Signature, Verb};

/// `calls` has each member's rank, in rising order, and its call if it has come.
pub(crate) fn mismatch(number: u64, calls: &[(usize, Option<&Signature>)]) -> Error {
    let mut listing = Listing::default();
    let present = || calls.iter().filter_map(|(rank, call)| Some((*rank, (*call)?)));
    for (rank, call) in present() {
        listing.add(rank, ["calls", "call"], &call.brief(), call.to_string());
    }
    for (rank, _) in calls.iter().filter(|(_, call)| call.is_none()) {
        listing.add(*rank, ["has", "have"], "", "not got there yet".to_owned());
    }
    let (_, first) = present().next().expect("a meeting begins with a member");
    let all =
        |agree: fn(&Signature, &Signature) -> bool| present().all(|(_, call)| agree(first, call));
    let fix = if !all(|a, b| a.verb == b.verb) {
        "Collectives are matched by their order: look for one that only some ranks make."
    } else if !all(|a, b| a.name() == b.name()) {
        "Every worker must give a collective the same name, or none. Collectives are matched by \
         their order: look for ranks that make them in different orders."
    } else if first.verb == Verb::Open {
        "Every worker must open the same tables in the same order, with the same settings."
    } else if first.lines() == Lines::Checked
        && all(|a, b| (&a.detail, &a.form, a.factor()) == (&b.detail, &b.form, b.factor()))
    {
        "They call it from different lines, which check_call_lines forbids. Look for ranks that \
         make their collectives in different orders; if the lines do belong together, make both \
         calls through `named`."
    } else {
        "Every worker must give a collective the same type, shape and arguments."
    };
    // A call's form shows only the first few lengths.
    let odd_buffers = present().filter_map(|(_, call)| match (&first.form, &call.form) {
        (Form::Slices(_, a), Form::Slices(_, b)) => a.iter().zip(b).position(|(a, b)| a != b),
        _ => None,
    });
    let place = odd_buffers.min().map(|index| format!(" Buffer {index} is the first to differ."));
    let (listing, place) = (listing.render(), place.unwrap_or_default());
    let message = format!("workers disagree on collective #{number}{listing}\n{fix}{place}");
    let info = |call| CallInfo::new(call, Some(number));
    let disputed = calls.iter().map(|&(rank, call)| (rank, call.map(info))).collect();
    Error::new(ErrorKind::Mismatch, message).diagnosed(|diagnosis| diagnosis.disputed = disputed)
}

/// `forms` has each member's rank, in rising order, and what it has under that name.
pub(crate) fn tensors_mismatch(
    call: &Signature,
    name: &str,
    forms: Vec<(usize, Option<Form>)>,
) -> Error {
    let text = |form| match form {
        Some(Form::Vector(dtype)) => format!("a share of a vector of {dtype}"),
        Some(form) => form.to_string(),
        None => "none of that name".to_owned(),
    };
    let values = forms.into_iter().map(|(rank, form)| (rank, text(form)));
    let listing = Listing::of_values("other tensors", values);
    let fix = "Every worker must insert the same names, with the same types and shapes. Only a share may differ in length.";
    let message = format!("{call}: workers disagree on tensor {name:?}{listing}\n{fix}");
    Error::new(ErrorKind::Mismatch, message)
}

/// The first rank's calls were combined with the second's, in this order. Under MPI, those of the
/// second may not be known.
pub(crate) fn opposite_order(
    [first, second]: [usize; 2],
    own: Vec<&Signature>,
    theirs: Option<Vec<&Signature>>,
) -> Error {
    let mut listing = Listing::default();
    let mut disputed = Vec::new();
    for (rank, calls) in [(first, Some(own)), (second, theirs)] {
        disputed.extend(calls.iter().flatten().map(|call| (rank, Some(CallInfo::new(call, None)))));
        let text = match calls {
            Some(calls) => in_turn(&calls),
            None => "them on the same variables in another order, from other lines".to_owned(),
        };
        listing.add(rank, ["calls", "call"], &text, text.clone());
    }
    let message = format!(
        "ranks {first} and {second} reach collectives in opposite order, so each is combined with another{}\n\
         Collectives are matched by their order, which must be the same on every rank. If the ranks \
         only take turns at the branches of one collective, make those calls through `named`, with \
         one name.",
        listing.render(),
    );
    Error::new(ErrorKind::Mismatch, message).diagnosed(|diagnosis| diagnosis.disputed = disputed)
}

fn in_turn(calls: &[&Signature]) -> String {
    let (shown, others) = calls.split_at(calls.len().min(3));
    let mut texts = Vec::from_iter(shown.iter().map(|call| call.brief()));
    if !others.is_empty() {
        texts.push(format!("{} more", others.len()));
    }
    texts.join(", then ")
}

/// `adds` are those of one round, in rank order.
pub(crate) fn rates_differ(table: &str, round: u64, adds: &[Add]) -> Error {
    let mut listing = Listing::default();
    for Add { caller, rate, site, .. } in adds {
        let text = format!("with rate {rate} at {site}");
        listing.add(caller.worker.index(), ["adds", "add"], &format!("at {site}"), text);
    }
    let fix = "The adds of a Bsp round are one step: work out the rate from the step number alone.";
    let what = format!("workers disagree on the learning rate in round {round} of table {table:?}");
    Error::new(ErrorKind::Mismatch, format!("{what}{}\n{fix}", listing.render()))
}
