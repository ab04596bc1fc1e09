//! Turning the indices of a LIBSVM file into features.

use serde::{Deserialize, Serialize};
use trainyard::{Error, Result};

use super::args::DataArgs;
use super::encoder::{Encoder, Features, Sink, Size};
use super::notes::{Tally, refuse};
use super::pairs::{Row, rows};
use super::source::Source;
use super::words::Labels;
use super::{Map, cell, limits};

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
    high: Map<u32, T>,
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
    rows(source, args.dialect.skip, missing, |&Row { line, ref label, ref pairs }| {
        if cell::is_missing(label, missing) {
            return Ok(());
        }
        let trains = args.trains_on(labels.rows);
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

    let indices: Vec<_> = if last <= SMALL {
        (first..=last).collect()
    } else {
        // Otherwise one high index in a small file would make a huge model.
        notes.push(format!(
            "of the indices up to {last}, only those that training uses are features"
        ));
        let known = (0..largest.low.len() as u32).chain(largest.high.keys().copied());
        let mut used: Vec<_> = known.filter(|&index| largest.get(index) > 0.0).collect();
        used.sort_unstable();
        used
    };
    let scale = |&index: &u32| Some(largest.get(index)).filter(|&x| x > 0.0).unwrap_or(1.0);
    let features =
        Features::Libsvm(Indices { scales: indices.iter().map(scale).collect(), indices });
    let size = Size { rows: labels.rows, entries };
    Ok((Encoder::new(labels.finish(notes)?, features, args), size))
}

impl Indices {
    pub fn is_sound(&self) -> bool {
        self.indices.len() == self.scales.len()
            && self.indices.is_sorted_by(|a, b| a < b)
            && self.scales.iter().all(|&scale| scale > 0.0)
    }

    pub fn encode(&self, source: &Source, skip: Option<u64>, sink: &mut Sink) -> Result<()> {
        // Features are counted from 1 here, which leaves 0 for an index that is not one.
        let mut features = ByIndex::<(u32, f32)>::default();
        for ((&index, &scale), feature) in self.indices.iter().zip(&self.scales).zip(1..) {
            *features.slot(index) = (feature, scale);
        }
        let mut unseen = Tally::default();
        let notes =
            rows(source, skip, &sink.missing.clone(), |&Row { line, ref label, ref pairs }| {
                let Some(class) = sink.class(line, label, None)? else { return Ok(()) };
                for &(index, value) in pairs.iter().filter(|(_, value)| *value != 0.0) {
                    match features.get(index) {
                        (0, _) => unseen.add(line, ""),
                        (feature, scale) if (value / scale).is_finite() => {
                            sink.store.push(feature - 1, value / scale);
                        }
                        _ => {
                            return refuse(
                                line,
                                format!(
                                    "the value at index {index} is far out of the training range"
                                ),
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
