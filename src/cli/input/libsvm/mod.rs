//! LIBSVM files. `rows` parses their lines, and here their indices become features.

pub mod rows;

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use self::rows::{SparseRow, each_row};
use super::encoder::{Collector, Features, SparseFeatures, Survey};
use super::limits::FEATURES;
use super::number::Decimal;
use super::numbering::Numbering;
use super::source::InputFile;

/// If no index is higher than this, every index is a feature, used or not.
const LAST_DENSE_INDEX: u32 = 1 << 16;
const UNSEEN: &str = "values at indices that training never saw, left out";
/// A difference between log-likelihoods that chance does not explain.
const CLEAR_GAIN: f64 = 20.0;

/// Indices below this are looked up in a list, and higher ones in a map.
const FIRST_MAPPED_INDEX: u32 = 1 << 22;

/// A value for each index. With a million indices, a map alone would miss the cache at every pair
/// and double the memory that reading takes. A list alone would be huge for hashed indices.
#[derive(Default)]
struct ByIndex<T> {
    listed: Vec<T>,
    mapped: HashMap<u32, T, foldhash::fast::RandomState>,
}

impl<T: Copy + Default> ByIndex<T> {
    #[inline]
    fn slot(&mut self, index: u32) -> &mut T {
        if index >= FIRST_MAPPED_INDEX {
            return self.mapped.entry(index).or_default();
        } else if index as usize >= self.listed.len() {
            self.listed.resize(index as usize + 1, T::default());
        }
        &mut self.listed[index as usize]
    }

    #[inline]
    fn get(&self, index: u32) -> T {
        let value = self.listed.get(index as usize).or_else(|| self.mapped.get(&index));
        value.copied().unwrap_or_default()
    }

    /// The indices whose values are `wanted`, in rising order.
    fn indices(&self, wanted: impl Fn(T) -> bool) -> Vec<u32> {
        let all = (0..self.listed.len() as u32).chain(self.mapped.keys().copied());
        all.filter(|&index| wanted(self.get(index))).sorted_unstable().collect()
    }
}

/// The first pass over a training file: its labels, its indices and their largest values.
pub fn survey(source: &InputFile, survey: &mut Survey) -> Result<Features> {
    let Survey { args, labels, notes, .. } = survey;
    ensure!(
        args.ignore.is_empty() && args.label.iter().chain(&args.text).all(|column| column == "1"),
        "a LIBSVM file has its label first and no columns for --label, --ignore or --text to choose"
    );
    labels.classes.as_text = !args.text.is_empty();
    // Each index has its largest magnitude and its number of rows, both in training.
    let mut seen = ByIndex::<(f32, u32)>::default();
    let mut first = 1;
    let mut last = 0;
    // A table that was converted to LIBSVM has its row numbers, if any, at index 0 or 1.
    let mut numberings = <[Numbering; 2]>::default();
    each_row(source, &args.missing(), |&SparseRow { line, ref label, ref pairs, .. }| {
        let Some(trains) = labels.add(line, label, Decimal::Point)? else { return Ok(()) };
        for &(index, value) in pairs {
            if let Some(numbering) = numberings.get_mut(index as usize) {
                numbering.add(value.into());
            }
            first = first.min(index);
            last = last.max(index);
            if trains {
                let (largest, uses) = seen.slot(index);
                *largest = largest.max(value.abs());
                *uses += 1;
            }
        }
        let is_within_limit = seen.mapped.len() <= FEATURES;
        ensure!(is_within_limit, "line {line}: the features pass the limit of {FEATURES}");
        Ok(())
    })?;

    let mut features = SparseFeatures::default();
    if last <= LAST_DENSE_INDEX {
        features.indices.extend(first..=last);
    } else {
        // Otherwise one high index in a small file would make a huge model.
        notes.say(format!(
            "of the indices up to {last}, only those that training uses are features"
        ));
        features.indices = seen.indices(|(largest, _)| largest > 0.0);
    }
    let of_features = features.indices.iter().map(|&index| seen.get(index));
    let scale = |(largest, _)| if largest > 0.0 { largest } else { 1.0 };
    features.scales = of_features.clone().map(scale).collect();
    features.uses = of_features.map(|(_, uses)| uses).collect();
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

/// Encodes all rows. Unless a shift of their indices is given, it fails if one seems needed.
pub fn encode(features: &SparseFeatures, collector: &mut Collector) -> Result<()> {
    let Collector { source, shift, .. } = *collector;
    // Features are counted from 1 here, which leaves 0 for an index that is not a feature.
    let mut known = ByIndex::<(u32, f32)>::default();
    // With the highest index first, the list is allocated only once.
    for (feature, &index) in features.indices.iter().enumerate().rev() {
        *known.slot(index) = (feature as u32 + 1, features.scales[feature]);
    }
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
                *uses.slot(index) += 1;
            }
            match index.checked_add_signed(shift.unwrap_or(0)).map(|index| known.get(index)) {
                _ if value == 0.0 => {}
                None | Some((0, _)) => collector.notes.tally(UNSEEN).add(line, ""),
                Some((_, 0.0)) => {}
                Some((feature, scale)) if (value / scale).is_finite() => {
                    collector.rows.push(feature - 1, value / scale);
                }
                Some(_) => bail!("line {line}: the value at index {index} is far out of range"),
            }
        }
        collector.rows.end_row(class);
        Ok(())
    })?;
    collector.notes.append(notes);
    let used = uses.indices(|rows| rows > 0).into_iter().map(|index| (index, uses.get(index)));
    check_shift(features, &Vec::from_iter(used))
}

