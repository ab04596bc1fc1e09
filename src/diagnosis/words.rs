//! Times, counts, names and lists of ranks as a message gives them. A list is kept to a screen, however
//! many workers there are.

use rustc_hash::FxHashMap;

use crate::protocol::ranks;
use crate::settings::Nanos;

/// A time to three decimals, in a unit that suits it: `12.5 ms`.
pub(crate) fn time(nanos: Nanos) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let (size, unit) = units.into_iter().find(|unit| nanos as f64 >= unit.0).unwrap_or((1.0, "ns"));
    format!("{} {unit}", (nanos as f64 / size * 1e3).round() / 1e3)
}

/// `no collectives`, `1 collective`, `6 collectives`.
pub(crate) fn count(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        0 => format!("no {noun}s"),
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// The first ten names, in quotes.
pub(crate) fn names(mut names: impl Iterator<Item: std::fmt::Debug>) -> String {
    let listed: Vec<_> = names.by_ref().take(10).map(|name| format!("{name:?}")).collect();
    let more = if names.next().is_some() { " and more" } else { "" };
    if listed.is_empty() { "none".to_owned() } else { listed.join(", ") + more }
}

/// Lines that differ only in their arguments, before the rest are summed up in one.
const MOST_ALIKE: usize = 4;
const MOST_LINES: usize = 14;

/// A verb for one rank and for several.
type Agreeing = [&'static str; 2];

/// Lines of the form `ranks 1-7  wait in ...`. Add ranks in rising order.
#[derive(Default)]
pub(super) struct Listing {
    families: Vec<Family>,
    by_name: FxHashMap<String, usize>,
}

/// Lines about the same place in the trainer.
struct Family {
    verb: Agreeing,
    name: String,
    lines: Vec<(Vec<usize>, String)>,
    others: Vec<usize>,
}

impl Listing {
    pub fn add(&mut self, rank: usize, verb: Agreeing, family: &str, text: String) {
        let index = *self.by_name.entry(family.to_owned()).or_insert_with_key(|name| {
            let name = name.clone();
            self.families.push(Family { verb, name, lines: Vec::new(), others: Vec::new() });
            self.families.len() - 1
        });
        let Family { lines, others, .. } = &mut self.families[index];
        let ranks = match lines.iter().position(|line| line.1 == text) {
            Some(line) => &mut lines[line].0,
            None if lines.len() < MOST_ALIKE => return lines.push((vec![rank], text)),
            None => others,
        };
        if ranks.last() != Some(&rank) {
            ranks.push(rank);
        }
    }

    /// What each rank has, where all should have the same. `others` sums up the rest of a long list.
    pub fn of_values(others: &str, values: impl IntoIterator<Item = (usize, String)>) -> String {
        let mut listing = Listing::default();
        for (rank, value) in values {
            listing.add(rank, ["has", "have"], others, value);
        }
        listing.render()
    }

    /// The lines, each after a line break.
    pub fn render(self) -> String {
        let mut rows = Vec::new();
        for Family { verb, name, mut lines, others } in self.families {
            if !others.is_empty() {
                let differ = if others.len() == 1 { "differs" } else { "differ" };
                lines.push((others, format!("{name}, and {differ} in the details")));
            }
            let row = |(who, text): (Vec<usize>, String)| {
                (ranks(&who), format!("{} {text}", verb[usize::from(who.len() > 1)]))
            };
            rows.extend(lines.into_iter().map(row));
        }
        if rows.len() > MOST_LINES {
            // The last lines stay: they tell of the workers that have returned or not come.
            let cut = MOST_LINES - 3..rows.len() - 2;
            let note = ("...".to_owned(), format!("and {} more lines", cut.len()));
            rows.splice(cut, [note]);
        }
        let width = rows.iter().map(|row| row.0.len()).max().unwrap_or(0);
        rows.iter().map(|(who, what)| format!("\n  {who:width$}  {what}")).collect()
    }
}
