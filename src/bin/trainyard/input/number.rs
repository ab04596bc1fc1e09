//! Parsing a number, with either decimal mark and with or without thousands separators.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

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

    pub fn name(self) -> &'static str {
        if self == Self::Point { "point" } else { "comma" }
    }
}

/// What a number's spelling says about the decimal mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// It has neither a point nor a comma.
    Absent,
    /// It is a number only under this decimal mark, as `0.5` and `1,234,567` are under a point.
    Shown(Decimal),
    /// It has this mark once, where that could also set thousands apart, as in `1.234`.
    Ambiguous(Decimal),
}

/// A number, parsed before its file's decimal mark is known.
#[derive(Clone, Copy)]
pub struct Number {
    /// If the mark is ambiguous, this takes it for a decimal mark.
    value: f64,
    pub mark: Mark,
}

impl Number {
    #[inline(always)]
    pub fn parse(cell: &str) -> Option<Self> {
        // Pixels and flags make the most cells for a file's size, so they get the shortest path.
        if let [digit @ b'0'..=b'9'] = cell.as_bytes() {
            return Some(Self { value: (digit - b'0').into(), mark: Mark::Absent });
        }
        match Self::parse_prefix(cell.as_bytes()) {
            Some((number, [])) => Some(number),
            _ => Self::parse_slowly(cell),
        }
    }

    /// The value, where `decimal` is used only to resolve an ambiguous mark.
    #[inline(always)]
    pub fn value(self, decimal: Decimal) -> f64 {
        match self.mark {
            Mark::Ambiguous(mark) if mark != decimal => (self.value * 1000.0).round(),
            _ => self.value,
        }
    }

    /// Parses the start of `text` if that is up to 15 digits with at most a minus and one mark, and
    /// returns the text after it too. So few digits and their power of ten are exact in `f64`, so
    /// one division rounds correctly.
    #[inline(always)]
    pub fn parse_prefix(text: &[u8]) -> Option<(Self, &[u8])> {
        const TENS: [f64; 16] =
            [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
        // Signs come at random, so arithmetic is quicker than a branch.
        let minus = usize::from(text.first() == Some(&b'-'));
        let (sign, text) = ([1.0, -1.0][minus], &text[minus..]);
        let (whole, rest) = leading_digits(text, 0);
        let digits = text.len() - rest.len();
        let (decimal, fraction) = match rest {
            [b'.', fraction @ ..] => (Decimal::Point, fraction),
            [b',', fraction @ ..] => (Decimal::Comma, fraction),
            _ => {
                let number = Self { value: sign * whole as f64, mark: Mark::Absent };
                return (1..TENS.len()).contains(&digits).then_some((number, rest));
            }
        };
        let (all, rest) = leading_digits(fraction, whole);
        let places = fraction.len() - rest.len();
        let is_ambiguous = places == 3 && (1..=3).contains(&digits) && text[0] != b'0';
        let mark = if is_ambiguous { Mark::Ambiguous(decimal) } else { Mark::Shown(decimal) };
        (1..TENS.len())
            .contains(&(digits + places))
            .then(|| (Self { value: sign * all as f64 / TENS[places], mark }, rest))
    }

    /// Parses what `parse_prefix` cannot: other signs, exponents, many digits and separators.
    /// Apart from the sign, none of these can be ambiguous.
    fn parse_slowly(cell: &str) -> Option<Self> {
        let unsigned = cell.strip_prefix(['+', '-', '−']).unwrap_or(cell);
        if !unsigned.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '.' | ',')) {
            return None;
        } else if unsigned.len() < cell.len() {
            let sign = if cell.starts_with('+') { 1.0 } else { -1.0 };
            return Self::parse(unsigned).map(|n| Self { value: sign * n.value, ..n });
        }
        let (value, decimal) = (cell.parse().ok().map(|value| (value, Decimal::Point)))
            .or_else(|| Some((parse_separated(cell, '.', ',')?, Decimal::Point)))
            .or_else(|| Some((parse_separated(cell, ',', '.')?, Decimal::Comma)))?;
        let mark = if cell.contains(['.', ',']) { Mark::Shown(decimal) } else { Mark::Absent };
        (value <= LARGEST).then_some(Self { value, mark })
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
    Number::parse(cell).is_some()
}

/// The cell's value, if it is a number under this decimal mark.
pub fn parse_as(cell: &str, decimal: Decimal) -> Option<f64> {
    let number = Number::parse(cell).filter(|n| n.mark != Mark::Shown(decimal.other()))?;
    Some(number.value(decimal))
}

/// `value` with the digits that `text` starts with appended, and the text after them. It may wrap.
#[inline(always)]
pub fn leading_digits(mut text: &[u8], mut value: i64) -> (i64, &[u8]) {
    while let [digit @ b'0'..=b'9', rest @ ..] = text {
        (value, text) = (value.wrapping_mul(10).wrapping_add((digit - b'0').into()), rest);
    }
    (value, text)
}

/// The currency or unit of an amount such as `$5` or `72 kg`. The month of a date is no unit.
pub fn unit(cell: &str) -> Option<&str> {
    const MONTHS: &str =
        "january february march april may june july august september october november december";
    let unprefixed = cell.trim_start_matches(['$', '€', '£', '¥', '(', '-', ' ']);
    let digits = unprefixed.trim_end_matches(|c: char| !c.is_ascii_digit());
    let (prefix, suffix) = (&cell[..cell.len() - unprefixed.len()], &unprefixed[digits.len()..]);
    let mut words =
        [suffix, prefix].into_iter().flat_map(|text| text.rsplit([' ', '-', '/', '.', '(', ')']));
    let unit = words.find(|word| !word.is_empty())?;
    let is_month = |month: &str| unit.len() >= 3 && month.starts_with(&unit.to_lowercase());
    (is_number(digits) && !MONTHS.split(' ').any(is_month)).then_some(unit)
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
