//! Turning the indices of a LIBSVM file into features.

use std::collections::HashMap;

use trainyard::Result;

use super::rows::{SparseRow, each_row};
use super::shift;
use crate::input::args::DataArgs;
use crate::input::classes::LabelSurvey;
use crate::input::collector::Collector;
use crate::input::encoder::{Features, SparseFeatures};
use crate::input::limits::FEATURES;
use crate::input::notes::{Notes, refuse};
use crate::input::number::Decimal;
use crate::input::numbering::Numbering;
use crate::input::source::Source;

/// If no index is higher than this, every index is a feature, used or not.
const LAST_DENSE_INDEX: u32 = 1 << 16;
const UNSEEN: &str = "values at indices that training never saw, left out";

type ByIndex<T> = HashMap<u32, T, foldhash::fast::RandomState>;

/// The first pass over a training file: its labels, its indices and their largest values.
pub fn survey(
    source: &Source,
    args: &DataArgs,
    labels: &mut LabelSurvey,
    notes: &mut Notes,
) -> Result<Features> {
    if !args.ignore.is_empty() || args.label.iter().chain(&args.text).any(|column| column != "1") {
        refuse!(
            "a LIBSVM file has its label first and no columns for --label, --ignore or --text to choose"
        );
    }
    labels.classes.as_text = !args.text.is_empty();
    // Each index has its largest magnitude and its number of rows, both in training.
    let mut seen = ByIndex::<(f32, u32)>::default();
    // A table that was converted to LIBSVM has its row numbers, if any, at index 0 or 1.
    let mut numberings = <[Numbering; 2]>::default();
    each_row(source, &args.missing(), |&SparseRow { line, ref label, ref pairs, .. }| {
        let Some(trains) = labels.add(line, label, Decimal::Point)? else { return Ok(()) };
        for &(index, value) in pairs {
            if let Some(numbering) = numberings.get_mut(index as usize) {
                numbering.add(value.into());
            }
            let (largest, uses) = seen.entry(index).or_default();
            if trains {
                *largest = largest.max(value.abs());
                *uses += 1;
            }
        }
        if seen.len() > FEATURES {
            refuse!("line {line}: the features pass the limit of {FEATURES}");
        }
        Ok(())
    })?;

    let mut features = SparseFeatures::default();
    let last = seen.keys().copied().max().unwrap_or(0);
    if last <= LAST_DENSE_INDEX {
        features.indices.extend(u32::from(!seen.contains_key(&0))..=last);
    } else {
        // Otherwise one high index in a small file would make a huge model.
        notes.say(format!(
            "of the indices up to {last}, only those that training uses are features"
        ));
        features.indices.extend(seen.keys().filter(|index| seen[index].0 > 0.0));
        features.indices.sort_unstable();
    }
    for index in &features.indices {
        let (largest, uses) = seen.get(index).copied().unwrap_or_default();
        features.scales.push(if largest > 0.0 { largest } else { 1.0 });
        features.uses.push(uses);
    }
    for (numbering, index) in numberings.iter().zip(0..) {
        let value = index.to_string();
        if let Ok(feature) = features.indices.binary_search(&index)
            && !args.keep.contains(&value)
            && numbering.leaves_out(labels.rows, &format!("index {index}"), &value, notes)
        {
            features.scales[feature] = 0.0;
        }
    }
    Ok(Features::Libsvm(features))
}

/// Encodes all rows, with `shift` added to their indices. Without one, it fails if one seems needed.
pub fn encode(
    features: &SparseFeatures,
    source: &Source,
    shift: Option<i32>,
    collector: &mut Collector,
) -> Result<()> {
    let known = features.indices.iter().copied().zip((0..).zip(features.scales.iter().copied()));
    let known: ByIndex<(u32, f32)> = known.collect();
    let mut uses = ByIndex::<u32>::default();
    let notes = each_row(source, &collector.missing.clone(), |row| {
        let line = row.line;
        for blank in (line - row.blank_lines..line).filter(|_| source.is_predicted) {
            // Among rows without labels, a blank line is a row whose values are all zero.
            match row.label.as_str() {
                "" => collector.rows.end_row(0),
                _ => collector.notes.tally("blank lines, given no prediction").add(blank, ""),
            }
        }
        let Some(class) = collector.start_row(line, &row.label)? else { return Ok(()) };
        for &(index, value) in &row.pairs {
            if shift.is_none() {
                *uses.entry(index).or_default() += 1;
            }
            match index.checked_add_signed(shift.unwrap_or(0)).and_then(|index| known.get(&index)) {
                _ if value == 0.0 => {}
                Some((_, 0.0)) => {}
                Some(&(feature, scale)) if (value / scale).is_finite() => {
                    collector.rows.push(feature, value / scale);
                }
                Some(_) => refuse!("line {line}: the value at index {index} is far out of range"),
                None => collector.notes.tally(UNSEEN).add(line, ""),
            }
        }
        collector.rows.end_row(class);
        Ok(())
    })?;
    collector.notes.append(notes);
    let mut used: Vec<_> = uses.into_iter().collect();
    used.sort_unstable();
    shift::check(features, &used)
}
