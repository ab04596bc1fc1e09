//! The text of a LIBSVM file: a label and then `index:value` pairs on each line.

use std::{iter, mem};

use trainyard::{Error, Result};

use crate::input::args::Purpose;
use crate::input::missing::Missing;
use crate::input::notes::{Tally, quoted, refuse};
use crate::input::number::{self, Decimal, Mark, Number};
use crate::input::pipeline::{self, Producer};
use crate::input::source::{Source, each_line};

/// What SVMlight allows in place of an index: a query id, a slack id and the row's weight.
const SVMLIGHT_KEYS: [&str; 3] = ["qid", "sid", "cost"];
const LABEL_WEIGHT: &str =
    "if the row starts with XGBoost's label:weight, remove the colon and the weight";

/// The line without its comment and the spaces round it.
fn data_of(line: &str) -> &str {
    line.split_once('#').map_or(line, |(data, _)| data).trim_ascii()
}

/// A word, or two words with a colon between them. The colon may have spaces round it.
struct Field<'a> {
    text: &'a str,
    key: &'a str,
    value: Option<&'a str>,
}

/// The field that `text` starts with, and the text from the next field on.
fn split_field(text: &str) -> (Field<'_>, &str) {
    let is_space = |c: char| c.is_ascii_whitespace();
    let (key, rest) = text.split_at(text.find(|c| is_space(c) || c == ':').unwrap_or(text.len()));
    let (value, rest) = match rest.trim_ascii_start().strip_prefix(':').map(str::trim_ascii_start) {
        Some(after) => {
            let (value, rest) = after.split_at(after.find(is_space).unwrap_or(after.len()));
            (Some(value), rest)
        }
        None => (None, rest),
    };
    (Field { text: &text[..text.len() - rest.len()], key, value }, rest.trim_ascii_start())
}

/// Whether most lines that have more than a label go on with nothing but pairs. Pairs that the
/// parser will refuse count too, so that their file gets a message and is not read as a table.
pub fn is_libsvm(head: &str) -> bool {
    let (mut with_pairs, mut others) = (0, 0);
    for line in head.lines() {
        let (first, mut rest) = split_field(data_of(line));
        let is_pair = |field: &Field| {
            let Some(value) = field.value.filter(|value| !value.is_empty()) else { return false };
            // After a date, `12:30,5` is a time and the next cell of a table.
            let has_commas =
                number::is_number(first.key) && number::is_number(value.trim_end_matches(','));
            (SVMLIGHT_KEYS.contains(&field.key) || field.key.parse::<i128>().is_ok())
                && (value.parse::<f64>().is_ok()
                    || has_commas
                    || Missing::default().is_missing(value))
        };
        let has_cells = first.text.contains([',', ';', '|']);
        let is_label_list = first.text.split(',').all(number::is_number);
        if rest.is_empty() {
            let is_lone_pair = !has_cells && is_pair(&first);
            with_pairs += usize::from(is_lone_pair);
            others += usize::from(!is_lone_pair && (has_cells || first.value.is_some()));
            continue;
        }
        let fields = iter::from_fn(|| {
            let (field, after) = split_field(rest);
            (!mem::replace(&mut rest, after).is_empty()).then_some(field)
        });
        if (!has_cells || is_label_list) && fields.take(4).all(|field| is_pair(&field)) {
            with_pairs += 1;
        } else {
            others += 1;
        }
    }
    with_pairs > 0 && with_pairs >= others
}

/// A line that holds data.
#[derive(Default)]
pub struct Row {
    pub line: u64,
    /// Empty if it has none.
    pub label: String,
    /// Ascending.
    pub pairs: Vec<(u32, f32)>,
}

impl Row {
    fn reset(&mut self, line: u64, label: &str) {
        self.line = line;
        label.clone_into(&mut self.label);
        self.pairs.clear();
    }
}

/// Turns lines into rows, and counts what it leaves out.
struct Parser<'a> {
    missing: &'a Missing,
    ids: Tally,
    costs: Tally,
    missing_values: Tally,
}

impl<'a> Parser<'a> {
    fn new(missing: &'a Missing) -> Self {
        let [ids, costs, missing_values] = Default::default();
        Self { missing, ids, costs, missing_values }
    }

