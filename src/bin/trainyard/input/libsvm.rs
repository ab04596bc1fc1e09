//! LIBSVM files: a label and then `index:value` pairs on each line.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use trainyard::{Error, Result};

use super::args::DataArgs;
use super::encoder::{Encoder, Features, Sink, Size};
use super::notes::{Tally, quoted, refuse};
use super::source::Source;
use super::words::Labels;
use super::{cell, limits};
use crate::data::is_held_out;

/// Indices below this are looked up in a list, and higher ones in a map.
const LISTED: u32 = 1 << 22;
/// Up to this index every one is a feature, used or not.
const SMALL: u32 = 1 << 16;

/// The index of each feature, ascending, and what its values are divided by.
#[derive(Serialize, Deserialize)]
pub struct Indices {
    pub indices: Vec<u32>,
    pub scales: Vec<f32>,
}

/// A value for each index, in little memory however high the indices are.
#[derive(Default)]
struct ByIndex<T> {
    low: Vec<T>,
    high: HashMap<u32, T>,
}

impl<T: Copy + Default> ByIndex<T> {
    fn slot(&mut self, index: u32) -> &mut T {
        if index >= LISTED {
            return self.high.entry(index).or_default();
        } else if index as usize >= self.low.len() {
            self.low.resize(index as usize + 1, T::default());
        }
        &mut self.low[index as usize]
    }

