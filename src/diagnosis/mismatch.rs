//! The wording of workers that came to one meeting, or one round, with different calls.

use super::ranks::Listing;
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
    let verbs: Vec<Verb> = present().map(|(_, call)| call.verb).collect();
    let cure = match verbs[0] {
        first if verbs.iter().any(|&verb| verb != first) => {
            "Collectives are matched by their order: look for one that only some ranks make."
        }
        Verb::Open => {
            "Every worker must open the same tables in the same order, with the same settings."
        }
        _ => "Every worker must give a collective the same type, shape and arguments.",
    };
    let message = format!("workers disagree on collective #{number}{}\n{cure}", listing.render());
    Error::new(ErrorKind::Mismatch, message)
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
