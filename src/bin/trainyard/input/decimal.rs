//! Choosing one decimal mark for a table, from all the numbers that are used.

use anyhow::{Result, bail, ensure};

use super::notes::{Notes, Tally, quoted};
use super::number::{Decimal, Numeral};

/// So many numbers beside whole ones cast doubt on a mark that other columns show.
const DOUBTFUL_NUMBERS: usize = 5;
const UNCLEAR: &str = "could have a decimal mark or set thousands apart";
const ADVICE: &str = "say which mark is decimal with --decimal point or --decimal comma";

/// Counts of the numbers that have a point or a comma. The arrays are indexed by `Decimal`.
#[derive(Clone, Default)]
pub struct Marks {
    shown: [Tally; 2],
    ambiguous: [Tally; 2],
    /// Whether there is a number without a mark that is too large to pass for a rounded fraction.
    pub has_whole_numbers: bool,
    /// The ambiguous numbers of columns that also have such whole numbers, but none that shows a
    /// mark. That is how `950` and `1.059` look in a column whose thousands are set apart.
    beside_whole_numbers: [Tally; 2],
}

impl Marks {
    #[inline(always)]
    pub fn add(&mut self, line: u64, cell: &str, number: Numeral) {
        match number.mark {
            None => self.has_whole_numbers |= number.value(Decimal::Point).abs() >= 10.0,
            Some(mark) if number.is_ambiguous => self.ambiguous[mark as usize].add(line, cell),
            Some(mark) => self.shown[mark as usize].add(line, cell),
        }
    }

    /// Takes in the counts of one column.
    pub fn merge(&mut self, column: &Self) {
        for mark in 0..2 {
            if column.has_whole_numbers && column.shown[mark].count == 0 {
                self.beside_whole_numbers[mark].merge(&column.ambiguous[mark]);
            }
            self.shown[mark].merge(&column.shown[mark]);
            self.ambiguous[mark].merge(&column.ambiguous[mark]);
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
        notes: &mut Notes,
    ) -> Result<Option<Decimal>> {
        let shown = self.shown_mark(given)?;
        if given.is_some() || !self.has_ambiguous() {
            return Ok(given.or(shown));
        }
        let [points, commas] = &self.ambiguous;
        let example = if commas.count > 0 { commas } else { points };
        let decimal = shown.or(trained).unwrap_or_default();
        let other = decimal.other();
        if trained == Some(other) {
            let witness = &self.shown[decimal as usize];
            bail!(
                "{example} {UNCLEAR}: training had a decimal {other}, but {witness} implies a decimal {decimal}; {ADVICE}"
            );
        } else if shown.or(trained).is_none() {
            // Semicolons are the usual delimiter wherever the decimal mark is a comma.
            ensure!(commas.count == 0 && delimiter != b';', "{example} {UNCLEAR}; {ADVICE}");
            let what = "numbers read with a decimal point, though it could set thousands apart (see --decimal)";
            notes.tally(what).merge(points);
        }
        let doubtful = &self.beside_whole_numbers[decimal as usize];
        if trained.is_none() && doubtful.count >= shown.map_or(1, |_| DOUBTFUL_NUMBERS) {
            let fix = shown.map_or("give --decimal comma", |_| "take the marks out of its column");
            bail!(
                "{doubtful} stands among whole numbers, so its {decimal} could set thousands apart; if it does, {fix}, and if not, give --decimal {decimal}"
            );
        }
        let thousands = &self.ambiguous[other as usize];
        if thousands.count > 0 {
            let what = format!(
                "numbers whose {other} is read as setting thousands apart, since the decimal mark is a {decimal} (see --decimal)"
            );
            notes.tally(&what).merge(thousands);
        }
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
        let other = decimal.other();
        bail!(
            "{wrong} implies a decimal {other}, but {witness} a decimal {decimal}; write all numbers in one way, or train with --text or --ignore for its column"
        )
    }
}
