//! Turning the indices of a LIBSVM file into features.

use std::collections::HashMap;

use trainyard::{Error, Result};

use super::rows::{Row, each_row};
use crate::input::args::{DataArgs, Purpose};
use crate::input::classes::LabelSurvey;
use crate::input::collector::{Collector, Size};
use crate::input::encoder::{Encoder, Features, Indices};
use crate::input::limits;
use crate::input::notes::{Tally, refuse};
use crate::input::number::Decimal;
use crate::input::source::Source;

/// Indices below this are looked up in a list, and higher ones in a map.
const FIRST_MAPPED_INDEX: u32 = 1 << 22;
/// If no index is higher than this, every index is a feature, used or not.
const LAST_DENSE_INDEX: u32 = 1 << 16;

/// A value for each index, in little memory however high the indices are.
#[derive(Default)]
struct ByIndex<T> {
    low: Vec<T>,
    high: HashMap<u32, T, foldhash::fast::RandomState>,
}

impl<T: Copy + Default> ByIndex<T> {
    fn slot(&mut self, index: u32) -> &mut T {
        if index >= FIRST_MAPPED_INDEX {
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
    let missing = &args.missing();
    let mut labels = LabelSurvey::new("the label".to_owned(), !args.text.is_empty(), args.spelling);
    let (mut largest, mut entries) = (ByIndex::<f32>::default(), 0);
    let (mut first, mut last) = (1, 0);
    each_row(source, Purpose::Learn, missing, |&Row { line, ref label, ref pairs }| {
        if missing.is_missing(label) {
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
        labels.add(line, label, Decimal::Point)
    })?;

    let indices: Vec<_> = if last <= LAST_DENSE_INDEX {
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
    Ok((Encoder::new(labels.finish(notes)?, features, None, args), size))
}

/// Encodes all rows.
pub fn encode(indices: &Indices, source: &Source, collector: &mut Collector) -> Result<()> {
    // Features are counted from 1 here, which leaves 0 for an index that is not a feature.
    let mut features = ByIndex::<(u32, f32)>::default();
    for ((&index, &scale), feature) in indices.indices.iter().zip(&indices.scales).zip(1..) {
        *features.slot(index) = (feature, scale);
    }
    let (missing, mut unseen) = (collector.missing.clone(), Tally::default());
    let notes =
        each_row(source, collector.purpose, &missing, |&Row { line, ref label, ref pairs }| {
            let Some(class) = collector.class(line, label)? else { return Ok(()) };
            for &(index, value) in pairs.iter().filter(|(_, value)| *value != 0.0) {
                match features.get(index) {
                    (0, _) => unseen.add(line, ""),
                    (feature, scale) if (value / scale).is_finite() => {
                        collector.store.push(feature - 1, value / scale);
                    }
                    _ => {
                        let cause =
                            format!("the value at index {index} is far out of the training range");
                        return refuse(line, cause);
                    }
                }
            }
            collector.store.end_row(class);
            Ok(())
        })?;
    collector.notes.extend(notes);
    collector.notes.extend(unseen.note("values at indices that training never saw, left out"));
    Ok(())
}