    /// Parses the pairs that make up `text` into `row`, whose line is already set.
    fn parse_pairs(&mut self, text: &str, row: &mut Row) -> Result<()> {
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            // The quick way would overlook a number that --missing lists.
            if let Some((pair, after)) = plain_pair(rest).filter(|_| self.missing.added.is_empty())
            {
                row.pairs.push(pair);
                rest = after.trim_ascii_start();
            } else {
                let (field, after) = split_field(&text[text.len() - rest.len()..]);
                row.pairs.extend(self.any_pair(row.line, &field)?);
                rest = after.as_bytes();
            }
        }
        if !row.pairs.is_sorted_by(|a, b| a.0 < b.0) {
            row.pairs.sort_unstable_by_key(|&(index, _)| index);
            if let Some(twice) = row.pairs.windows(2).find(|two| two[0].0 == two[1].0) {
                return refuse(row.line, format!("the index {} appears twice", twice[0].0));
            }
        }
        Ok(())
    }

    /// None for a field that is left out.
    fn any_pair(&mut self, line: u64, field: &Field) -> Result<Option<(u32, f32)>> {
        let &Field { text, key, value } = field;
        // A value with a colon is the next pair, which follows a key that has no value.
        if let Some(value) = value.filter(|value| !value.is_empty() && !value.contains(':')) {
            if SVMLIGHT_KEYS.contains(&key) {
                if key == "cost" { &mut self.costs } else { &mut self.ids }.add(line, text);
                return Ok(None);
            } else if !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_digit()) {
                let Ok(index) = key.parse() else {
                    let (text, limit) = (quoted(text), u32::MAX);
                    return refuse(
                        line,
                        format!("the index in {text} is over the limit of {limit}"),
                    );
                };
                if self.missing.is_missing_number(value) {
                    self.missing_values.add(line, text);
                    return Ok(None);
                }
                let number = number::parse_as(value, Decimal::Point).map(|number| number as f32);
                if let Some(number) = number.filter(|x| x.is_finite() && !value.contains(',')) {
                    return Ok(Some((index, number)));
                }
            }
        }
        refuse(
            line,
            format!(
                "{} is not a LIBSVM pair of an index and a finite number, such as 3:0.5; mend it, or see --skip and --format",
                quoted(text)
            ),
        )
    }
}

/// The pair that `text` starts with, if it is as plain as `3:0.5`, and the text after it.
fn plain_pair(text: &[u8]) -> Option<((u32, f32), &[u8])> {
    let (index, rest) = number::leading_digits(text, 0);
    let fits = (1..=9).contains(&(text.len() - rest.len()));
    let (number, rest) = Number::parse_prefix(rest.strip_prefix(b":")?)?;
    let has_comma =
        matches!(number.mark, Mark::Shown(Decimal::Comma) | Mark::Ambiguous(Decimal::Comma));
    (fits && !has_comma && rest.first().is_none_or(u8::is_ascii_whitespace))
        .then_some(((index as u32, number.value(Decimal::Point) as f32), rest))
}

/// Calls `visit` with each row. Returns notes on what was left out.
pub fn each_row(
    source: &Source,
    purpose: Purpose,
    missing: &Missing,
    visit: impl FnMut(&Row) -> Result<()> + Send,
) -> Result<Vec<String>> {
    let mut parser = Parser::new(missing);
    let (mut blank_lines, mut left_out) = (0, Tally::default());
    let parse = |rows: &mut Producer<Row>| {
        each_line(source.text()?, source.skip, |line, text| {
            let data = data_of(text);
            if data.is_empty() {
                blank_lines += u64::from(purpose == Purpose::Predict && !text.contains('#'));
                return Ok(true);
            }
            let (first, rest) = split_field(data);
            let (label, pairs) = if first.value.is_none() { (first.key, rest) } else { ("", data) };
            // Programs that leave a label out still write the space after it.
            let may_have_weight = label.is_empty() && !text.starts_with([' ', '\t']);
            if label.contains(',') {
                let cause = "is several labels, and a row can have only one class";
                return refuse(line, format!("{} {cause}", quoted(label)));
            } else if may_have_weight && purpose == Purpose::Learn {
                let first = quoted(first.text);
                return refuse(
                    line,
                    format!(
                        "{first} is not a label; {LABEL_WEIGHT}, and if it has no label, start it with a space"
                    ),
                );
            }
            // Among rows without labels, a blank line is a row whose values are all zero.
            for blank in line - mem::take(&mut blank_lines)..line {
                if label.is_empty() {
                    rows.slot().reset(blank, "");
                    rows.send(0);
                } else {
                    left_out.add(blank, "");
                }
            }
            rows.slot().reset(line, label);
            match parser.parse_pairs(pairs, rows.slot()) {
                Ok(()) => Ok(rows.send(data.len())),
                Err(error) if may_have_weight => {
                    Err(Error::other(format!("{error}; {LABEL_WEIGHT}")))
                }
                Err(error) => Err(error),
            }
        })
    };
    pipeline::run(parse, visit)?;
    let notes = [
        parser.ids.note("query and slack ids, left out"),
        parser.costs.note("SVMlight's cost: weights, left out, so that all rows count the same"),
        parser.missing_values.note("missing values, read as 0"),
        left_out.note("blank lines, given no prediction"),
    ];
    Ok(notes.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_quick_way_to_a_pair_agrees_with_the_standard_parsers(
            word in "[0-9]{0,11}:-?[0-9]{0,9}\\.?[0-9]{0,9}(e1|x)?"
        ) {
            let (index, value) = word.split_once(':').unwrap();
            let expected = index.parse().ok().zip(value.parse().ok().map(|x: f64| x as f32));
            let mut row = Row::default();
            let parsed = Parser::new(&Missing::default()).parse_pairs(&word, &mut row);
            prop_assert_eq!(parsed.ok().and(row.pairs.first().copied()), expected);
        }
    }
}
