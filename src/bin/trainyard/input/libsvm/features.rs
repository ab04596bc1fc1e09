//! Turning the indices of a LIBSVM file into features.

use std::collections::HashMap;

use trainyard::{Error, Result};

use super::rows::{Row, each_row};
use super::shift;
use crate::input::args::{DataArgs, Purpose};
use crate::input::classes::LabelSurvey;
use crate::input::collector::{Collector, Findings};
use crate::input::encoder::{Encoder, Features, Indices};
use crate::input::limits;
use crate::input::notes::{Tally, refuse};
use crate::input::number::Decimal;
use crate::input::numbering::Numbering;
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

    /// Every index that has a slot, in no particular order.
    fn indices(&self) -> impl Iterator<Item = u32> {
        (0..self.low.len() as u32).chain(self.high.keys().copied())
    }
}

/// The first pass over a training file: its classes, its indices and their largest values.
pub fn survey(
    source: &Source,
    args: &DataArgs,
    is_held_out: &(dyn Fn(usize) -> bool + Sync),
) -> Result<(Encoder, Findings)> {
    let is_label = |column: &String| column == "1";
    if !args.ignore.is_empty() || !args.label.iter().chain(&args.text).all(is_label) {
        return Err(Error::other(
            "a LIBSVM file has its label first and no columns for --label, --ignore or --text to choose",
        ));
    }
    let missing = &args.missing();
    let mut findings = Findings::default();
    let mut labels = LabelSurvey::new("the label".to_owned(), !args.text.is_empty(), args);
    // Each index has its largest magnitude and its number of rows.
    let mut seen = ByIndex::<(f32, u32)>::default();
    // A table that was converted to LIBSVM has its row numbers, if any, at index 0 or 1.
    let mut numberings = <[Numbering; 2]>::default();
    let (mut first, mut last) = (1, 0);
    each_row(source, Purpose::Learn, missing, |&Row { line, ref label, ref pairs }| {
        let Some(place) = labels.add(line, label, Decimal::Point)? else { return Ok(()) };
        let trains = !is_held_out(place);
        findings.entries += pairs.len();
        for &(index, value) in pairs {
            (first, last) = (first.min(index), last.max(index));
            if let Some(numbering) = numberings.get_mut(index as usize) {
                numbering.add(value.into());
            }
            if trains {
                let (largest, uses) = seen.slot(index);
                *largest = largest.max(value.abs());
                *uses += 1;
            }
        }
        if seen.high.len() > limits::FEATURES {
            return refuse(line, format!("the features pass the limit of {}", limits::FEATURES));
        }
        Ok(())
    })?;

    let notes = &mut findings.notes;
    let indices: Vec<_> = if last <= LAST_DENSE_INDEX {
        (first..=last).collect()
    } else {
        // Otherwise one high index in a small file would make a huge model.
        notes.push(format!(
            "of the indices up to {last}, only those that training uses are features"
        ));
        let mut used: Vec<_> = seen.indices().filter(|&index| seen.get(index).0 > 0.0).collect();
        used.sort_unstable();
        used
    };
    let mut scales = Vec::new();
    for &index in &indices {
        let numbering = numberings.get(index as usize);
        if numbering.is_some_and(|numbering| numbering.is_consecutive(labels.rows))
            && !args.keep.contains(&index.to_string())
        {
            notes.push(format!(
                "index {index} only numbers the rows, and is left out; --keep {index} trains on it"
            ));
            findings.undoing_flags.push(format!("--keep {index}"));
            scales.push(0.0);
        } else {
            scales.push(Some(seen.get(index).0).filter(|&x| x > 0.0).unwrap_or(1.0));
        }
    }
    let uses = indices.iter().map(|&index| seen.get(index).1).collect();
    let features = Features::Libsvm(Indices { indices, scales, uses });
    findings.rows = labels.rows;
    Ok((Encoder::new(labels.finish(notes)?, features, None, args), findings))
}

/// Encodes all rows, with `shift` added to their indices. Without one, it fails if one seems needed.
pub fn encode(
    indices: &Indices,
    source: &Source,
    shift: Option<i32>,
    collector: &mut Collector,
) -> Result<()> {
    // Features are counted from 1 here, which leaves 0 for an index that is not a feature.
    let mut features = ByIndex::<(u32, f32)>::default();
    for ((&index, &scale), feature) in indices.indices.iter().zip(&indices.scales).zip(1..) {
        if let Some(index) = index.checked_add_signed(-shift.unwrap_or(0)) {
            *features.slot(index) = (feature, scale);
        }
    }
    let mut uses = ByIndex::<u32>::default();
    let (missing, mut unseen) = (collector.missing.clone(), Tally::default());
    let notes =
        each_row(source, collector.purpose, &missing, |&Row { line, ref label, ref pairs }| {
            let Some(class) = collector.class(line, label)? else { return Ok(()) };
            for &(index, value) in pairs {
                if shift.is_none() {
                    *uses.slot(index) += 1;
                }
                match features.get(index) {
                    _ if value == 0.0 => {}
                    (0, _) => unseen.add(line, ""),
                    (_, 0.0) => {}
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
    let mut used: Vec<_> = uses.indices().map(|index| (index, uses.get(index))).collect();
    used.retain(|&(_, rows)| rows > 0);
    used.sort_unstable();
    shift::check(indices, &used)?;
    collector.notes.extend(notes);
    collector.notes.extend(unseen.note("values at indices that training never saw, left out"));
    Ok(())
}
