//! The text of a LIBSVM file: a label and then `index:value` pairs on each line.

use trainyard::Result;

use super::cell;
use super::notes::{Tally, quoted, refuse};
use super::relay::{Relay, relay};
use super::source::Source;

fn without_comment(line: &str) -> &str {
    line.split_once('#').map_or(line, |(data, _)| data)
}

/// Whether most lines that have more than one word go on with pairs.
pub fn is_libsvm(head: &str) -> bool {
    let is_pair = |word: &str| {
        word.split_once(':').is_some_and(|(index, value)| {
            (index == "qid" || index.parse::<i128>().is_ok()) && value.parse::<f64>().is_ok()
        })
    };
    let (mut pairs, mut others) = (0, 0);
    for line in head.lines() {
        let words: Vec<_> = without_comment(line).split_ascii_whitespace().take(4).collect();
        match &words[..] {
            [] => {}
            [label] if !label.contains([',', ';', ':']) => {}
            [_, second] | [_, _, .., second]
                if is_pair(second) && (words.len() == 2 || is_pair(words[1])) =>
            {
                pairs += 1
            }
            [only] if is_pair(only) => pairs += 1,
            _ => others += 1,
        }
    }
    pairs > 0 && pairs >= others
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

/// Turns lines into rows, and counts what it leaves out.
#[derive(Default)]
struct Parser<'a> {
    missing: &'a [String],
    queries: Tally,
    gaps: Tally,
}

impl Parser<'_> {
    /// `text` has no comment, and no spaces round it.
    fn parse(&mut self, line: u64, text: &str, row: &mut Row) -> Result<()> {
        let label = Some(first_word(text)).filter(|word| !word.contains(':')).unwrap_or("");
        if label.contains(',') {
            let label = quoted(label);
            return refuse(
                line,
                format!("{label} is several labels, and a row can have only one class"),
            );
        }
        row.line = line;
        label.clone_into(&mut row.label);
        row.pairs.clear();
        let mut rest = text.as_bytes()[label.len()..].trim_ascii_start();
        while !rest.is_empty() {
            // A number that --missing lists would pass for a usual one.
            if let Some((pair, after)) = usual_pair(rest).filter(|_| self.missing.is_empty()) {
                row.pairs.push(pair);
                rest = after.trim_ascii_start();
            } else {
                let word = first_word(&text[text.len() - rest.len()..]);
                row.pairs.extend(self.any_pair(line, word)?);
                rest = rest[word.len()..].trim_ascii_start();
            }
        }
        if !row.pairs.is_sorted_by(|a, b| a.0 < b.0) {
            row.pairs.sort_unstable_by_key(|&(index, _)| index);
            if let Some(twice) = row.pairs.windows(2).find(|two| two[0].0 == two[1].0) {
                return refuse(line, format!("the index {} appears twice", twice[0].0));
            }
        }
        Ok(())
    }

    /// None for a word that is left out.
    fn any_pair(&mut self, line: u64, word: &str) -> Result<Option<(u32, f32)>> {
        let (index, value) = word.split_once(':').unwrap_or_default();
        if index == "qid" {
            self.queries.add(line, word);
            return Ok(None);
        } else if !index.is_empty() && index.bytes().all(|byte| byte.is_ascii_digit()) {
            let Ok(index) = index.parse() else {
                let (word, limit) = (quoted(word), u32::MAX);
                return refuse(line, format!("the index in {word} is over the limit of {limit}"));
            };
            if !value.is_empty() && cell::is_missing(value, self.missing) {
                self.gaps.add(line, word);
                return Ok(None);
            }
            let number = cell::number(value, None).map(|number| number as f32);
            if let Some(number) = number.filter(|number| number.is_finite()) {
                return Ok(Some((index, number)));
            }
        }
        refuse(
            line,
            format!(
                "{} is not a pair of an index and a finite number, such as 3:0.5; mend it, or see --skip and --format",
                quoted(word)
            ),
        )
    }
}

fn first_word(text: &str) -> &str {
    text.split_ascii_whitespace().next().unwrap_or("")
}

/// The pair that `text` starts with, if it is written in the usual way, and the text after it.
fn usual_pair(text: &[u8]) -> Option<((u32, f32), &[u8])> {
    let (index, rest) = cell::leading_digits(text, 0);
    let fits = (1..=9).contains(&(text.len() - rest.len()));
    let (value, rest) = cell::leading_number(rest.strip_prefix(b":")?, b'.')?;
    (fits && rest.first().is_none_or(u8::is_ascii_whitespace))
        .then_some(((index as u32, value as f32), rest))
}

/// Calls `visit` with each row. Returns notes on what was left out.
pub fn rows(
    source: &Source,
    skip: Option<u64>,
    missing: &[String],
    visit: impl FnMut(&Row) -> Result<()> + Send,
) -> Result<Vec<String>> {
    let mut parser = Parser { missing, ..Parser::default() };
    let parse = |rows: &mut Relay<Row>| {
        source.lines(skip.unwrap_or(0), |line, text| match without_comment(text).trim_ascii() {
            "" => Ok(true),
            text => parser.parse(line, text, rows.slot()).map(|()| rows.pass(text.len())),
        })
    };
    relay(parse, visit)?;
    let Parser { queries, gaps, .. } = parser;
    let notes = [queries.note("query ids, left out"), gaps.note("missing values, read as 0")];
    Ok(notes.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_short_way_to_a_pair_agrees_with_the_standard_parsers(
            word in "[0-9]{0,11}:-?[0-9]{0,9}\\.?[0-9]{0,9}(e1|x)?"
        ) {
            let (index, value) = word.split_once(':').unwrap();
            let expected = index.parse().ok().zip(value.parse().ok().map(|x: f64| x as f32));
            let mut row = Row::default();
            let parsed = Parser::default().parse(1, &format!("yes {word}"), &mut row);
            prop_assert_eq!(parsed.ok().map(|()| row.pairs[0]), expected);
        }
    }
}
