//! Parsing a number with either decimal mark, and choosing one mark from all the numbers of a table.

use std::fmt;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::notes::{Notes, Tally, quoted};

/// Larger numbers would overflow a sum of squares.
const LARGEST: f64 = 1e100;
/// What sets thousands apart whichever the decimal mark is.
const THOUSANDS_SEPARATORS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decimal {
    #[default]
    Point,
    Comma,
}

impl Decimal {
    pub fn other(self) -> Self {
        if self == Self::Point { Self::Comma } else { Self::Point }
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::Point { "point" } else { "comma" })
    }
}

/// A number as it is spelt, parsed before its file's decimal mark is known.
#[derive(Clone, Copy)]
pub struct Numeral {
    value: f64,
    /// The decimal mark under which it has that value, or None if it has no point or comma. `0.5`
    /// and `1,234,567` both imply a point.
    pub mark: Option<Decimal>,
    /// Whether that mark could also set thousands apart, as in `1.234`.
    pub is_ambiguous: bool,
}

impl Numeral {
    #[inline(always)]
    pub fn parse(cell: &str) -> Option<Self> {
        // Pixels and flags make the most cells for a file's size, so they get the shortest path.
        if let [digit @ b'0'..=b'9'] = cell.as_bytes() {
            return Some(Self { value: (digit - b'0').into(), mark: None, is_ambiguous: false });
        }
        let digits = cell.strip_prefix(['+', '-', '−']).unwrap_or(cell);
        if !digits.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '.' | ',')) {
            return None;
        }
        let (size, decimal) = (digits.parse().ok().map(|size| (size, Decimal::Point)))
            .or_else(|| Some((parse_separated(digits, ',', '.')?, Decimal::Comma)))
            .or_else(|| Some((parse_separated(digits, '.', ',')?, Decimal::Point)))?;
        let is_ambiguous = matches!(digits.as_bytes(), [b'1'..=b'9', lead @ .., b'.' | b',', a, b, c]
            if lead.len() < 3 && lead.iter().chain([a, b, c]).all(u8::is_ascii_digit));
        let mark = digits.bytes().any(|byte| matches!(byte, b'.' | b',')).then_some(decimal);
        let value = if cell.starts_with(['-', '−']) { -size } else { size };
        (size <= LARGEST).then_some(Self { value, mark, is_ambiguous })
    }

    /// The value, where `decimal` is used only to resolve an ambiguous mark.
    #[inline(always)]
    pub fn value(self, decimal: Decimal) -> f64 {
        let is_thousands = self.is_ambiguous && self.mark != Some(decimal);
        if is_thousands { (self.value * 1000.0).round() } else { self.value }
    }
}

/// Parses an unsigned number whose thousands may be set apart, by one kind of separator.
fn parse_separated(cell: &str, decimal_mark: char, other_mark: char) -> Option<f64> {
    let is_separator = |c: &char| *c == other_mark || THOUSANDS_SEPARATORS.contains(c);
    let (whole, fraction) = cell.split_once(decimal_mark).unwrap_or((cell, ""));
    let Some(separator) = whole.chars().find(is_separator) else {
        return cell.replace(decimal_mark, ".").parse().ok();
    };
    let fits = |(at, group): (usize, &str)| {
        let leads = (1..=3).contains(&group.len()) && !group.starts_with('0');
        group.bytes().all(|b| b.is_ascii_digit()) && if at == 0 { leads } else { group.len() == 3 }
    };
    whole.split(separator).enumerate().all(fits).then_some(())?;
    format!("{}.{fraction}", whole.replace(separator, "")).parse().ok()
}

/// Whether a cell is a number under either decimal mark.
pub fn is_number(cell: &str) -> bool {
    Numeral::parse(cell).is_some()
}

/// The cell's value, if it is a number under this decimal mark.
pub fn parse_as(cell: &str, decimal: Decimal) -> Option<f64> {
    let number = Numeral::parse(cell)?;
    (number.is_ambiguous || number.mark != Some(decimal.other())).then(|| number.value(decimal))
}

/// The currency or unit of an amount such as `$5` or `72 kg`. The month of a date is no unit.
pub fn unit(cell: &str) -> Option<&str> {
    const MONTHS: &str =
        "january february march april may june july august september october november december";
    let unprefixed = cell.trim_start_matches(['$', '€', '£', '¥', '(', '-', ' ']);
    let digits = unprefixed.trim_end_matches(|c: char| !c.is_ascii_digit());
    let affixes = [&unprefixed[digits.len()..], &cell[..cell.len() - unprefixed.len()]];
    let mut words = affixes.iter().flat_map(|text| text.rsplit([' ', '-', '/', '.', '(', ')']));
    let unit = words.find(|word| !word.is_empty())?;
    let is_month = |month: &str| unit.len() >= 3 && month.starts_with(&unit.to_lowercase());
    (is_number(digits) && !MONTHS.split(' ').any(is_month)).then_some(unit)
}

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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn readings(cell: &str) -> [Option<f64>; 2] {
        [Decimal::Point, Decimal::Comma].map(|decimal| parse_as(cell, decimal))
    }

    proptest! {
        #[test]
        fn numbers_have_the_bits_that_the_standard_parser_gives(
            text in "[-+]?[0-9]{0,12}\\.?[0-9]{0,9}(e-?[0-9])?"
        ) {
            let expected = text.parse().ok().map(f64::to_bits);
            prop_assert_eq!(parse_as(&text, Decimal::Point).map(f64::to_bits), expected);
            let with_comma = parse_as(&text.replace('.', ","), Decimal::Comma);
            prop_assert_eq!(with_comma.map(f64::to_bits), expected);
        }

        #[test]
        fn an_ambiguous_number_has_both_its_values(text in "[-+]?[1-9][0-9]{0,2}\\.[0-9]{3}") {
            prop_assert_eq!(readings(&text), [text.parse().ok(), text.replace('.', "").parse().ok()]);
        }
    }

    #[test]
    fn thousands_are_set_apart_only_in_threes() {
        assert_eq!(readings("1,234"), [Some(1234.0), Some(1.234)]);
        assert_eq!(readings("−1.234,5"), [None, Some(-1234.5)]);
        assert_eq!(readings("12 345.5"), [Some(12345.5), None]);
        assert_eq!(readings("0,123"), [None, Some(0.123)]);
        assert_eq!(readings("1.2.2024"), [None, None]);
    }
}
