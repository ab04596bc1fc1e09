//! Lists of ranks and what each does, kept to a screen however many workers there are.

use rustc_hash::FxHashMap;

const MOST_RANGES: usize = 4;
/// Lines that differ only in their arguments, before the rest are summed up in one.
const MOST_ALIKE: usize = 4;
const MOST_LINES: usize = 14;

/// `rank 3`, `ranks 0-2, 5` or `ranks 0, 2, 4, 6 and 46 more`, of ranks in rising order.
pub(super) fn ranks(ranks: &[usize]) -> String {
    let ranges: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).take(MOST_RANGES).collect();
    let spelled = ranges.iter().map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let list = spelled.collect::<Vec<_>>().join(", ");
    match ranks.len() - ranges.iter().map(|range| range.len()).sum::<usize>() {
        0 => format!("{noun} {list}"),
        more => format!("{noun} {list} and {more} more"),
    }
}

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
    pub fn add(&mut self, rank: usize, verb: Agreeing, family: String, text: String) {
        let index = *self.by_name.entry(family).or_insert_with_key(|name| {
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

#[cfg(test)]
mod tests {
    use super::ranks;

    #[test]
    fn ranks_are_grouped_and_cut() {
        assert_eq!(ranks(&[3]), "rank 3");
        assert_eq!(ranks(&[0, 1, 2, 5]), "ranks 0-2, 5");
        let even: Vec<_> = (0..100).step_by(2).collect();
        assert_eq!(ranks(&even), "ranks 0, 2, 4, 6 and 46 more");
    }
}
