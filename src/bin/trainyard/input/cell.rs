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
    short_number(cell.as_bytes(), mark).or_else(|| any_number(cell, decimal))
}

/// The usual case. Up to 15 digits and their power of ten are exact, so one division rounds correctly.
fn short_number(cell: &[u8], mark: u8) -> Option<f64> {
    const TENS: [f64; 15] =
        [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14];
    let (sign, digits) = match cell {
        [b'-', digits @ ..] => (-1.0, digits),
        digits => (1.0, digits),
    };
    if digits.len() > TENS.len() || !digits.last()?.is_ascii_digit() {
        return None;
    }
    let (mut whole, mut places) = (0_i64, 0);
    for (at, &byte) in digits.iter().enumerate() {
        if byte.is_ascii_digit() {
            whole = whole * 10 + i64::from(byte - b'0');
        } else if byte == mark && places == 0 {
            places = digits.len() - 1 - at;
        } else {
            return None;
        }
    }
    Some(sign * whole as f64 / TENS[places])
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
