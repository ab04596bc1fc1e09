//! Choosing one decimal mark for a table, from all the numbers that are used.

use trainyard::Result;

use super::notes::{Tally, quoted, refuse};
use super::number::{Decimal, Mark, Number};

/// Counts of the numbers that have a point or a comma. Both arrays are indexed by `Decimal`.
#[derive(Default)]
pub struct Marks {
    shown: [Tally; 2],
    ambiguous: [Tally; 2],
    /// Whether there is a number without a mark that is too large to pass for a rounded fraction.
    pub has_whole_numbers: bool,
    /// The ambiguous numbers of columns that also have such whole numbers, but none that shows a
    /// mark. That is how `950` and `1.059` look in a column whose thousands are set apart.
    beside_whole_numbers: [Tally; 2],
}

/// So many numbers beside whole ones cast doubt on a mark that other columns show.
const DOUBTFUL_NUMBERS: usize = 5;

impl Marks {
    #[inline(always)]
    pub fn add(&mut self, line: u64, cell: &str, number: Number) {
        match number.mark {
            Mark::Absent => self.has_whole_numbers |= number.value(Decimal::Point).abs() >= 10.0,
            Mark::Shown(mark) => self.shown[mark as usize].add(line, cell),
            Mark::Ambiguous(mark) => self.ambiguous[mark as usize].add(line, cell),
        }
    }

    /// Takes in the counts of one column.
    pub fn merge(&mut self, other: &Self) {
        for mark in 0..2 {
            if other.has_whole_numbers && other.shown[mark].count == 0 {
                self.beside_whole_numbers[mark].merge(&other.ambiguous[mark]);
            }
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
        let Tally { count, line, text } = &self.beside_whole_numbers[decimal as usize];
        if trained.is_none() && *count >= if shown.is_some() { DOUBTFUL_NUMBERS } else { 1 } {
            let cure = match shown {
                Some(_) => "take the marks out of its column",
                None => "give --decimal comma",
            };
            return refuse(
                *line,
                format!(
                    "{} stands among whole numbers, so its {1} could set thousands apart; if it does, {cure}, and if not, give --decimal {1}",
                    quoted(text),
                    decimal.name()
                ),
            );
        }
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
