//! The wording of what a search has found: two runs that should be the same, or the faults that a failure needs.

use super::data::{CallInfo, Difference};
use super::words::time;
use crate::error::{Error, ErrorKind, Result};
use crate::observe::{JournalEntry, Point, Series};
use crate::protocol::TableValues;
use crate::settings::{Crash, Fault, Nanos, Recovery, Stage, TableSpec, Target};

/// Characters shown before and after the place where two texts part.
const CONTEXT: usize = 40;
const UNSEEDED: &str = "The usual causes are an unseeded random generator, the order of a HashMap or a \
                        HashSet, and the wall clock.";

/// The cause is often a later symptom, whose own advice misleads, so the crash is named first.
pub(crate) fn after_crash(
    crash: &Crash,
    call: Option<CallInfo>,
    recovery: Recovery,
    error: Error,
) -> Error {
    const STATE: &str = "state that outlasts a round and is not in the checkpoint (an optimiser's, a \
                         counter, a random generator)";
    let (follows, causes) = match recovery {
        Recovery::Replay => {
            ("and restarts", format!("{STATE}, and for calls between a checkpoint and the end of its round"))
        }
        Recovery::Restart => ("and the job restarts", format!("{STATE}, and for a seed that is drawn at launch")),
        Recovery::Regroup => (
            "and the others go on",
            "a call whose WorkerLost is not handled, and for a step that is not made again after one".to_owned(),
        ),
    };
    let rank = crash.rank;
    let place = match (crash.call(), &call) {
        (Some((_, true)), Some(call)) => format!("after {call}"),
        (_, Some(call)) => format!("before {call}"),
        (_, None) => "at the trainer's return".to_owned(),
    };
    let error = error.diagnosed(|diagnosis| diagnosis.crash = Some((crash.clone(), call)));
    error.reworded(|cause| {
        format!(
            "the trainer passes without a crash, but not when rank {rank} crashes {follows}:\n\
             {cause}\n\
             Since it takes a crash, look first for {causes}.\n\
             The crash comes {place}. To run it again with this crash, add .crash({crash:?}) to the cluster."
        )
    })
}

/// Why two runs are compared.
#[derive(Clone, Copy)]
pub(crate) enum Comparison {
    /// The second has a crash.
    WithCrash,
    /// Neither has, in a search for crashes.
    Repeated,
    /// For `check_determinism`.
    SameSeed,
}

/// `texts` show `what` in the two runs.
pub(crate) fn runs_differ(how: Comparison, what: String, texts: [String; 2]) -> Error {
    let same = texts[0].chars().zip(texts[1].chars()).take_while(|(a, b)| a == b).count();
    let [before, after] = texts.each_ref().map(|text| {
        let skipped = same.saturating_sub(CONTEXT);
        let mut rest = text.chars().skip(skipped);
        let shown: String = rest.by_ref().take(2 * CONTEXT).collect();
        let dots = |is_cut| if is_cut { "..." } else { "" };
        format!("{}{shown}{}", dots(skipped > 0), dots(rest.next().is_some()))
    });
    let message = match how {
        Comparison::WithCrash => {
            format!("the crash changes {what}\n  without it  {before}\n  with it     {after}")
        }
        Comparison::SameSeed => format!(
            "two runs with the same seed differ, first in {what}\n  \
             one        {before}\n  the other  {after}\n{UNSEEDED}"
        ),
        Comparison::Repeated => format!(
            "the trainer is not deterministic: two runs without a crash differ in {what}\n  \
             one        {before}\n  the other  {after}\n\
             So no crash can be tested yet. {UNSEEDED} check_determinism finds the first call that differs."
        ),
    };
    let difference = Some(Difference { place: what, values: texts });
    Error::new(ErrorKind::Diverged, message)
        .diagnosed(|diagnosis| diagnosis.difference = difference)
}

pub(crate) fn compare_tables(
    how: Comparison,
    expected: &[TableValues],
    found: &[TableValues],
) -> Result<()> {
    if !expected.iter().map(|table| &table.spec).eq(found.iter().map(|table| &table.spec)) {
        let entry = |TableValues { spec, .. }: &_| format!("{:?} ({spec}) ", spec.name);
        let lists = [expected, found].map(|tables| tables.iter().map(entry).collect());
        return Err(runs_differ(how, "which tables there are".into(), lists));
    }
    for (expected, found) in expected.iter().zip(found) {
        let (TableSpec { name, columns, .. }, [(keys, before), (other_keys, after)]) =
            (&expected.spec, [expected, found].map(TableValues::sorted));
        if keys != other_keys {
            let lists = [keys, other_keys].map(|keys| format!("{keys:?}"));
            return Err(runs_differ(how, format!("the keys of table {name:?}"), lists));
        }
        if let Some(index) = before.first_difference(&after) {
            let (row, column) = (index / columns, index % columns);
            let id = keys.get(row).map_or(row as u64, |key| *key);
            let values = [before, after].map(|values| values.cell_text(index));
            let what = format!("element [{id}, {column}] of table {name:?}");
            return Err(runs_differ(how, what, values));
        }
    }
    Ok(())
}

pub(crate) fn compare_series(first: &Series, second: &Series) -> Result<()> {
    // All NaNs print alike, and so count as one value.
    fn points(series: &Series) -> impl Iterator<Item = String> {
        let points = series.iter().flat_map(|(name, all)| all.iter().map(move |one| (name, one)));
        let texts = points.map(|(name, Point { rank, step, value, .. })| {
            format!("{value:?} for step {step} of {name:?}, on rank {rank}")
        });
        texts.chain(["no further point".to_owned()])
    }
    match points(first).zip(points(second)).find(|(a, b)| a != b) {
        Some(texts) => {
            Err(runs_differ(Comparison::SameSeed, "what they record".into(), texts.into()))
        }
        None => Ok(()),
    }
}

/// The first calls in which two runs differ. At least one run has made its call.
pub(crate) fn calls_differ(entries: [Option<&JournalEntry>; 2]) -> Error {
    let [one, other] = entries.map(|entry| match entry {
        Some(JournalEntry { rank, at, call, .. }) => {
            format!("rank {rank} calls {call}, at {}", time(*at))
        }
        None => "there is no further call".to_owned(),
    });
    let difference = match entries {
        [Some(a), Some(b)] if a.is_like(b) => {
            format!("in data\n  {one}, with other values each time")
        }
        _ => format!("in order\n  in one run   {one}\n  in the other {other}"),
    };
    let some_rank = entries.iter().flatten().map(|entry| entry.rank).next().unwrap_or(0);
    let disputed = entries.map(|entry| match entry {
        Some(entry) => (entry.rank, Some(CallInfo::new(&entry.call, None))),
        None => (some_rank, None),
    });
    let message = format!("two runs with the same seed differ, first {difference}\n{UNSEEDED}");
    Error::new(ErrorKind::Diverged, message).diagnosed(|own| own.disputed = disputed.into())
}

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
