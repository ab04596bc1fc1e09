//! Choosing one decimal mark for a table, from all the numbers that are used.

use trainyard::Result;

use super::notes::{Tally, quoted, refuse};
use super::number::{Decimal, Mark, Number};

/// Counts of the numbers that have a point or a comma. Both arrays are indexed by `Decimal`.
#[derive(Default)]
pub struct Marks {
    shown: [Tally; 2],
    ambiguous: [Tally; 2],
}

impl Marks {
    #[inline(always)]
    pub fn add(&mut self, line: u64, cell: &str, number: Number) {
        match number.mark {
            Mark::Absent => {}
            Mark::Shown(mark) => self.shown[mark as usize].add(line, cell),
            Mark::Ambiguous(mark) => self.ambiguous[mark as usize].add(line, cell),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for mark in 0..2 {
            self.shown[mark].merge(&other.shown[mark]);
            self.ambiguous[mark].merge(&other.ambiguous[mark]);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.shown.iter().chain(&self.ambiguous).all(|tally| tally.count == 0)
    }

    /// Whether the value of any number depends on the decimal mark.
    pub fn has_ambiguous(&self) -> bool {
        self.ambiguous.iter().any(|tally| tally.count > 0)
    }

    /// The file's decimal mark, or None if nothing gives, shows or needs one. `given` is the value
    /// of `--decimal`, and `trained` the mark of the training file if this is another file.
    pub fn choose(
        &self,
        given: Option<Decimal>,
        trained: Option<Decimal>,
        delimiter: u8,
        notes: &mut Vec<String>,
    ) -> Result<Option<Decimal>> {
        let shown = self.shown_mark(given)?;
        if given.is_some() || !self.has_ambiguous() {
            return Ok(given.or(shown));
        }
        let [points, commas] = &self.ambiguous;
        let example = if commas.count > 0 { commas } else { points };
        let unclear = |reason: &str| {
            let cell = quoted(&example.text);
            refuse(
                example.line,
                format!(
                    "{cell} could have a decimal mark or set thousands apart{reason}; say which mark is decimal with --decimal point or --decimal comma"
                ),
            )
        };
        let decimal = match (shown, trained) {
            (Some(shown), Some(trained)) if shown != trained => {
                let Tally { line, text, .. } = &self.shown[shown as usize];
                let (cell, shown, trained) = (quoted(text), shown.name(), trained.name());
                return unclear(&format!(
                    ": training had a decimal {trained}, but {cell} on line {line} implies a decimal {shown}"
                ));
            }
            (Some(decimal), _) | (_, Some(decimal)) => decimal,
            // Semicolons are the usual delimiter wherever the decimal mark is a comma.
            _ if commas.count > 0 || delimiter == b';' => return unclear(""),
            _ => {
                notes.extend(points.note(
                    "numbers read with a decimal point, though it could set thousands apart (see --decimal)",
                ));
                Decimal::Point
            }
        };
        notes.extend(self.ambiguous[decimal.other() as usize].note(&format!(
            "numbers whose {} is read as setting thousands apart, since the decimal mark is a {} (see --decimal)",
            decimal.other().name(),
            decimal.name()
        )));
        Ok(Some(decimal))
    }

    /// The mark that the numbers show. Fails if they contradict each other or `given`.
    fn shown_mark(&self, given: Option<Decimal>) -> Result<Option<Decimal>> {
        let [points, commas] = &self.shown;
        let commoner = if commas.count > points.count { Decimal::Comma } else { Decimal::Point };
        let decimal = given.unwrap_or(commoner);
        let [right, wrong] = [decimal, decimal.other()].map(|mark| &self.shown[mark as usize]);
        if wrong.count == 0 {
            return Ok((right.count > 0).then_some(decimal));
        }
        let witness = match given {
            Some(_) => "--decimal says".to_owned(),
            None => format!("{} on line {} implies", quoted(&right.text), right.line),
        };
        refuse(
            wrong.line,
            format!(
                "{} implies a decimal {}, but {witness} a decimal {}; write all numbers in one way, or train with --text or --ignore for its column",
                quoted(&wrong.text),
                decimal.other().name(),
                decimal.name()
            ),
        )
    }
}