/// Fails if a file's indices fit those of training better once they are shifted by one, as when
/// only one of the two counts from 0. Every value would land on its neighbour's feature. `used`
/// has each index of the file, with the number of rows that have it.
fn check_shift(trained: &SparseFeatures, used: &[(u32, u32)]) -> Result<()> {
    // The half makes an index that training never saw unlikely, but not impossible. A model of an
    // early format has no counts, so all of its indices are equally likely.
    let log_uses = |index: Option<u32>| {
        let feature = index.and_then(|index| trained.indices.binary_search(&index).ok());
        let uses = feature.map_or(0, |at| trained.uses.get(at).copied().unwrap_or(1));
        libm::log(f64::from(uses) + 0.5)
    };
    let log_likelihood = |shift: i32| -> f64 {
        let shifted = used.iter().map(|&(index, rows)| (index.checked_add_signed(shift), rows));
        shifted.map(|(index, rows)| f64::from(rows) * log_uses(index)).sum()
    };
    let has = |wanted: u32| used.iter().any(|&(index, _)| index == wanted);
    let trained_has_0 = trained.indices[0] == 0;
    let past_the_end = trained.indices[trained.indices.len() - 1].wrapping_add(1);
    let pairs: f64 = used.iter().map(|&(_, rows)| f64::from(rows)).sum();
    for (shift, is_possible, sticks_out, counts) in [
        (1, !trained_has_0, has(0), "from 0, and the training file from 1"),
        (-1, !has(0), trained_has_0 && has(past_the_end), "from 1, and the training file from 0"),
    ] {
        // An index just outside the range of training is enough, unless the shift fits clearly
        // worse. Without one, many indices must fit better, as a few rows could do so by chance.
        let gain = log_likelihood(shift) - log_likelihood(0);
        let is_clear = used.len() >= 10 && gain > CLEAR_GAIN + pairs / 20.0;
        if is_possible && (is_clear || (sticks_out && gain > -CLEAR_GAIN)) {
            bail!(
                "it seems to count its indices {counts}; if so, give --shift-indices {shift}, and if both count alike, --shift-indices 0"
            );
        }
    }
    Ok(())
}
