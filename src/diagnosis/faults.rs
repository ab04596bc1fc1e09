//! The wording of the faults that a failure needs.

use super::words::time;
use crate::observe::JournalEntry;
use crate::settings::{Fault, Nanos, Stage, Target};

const MOST_LINES: usize = 8;

/// A line for each fault. `journal` is that of a run with just these.
pub(crate) fn faults(faults: &[Fault], journal: &[JournalEntry]) -> Vec<String> {
    let mut lines = Vec::from_iter(faults.iter().take(MOST_LINES).map(|one| fault(one, journal)));
    if faults.len() > MOST_LINES {
        lines.push(format!("and {} more", faults.len() - MOST_LINES));
    }
    lines
}

fn fault(&Fault { target, nanos }: &Fault, journal: &[JournalEntry]) -> String {
    let (rank, call, by) = (target.rank, call(target, journal), time(nanos.abs().round() as Nanos));
    let (late, longer) = if nanos < 0.0 { ("early", "less") } else { ("late", "longer") };
    match target.stage {
        Stage::Request(_) => format!("rank {rank}'s {call} arrives {by} {late}"),
        Stage::Answer(_) => format!("the answer to rank {rank}'s {call} arrives {by} {late}"),
        Stage::Conclusion => format!("the end of rank {rank}'s {call} arrives {by} {late}"),
        Stage::Cost => format!("rank {rank}'s {call} takes {by} {longer}"),
        Stage::Leaving => format!("the news of rank {rank}'s return reaches a table {by} {late}"),
        Stage::Crash => format!("rank {rank} crashes {by} into its life {}", target.number),
    }
}

/// `add at train.rs:31`, and in a loop which of that line's calls it is.
fn call(target: Target, journal: &[JournalEntry]) -> String {
    let own = || journal.iter().filter(|entry| entry.rank == target.rank);
    let Some(JournalEntry { call, .. }) = own().find(|entry| entry.number == target.number) else {
        return "call".to_owned();
    };
    let alike = own().filter(|entry| entry.call.site == call.site && entry.call.verb == call.verb);
    let earlier = alike.take_while(|entry| entry.number < target.number).count();
    let name = call.name().map(|name| format!(" {name:?}")).unwrap_or_default();
    let which = if earlier > 0 { format!(" (after {earlier} from there)") } else { String::new() };
    format!("{}{name} at {}{which}", call.verb.name(), call.site)
}
