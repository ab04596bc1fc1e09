//! The text of a LIBSVM file: a label and then `index:value` pairs on each line.

use std::borrow::Cow;
use std::num::IntErrorKind;

use anyhow::{Result, bail};
use itertools::Itertools;

use crate::cli::input::missing::Missing;
use crate::cli::input::notes::{Notes, quoted};
use crate::cli::input::number::{Decimal, is_number};
use crate::cli::input::pipeline;
use crate::cli::input::source::InputFile;

/// What SVMlight allows in place of an index: a query id, a slack id and the row's weight.
const SVMLIGHT_KEYS: [&str; 3] = ["qid", "sid", "cost"];
const MEND: &str = "mend it, or see --skip and --format";
const LABEL_WEIGHT: &str =
    "if the row starts with XGBoost's label:weight, remove the colon and the weight";

/// The line without its comment and without spaces round its colons, so that each word is a field.
fn data_of(line: &str) -> Cow<'_, str> {
    let data = line.split_once('#').map_or(line, |(data, _)| data);
    if data.contains(" :") || data.contains(": ") || data.contains('\t') {
        data.split(':').map(str::trim_ascii).join(":").into()
    } else {
        data.into()
    }
}

/// Whether most lines that have more than a label go on with nothing but pairs. Pairs that the
/// parser will refuse count too, so that their file gets a message and is not read as a table.
pub fn is_libsvm<'a>(head: impl Iterator<Item = &'a str>) -> bool {
    let mut with_pairs = 0;
    let mut others = 0;
    for data in head.map(data_of) {
        let fields: Vec<_> = data.split_ascii_whitespace().take(5).collect();
        let Some((first, rest)) = fields.split_first() else { continue };
        let has_label = first.split(':').next().is_some_and(is_number);
        let is_pair = |field: &&str| {
            let Some((key, value)) = field.split_once(':') else { return false };
            // After a date, `12:30,5` is a time and the next cell of a table.
            let has_commas = has_label && is_number(value.trim_end_matches(','));
            let is_missing = !value.is_empty() && Missing::default().is_missing(value);
            (SVMLIGHT_KEYS.contains(&key) || key.parse::<i128>().is_ok())
                && (value.parse::<f64>().is_ok() || has_commas || is_missing)
        };
        let has_cells = first.contains([',', ';', '|']);
        let has_pairs = match rest {
            [] => !has_cells && is_pair(first),
            _ => (!has_cells || first.split(',').all(is_number)) && rest.iter().all(is_pair),
        };
        with_pairs += usize::from(has_pairs);
        others += usize::from(!has_pairs && (has_cells || first.contains(':') || !rest.is_empty()));
    }
    with_pairs > 0 && with_pairs >= others
}

/// A line that holds data.
#[derive(Default)]
pub struct SparseRow {
    pub line: u64,
    /// How many blank lines there are between the row before and this one.
    pub blank_lines: u64,
    /// This is empty if the row has none.
    pub label: String,
    /// The indices ascend.
    pub pairs: Vec<(u32, f32)>,
}

impl SparseRow {
    /// Parses the fields after the label. Returns the first that is not a pair, if there is one.
    fn parse_pairs<'a>(
        &mut self,
        fields: impl Iterator<Item = &'a str>,
        missing: &Missing,
        notes: &mut Notes,
    ) -> Result<Option<&'a str>> {
        let line = self.line;
        self.pairs.clear();
        for field in fields {
            // A field is a few bytes long, so a plain loop finds its colon sooner than `split_once`.
            let Some(colon) = field.bytes().position(|byte| byte == b':') else {
                return Ok(Some(field));
            };
            let value = &field[colon + 1..];
            let number = missing.number(value).map(|number| number.value(Decimal::Point) as f32);
            let key = &field[..colon];
            let what = match (key.parse::<u32>(), number) {
                (Ok(index), Some(number)) if number.is_finite() && !value.contains(',') => {
                    self.pairs.push((index, number));
                    continue;
                }
                // A value with a colon is the next pair, which follows a key that has no value.
                _ if value.is_empty() || value.contains(':') => return Ok(Some(field)),
                (Ok(_), _) if missing.is_missing_number(value) => "missing values, read as 0",
                (Err(error), _) if *error.kind() == IntErrorKind::PosOverflow => {
                    let field = quoted(field);
                    bail!("line {line}: the index in {field} is over the limit of {}", u32::MAX)
                }
                _ if key == "cost" => {
                    "SVMlight's cost: weights, left out, so that all rows count the same"
                }
                _ if SVMLIGHT_KEYS.contains(&key) => "query and slack ids, left out",
                _ => return Ok(Some(field)),
            };
            notes.tally(what).add(line, field);
        }
        self.pairs.sort_unstable_by_key(|&(index, _)| index);
        if let Some(twice) = self.pairs.windows(2).find(|two| two[0].0 == two[1].0) {
            bail!("line {line}: the index {} appears twice", twice[0].0);
        }
        Ok(None)
    }
}

/// Calls `visit` with each row. Returns notes on what was left out.
pub fn each_row(
    source: &InputFile,
    missing: &Missing,
    visit: impl FnMut(&SparseRow) -> Result<()> + Send,
) -> Result<Notes> {
    let mut notes = Notes::default();
    let mut lines = source.lines()?;
    let parse = |row: &mut SparseRow| {
        row.blank_lines = 0;
        for numbered in &mut lines {
            let (line, text) = numbered?;
            let data = data_of(&text);
            let mut fields = data.split_ascii_whitespace().peekable();
            let Some(&first) = fields.peek() else {
                row.blank_lines += u64::from(!text.contains('#'));
                continue;
            };
            row.line = line;
            fields.next_if(|field| !field.contains(':')).unwrap_or("").clone_into(&mut row.label);
            // Programs that leave a label out still write the space after it.
            let may_have_weight = row.label.is_empty() && !text.starts_with([' ', '\t']);
            if row.label.contains(',') {
                let labels = quoted(first);
                bail!("line {line}: {labels} is several labels, and a row can have only one class");
            } else if may_have_weight && !source.is_predicted {
                let first = quoted(first);
                bail!(
                    "line {line}: {first} is not a label; {LABEL_WEIGHT}, and if it has no label, start it with a space"
                );
            } else if let Some(field) = row.parse_pairs(fields, missing, &mut notes)?.map(quoted) {
                let fix = if may_have_weight { LABEL_WEIGHT } else { MEND };
                bail!(
                    "line {line}: {field} is not a LIBSVM pair of an index and a finite number, such as 3:0.5; {fix}"
                );
            }
            return Ok(Some(data.len()));
        }
        Ok(None)
    };
    pipeline::run(parse, visit)?;
    Ok(notes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_pair_agrees_with_the_standard_parsers(
            word in "[0-9]{0,11}:-?[0-9]{0,9}\\.?[0-9]{0,9}(e1|x)?"
        ) {
            let (index, value) = word.split_once(':').unwrap();
            let expected = index.parse().ok().zip(value.parse().ok().map(|x: f64| x as f32));
            let mut row = SparseRow::default();
            let fields = [word.as_str()].into_iter();
            let _ = row.parse_pairs(fields, &Missing::default(), &mut Notes::default());
            prop_assert_eq!(row.pairs.first().copied(), expected);
        }
    }
}