    fn get(&self, index: u32) -> T {
        self.low.get(index as usize).or_else(|| self.high.get(&index)).copied().unwrap_or_default()
    }
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split_once('#').map_or(line, |(data, _)| data).split_ascii_whitespace()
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
        let words: Vec<_> = words(line).take(4).collect();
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

fn pair(word: &str) -> Option<(u32, f32)> {
    let mut index = 0_u32;
    for (at, byte) in word.bytes().enumerate() {
        if byte == b':' && at > 0 {
            let value = cell::number(&word[at + 1..], None)? as f32;
            return value.is_finite().then_some((index, value));
        }
        index = index.checked_mul(10)?.checked_add(char::from(byte).to_digit(10)?)?;
    }
    None
}

/// Calls `visit` with each row's line, label (empty if it has none) and pairs, ascending.
fn rows(
    source: &Source,
    skip: Option<u64>,
    missing: &[String],
    mut visit: impl FnMut(u64, &str, &[(u32, f32)]) -> Result<()>,
) -> Result<Vec<String>> {
    let (mut pairs, mut queries, mut gaps) = (Vec::new(), Tally::default(), Tally::default());
    source.lines(skip.unwrap_or(0), |line, text| {
        let mut words = words(text).peekable();
        if words.peek().is_none() {
            return Ok(true);
        }
        let label = words.next_if(|word| !word.contains(':')).unwrap_or("");
        if label.contains(',') {
            return refuse(line, format!("{} is several labels, and a row can have only one class", quoted(label)));
        }
        pairs.clear();
        for word in words {
            if let Some(pair) = pair(word) {
                pairs.push(pair);
                continue;
            }
            let is_index = |index: &str| !index.is_empty() && index.bytes().all(|b| b.is_ascii_digit());
            match word.split_once(':') {
                Some(("qid", _)) => queries.add(line, word),
                Some((index, _)) if is_index(index) && index.parse::<u32>().is_err() => {
                    return refuse(line, format!("the index in {} is over the limit of {}", quoted(word), u32::MAX));
                }
                Some((index, value)) if is_index(index) && !value.is_empty() && cell::is_missing(value, missing) => {
                    gaps.add(line, word);
                }
                _ => return refuse(line, format!("{} is not a pair of an index and a finite number, such as 3:0.5; mend it, or see --skip and --format", quoted(word))),
            }
        }
        if !pairs.is_sorted_by(|a, b| a.0 < b.0) {
            pairs.sort_unstable_by_key(|&(index, _)| index);
            if let Some(twice) = pairs.windows(2).find(|two| two[0].0 == two[1].0) {
                return refuse(line, format!("the index {} appears twice", twice[0].0));
            }
        }
        visit(line, label, &pairs).map(|()| true)
    })?;
    let notes = [queries.note("query ids, left out"), gaps.note("missing values, read as 0")];
    Ok(notes.into_iter().flatten().collect())
}

/// The first pass over a training file: its classes, its indices and their largest values.
pub fn survey(
    source: &Source,
    args: &DataArgs,
    notes: &mut Vec<String>,
) -> Result<(Encoder, Size)> {
    let is_label = |column: &String| column == "1";
    if !args.ignore.is_empty() || !args.label.iter().chain(&args.text).all(is_label) {
        return Err(Error::other(
            "a LIBSVM file has its label first and no columns for --label, --ignore or --text to choose",
        ));
    }
    let missing = &args.dialect.missing;
    let mut labels = Labels::new("the label".to_owned(), !args.text.is_empty(), args.spelling);
    let (mut largest, mut entries) = (ByIndex::<f32>::default(), 0);
    let (mut first, mut last) = (1, 0);
    rows(source, args.dialect.skip, missing, |line, label, pairs| {
        if cell::is_missing(label, missing) {
            return Ok(());
        }
        let trains = args.test.is_some() || !is_held_out(labels.rows);
        entries += pairs.len();
        for &(index, value) in pairs {
            (first, last) = (first.min(index), last.max(index));
            if trains {
                let slot = largest.slot(index);
                *slot = slot.max(value.abs());
            }
        }
        if largest.high.len() > limits::FEATURES {
            return refuse(line, format!("the features pass the limit of {}", limits::FEATURES));
        }
        labels.add(line, label, None)
    })?;

    let mut indices: Vec<_> = (first..=last.min(LISTED - 1)).collect();
    if last > SMALL {
        // Otherwise one high index in a small file would make a huge model.
        indices.extend(largest.high.keys());
        indices.retain(|&index| largest.get(index) > 0.0);
        indices.sort_unstable();
        notes.push(format!(
            "of the indices up to {last}, only those that training uses are features"
        ));
    }
    let scale = |&index: &u32| Some(largest.get(index)).filter(|&x| x > 0.0).unwrap_or(1.0);
    let features =
        Features::Libsvm(Indices { scales: indices.iter().map(scale).collect(), indices });
    let size = Size { rows: labels.rows, entries };
    let (classes, spelling) = (labels.finish(notes)?, args.spelling.unwrap_or_default());
    Ok((Encoder { classes, spelling, missing: missing.clone(), features }, size))
}

impl Indices {
    pub fn encode(&self, source: &Source, skip: Option<u64>, sink: &mut Sink) -> Result<()> {
        // Features are counted from 1 here, which leaves 0 for an index that is not one.
        let mut features = ByIndex::<(u32, f32)>::default();
        for ((&index, &scale), feature) in self.indices.iter().zip(&self.scales).zip(1..) {
            *features.slot(index) = (feature, scale);
        }
        let mut unseen = Tally::default();
        let notes = rows(source, skip, &sink.missing.clone(), |line, label, pairs| {
            let Some(class) = sink.class(line, label, None)? else { return Ok(()) };
            for &(index, value) in pairs.iter().filter(|(_, value)| *value != 0.0) {
                match features.get(index) {
                    (0, _) => unseen.add(line, ""),
                    (feature, scale) if (value / scale).is_finite() => {
                        sink.store.indices.push(feature - 1);
                        sink.store.values.push(value / scale);
                    }
                    _ => {
                        return refuse(
                            line,
                            format!("the value at index {index} is far out of the training range"),
                        );
                    }
                }
            }
            sink.store.end_row(class);
            Ok(())
        })?;
        sink.notes.extend(notes);
        sink.notes.extend(unseen.note("values at indices that training never saw, left out"));
        Ok(())
    }
}
