//! Which rows of a training file are kept for testing when there is no test file.

use super::notes::{Notes, listed};
use crate::cli::data::Dataset;

/// A split says of each labelled row whether it is kept for testing. One that is shorter than its
/// file repeats, as this one does.
pub const FIFTHS: [bool; 5] = [false, false, false, false, true];

pub fn is_held_out(split: &[bool], row: usize) -> bool {
    split[row % split.len()]
}

/// Whether the classes repeat in step with every fifth row, so that those rows are no fair sample.
pub fn is_in_step(labels: &[u16], classes: usize) -> bool {
    let mut counts = vec![[0.0; 2]; classes];
    for (row, &class) in labels.iter().enumerate() {
        counts[usize::from(class)][usize::from(is_held_out(&FIFTHS, row))] += 1.0;
    }
    // A class is skewed if it has at most half or at least twice its share of the test rows. Its
    // surprise is minus the logarithm of Chernoff's bound on the chance of that in shuffled rows.
    let mut surprises = Vec::new();
    for [trained, tested] in counts {
        let rows = trained + tested;
        if 10.0 * tested <= rows || 5.0 * tested >= 2.0 * rows {
            let term = |count: f64, share: f64| count * libm::log(count.max(1.0) / (share * rows));
            surprises.push(term(trained, 0.8) + term(tested, 0.2));
        }
    }
    // Shuffled rows pass these bounds in less than one file of 1,000. A short file has too few rows
    // for them, but an exact period needs no statistics.
    let is_surprising = surprises.iter().any(|&one| one > libm::log(2000.0 * classes as f64))
        || surprises.iter().sum::<f64>() > classes as f64 + 10.0;
    let mut periods = (5..=classes.max(1000).min(labels.len() / 2)).step_by(5);
    is_surprising
        || (!surprises.is_empty() && periods.any(|period| labels.starts_with(&labels[period..])))
}

/// Holds out every fifth row of each class. Each class starts counting at its own number,
/// so that classes of fewer than five rows are tested too.
pub fn fifths_of_classes(labels: &[u16], classes: usize) -> Vec<bool> {
    let mut counts: Vec<_> = (0..classes).collect();
    let mut held_out = Vec::new();
    for &class in labels {
        held_out.push(is_held_out(&FIFTHS, counts[usize::from(class)]));
        counts[usize::from(class)] += 1;
    }
    held_out
}

/// Notes the classes that the split leaves on one side only, as can happen to rare ones.
pub fn note_one_sided_classes(data: &Dataset, classes: &[String], notes: &mut Notes) {
    for (examples, others) in [
        (&data.train, "test rows, so the model cannot learn them"),
        (&data.test, "training rows, so the test says nothing of them"),
    ] {
        let mut absent: Vec<_> = classes.iter().map(Some).collect();
        for row in 0..examples.len() {
            absent[examples.label(row)] = None;
        }
        let absent = listed(absent.into_iter().flatten());
        if !absent.is_empty() {
            notes.say(format!(
                "classes that fall only in the {others}: {absent}; shuffle the rows, or give --test"
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn shuffled_classes_are_hardly_ever_in_step() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut alarms = 0;
        for (rows, classes) in [(30, 2), (50, 5), (150, 3), (200, 10), (300, 100)] {
            for _ in 0..1000 {
                let labels: Vec<_> =
                    (0..rows).map(|_| (random.next_u32() % classes) as u16).collect();
                alarms += usize::from(is_in_step(&labels, classes as usize));
            }
        }
        assert!(alarms <= 5, "{alarms} of 5,000");
    }
}
