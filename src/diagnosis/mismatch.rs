//! The wording of workers that came to one meeting, or one round, with different calls.

use super::listing::Listing;
use crate::error::{Error, ErrorKind};
use crate::protocol::{Add, Signature, Verb};

/// `calls` has each member's rank, in rising order, and its call if it has come.
pub(crate) fn mismatch(number: u64, calls: &[(usize, Option<&Signature>)]) -> Error {
    let mut listing = Listing::default();
    let present = || calls.iter().filter_map(|(rank, call)| Some((*rank, (*call)?)));
    for (rank, call) in present() {
        listing.add(rank, ["calls", "call"], call.brief(), call.to_string());
    }
    for (rank, _) in calls.iter().filter(|(_, call)| call.is_none()) {
        listing.add(*rank, ["has", "have"], String::new(), "not got there yet".to_owned());
    }
    let (_, first) = present().next().expect("a meeting begins with a member");
    let all =
        |agree: fn(&Signature, &Signature) -> bool| present().all(|(_, call)| agree(first, call));
    let cure = if !all(|a, b| a.verb == b.verb) {
        "Collectives are matched by their order: look for one that only some ranks make."
    } else if !all(|a, b| a.name() == b.name()) {
        "Every worker must give a collective the same name, or none. Collectives are matched by \
         their order: look for ranks that make them in different orders."
    } else if first.verb == Verb::Open {
        "Every worker must open the same tables in the same order, with the same settings."
    } else if first.is_known_by_line()
        && all(|a, b| (&a.detail, &a.form, a.factor()) == (&b.detail, &b.form, b.factor()))
    {
        "They call it from different lines, which check_call_lines forbids. Look for ranks that \
         make their collectives in different orders; if the lines do belong together, make both \
         calls through `named`."
    } else {
        "Every worker must give a collective the same type, shape and arguments."
    };
    let message = format!("workers disagree on collective #{number}{}\n{cure}", listing.render());
    Error::new(ErrorKind::Mismatch, message)
}

/// Each of the two ranks has been at one line while the other was at the other.
pub(crate) fn opposite_order([a, b]: [usize; 2], [first, second]: [&Signature; 2]) -> String {
    format!(
        "ranks {a} and {b} reach {} and {} in opposite order, so each is combined with the other. \
         Collectives are matched by their order; `named` or `check_call_lines` makes this an error.",
        first.brief(),
        second.brief(),
    )
}

/// `adds` are those of one round, in rank order.
pub(crate) fn rates_differ(table: &str, round: u64, adds: &[Add]) -> Error {
    let mut listing = Listing::default();
    for Add { caller, rate, site, .. } in adds {
        listing.add(
            caller.worker.index(),
            ["adds", "add"],
            format!("at {site}"),
            format!("with rate {rate} at {site}"),
        );
    }
    let cure =
        "The adds of a Bsp round are one step: work out the rate from the step number alone.";
    let what = format!("workers disagree on the learning rate in round {round} of table {table:?}");
    Error::new(ErrorKind::Mismatch, format!("{what}{}\n{cure}", listing.render()))
}
