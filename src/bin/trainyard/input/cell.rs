//! What one cell holds: a number, a word or nothing.

use super::args::Decimal;

/// Larger numbers would overflow a sum of squares.
const LARGEST: f64 = 1e100;
/// What sets thousands apart whichever the decimal mark is.
const GROUP_MARKS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

/// Whether a cell says that it has no value.
#[inline]
pub fn is_missing(cell: &str, also: &[String]) -> bool {
    matches!(cell, "" | "?" | "NA" | "na" | "N/A" | "n/a" | "#N/A" | "<NA>" | "\\N")
        || matches!(cell, "NaN" | "nan" | "NAN" | "NULL" | "null")
        || also.iter().any(|marker| marker == cell)
}

/// Whether a cell marks a gap among numbers, though among words it could be a category.
pub fn is_gap(cell: &str) -> bool {
    matches!(cell, "-" | "--" | "–" | "—" | "." | "None" | "none" | "Null")
}

/// The cell as a number. Thousands may be set apart only if the decimal mark is known.
#[inline(always)]
pub fn number(cell: &str, decimal: Option<Decimal>) -> Option<f64> {
    // Pixels and flags make the most cells for a file's size, so they get the shortest path.
    if let [digit @ b'0'..=b'9'] = cell.as_bytes() {
        return Some((digit - b'0').into());
    }
    let mark = if decimal == Some(Decimal::Comma) { b',' } else { b'.' };
    match leading_number(cell.as_bytes(), mark) {
        Some((number, [])) => Some(number),
        _ => any_number(cell, decimal),
    }
}

/// The cell as a number, unless `missing` lists it.
#[inline(always)]
pub fn value(cell: &str, decimal: Option<Decimal>, missing: &[String]) -> Option<f64> {
    number(cell, decimal).filter(|_| !missing.iter().any(|marker| marker == cell))
}

/// The number that `text` starts with, if it is written in the usual way, and the text after it.
/// Up to 15 digits and their power of ten are exact, so one division rounds correctly.
#[inline(always)]
pub fn leading_number(text: &[u8], mark: u8) -> Option<(f64, &[u8])> {
    const TENS: [f64; 16] =
        [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
    // Signs come at random, so arithmetic is quicker than a branch.
    let minus = usize::from(text.first() == Some(&b'-'));
    let (sign, text) = ([1.0, -1.0][minus], &text[minus..]);
    let (whole, rest) = leading_digits(text, 0);
    let digits = text.len() - rest.len();
    let Some(fraction) = rest.strip_prefix(&[mark]) else {
        return (1..TENS.len()).contains(&digits).then_some((sign * whole as f64, rest));
    };
    let (all, rest) = leading_digits(fraction, whole);
    let places = fraction.len() - rest.len();
    (1..TENS.len()).contains(&(digits + places)).then(|| (sign * all as f64 / TENS[places], rest))
}

/// `value` with the digits that `text` starts with appended, and the text after them. It may wrap.
#[inline(always)]
pub fn leading_digits(mut text: &[u8], mut value: i64) -> (i64, &[u8]) {
    while let [digit @ b'0'..=b'9', rest @ ..] = text {
        (value, text) = (value.wrapping_mul(10).wrapping_add((digit - b'0').into()), rest);
    }
    (value, text)
}

fn any_number(cell: &str, decimal: Option<Decimal>) -> Option<f64> {
    if !cell.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '+' | '-' | '−' | '.' | ','))
    {
        return None;
    }
    let parse = |text: &str| text.parse().ok().filter(|x: &f64| x.abs() <= LARGEST);
    let (mark, other) = if decimal == Some(Decimal::Comma) { (',', '.') } else { ('.', ',') };
    if let Some(number) = parse(cell).filter(|_| mark == '.') {
        return Some(number);
    }
    let sign = if cell.starts_with(['-', '−']) { "-" } else { "" };
    let unsigned = cell.strip_prefix(['+', '-', '−']).unwrap_or(cell);
    let (whole, fraction) = unsigned.split_once(mark).unwrap_or((unsigned, ""));
    let is_group_mark = |c| GROUP_MARKS.contains(&c) || (c == other && decimal.is_some());
    if !whole.contains(is_group_mark) {
        let point = if whole.len() < unsigned.len() { "." } else { "" };
        return parse(&format!("{sign}{whole}{point}{fraction}"))
            .filter(|_| !whole.starts_with(['+', '-']));
    }
    let fits = |(at, group): (usize, &str)| {
        let leads = (1..=3).contains(&group.len()) && !group.starts_with('0');
        group.bytes().all(|b| b.is_ascii_digit()) && if at == 0 { leads } else { group.len() == 3 }
    };
    whole.split(is_group_mark).enumerate().all(fits).then_some(())?;
    parse(&format!("{sign}{}.{fraction}", whole.replace(is_group_mark, "")))
}

/// The cell as a number with a decimal point, and with a decimal comma.
pub fn readings(cell: &str) -> [Option<f64>; 2] {
    [Decimal::Point, Decimal::Comma].map(|decimal| number(cell, Some(decimal)))
}

/// Whether a cell is a number but for a currency, a unit, brackets or the other decimal mark.
pub fn is_nearly_number(cell: &str) -> bool {
    let bare = cell.trim_start_matches(['$', '€', '£', '¥', '(', '-', ' ']);
    let bare = bare.trim_end_matches(|c: char| !c.is_ascii_digit());
    readings(bare).iter().any(Option::is_some)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn numbers_have_the_bits_that_the_standard_parser_gives(
            text in "[-+]?[0-9]{0,12}\\.?[0-9]{0,9}(e-?[0-9])?"
        ) {
            let expected = text.parse().ok().map(f64::to_bits);
            prop_assert_eq!(number(&text, None).map(f64::to_bits), expected);
            let with_comma = number(&text.replace('.', ","), Some(Decimal::Comma));
            prop_assert_eq!(with_comma.map(f64::to_bits), expected);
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
