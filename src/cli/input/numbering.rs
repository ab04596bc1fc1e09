//! Finding a column that only numbers the rows. In a file that is sorted by class, such a column
//! gives the class away, and a model of pure noise would seem perfect.

use itertools::Itertools;

use super::notes::Notes;

/// The whole numbers of a column, kept for as long as they could be row numbers.
#[derive(Default)]
pub struct Numbering {
    values: Vec<i64>,
    is_ruled_out: bool,
}

impl Numbering {
    #[inline]
    pub fn add(&mut self, value: f64) {
        if self.is_ruled_out {
            return;
        }
        self.values.push(value as i64);
        // Looking for repeats each time that the list doubles frees most columns' memory early.
        let count = self.values.len();
        let repeats =
            count >= 16 && count.is_power_of_two() && 4 * self.distinct().len() < 3 * count;
        if repeats || value.fract() != 0.0 {
            *self = Self { values: Vec::new(), is_ruled_out: true };
        }
    }

    /// Whether the column is to be left out, which then gets a note. `what` is its name in
    /// messages, and `value` its name for `--keep`.
    pub fn leaves_out(&self, rows: usize, what: &str, value: &str, notes: &mut Notes) -> bool {
        if !self.is_consecutive(rows) {
            return false;
        }
        let flag = format!("--keep {value}");
        notes.say(format!("{what} only numbers the rows, and is left out; {flag} trains on it"));
        notes.undoing_flags.push(flag);
        true
    }

    /// Whether nearly all `rows` have a number, and these are consecutive in any order. From 20
    /// numbers on, a third may be gone and one in 50 may repeat, as after deleting and copying rows.
    /// Measurements would hardly fill their range so well without many more repeats.
    fn is_consecutive(&self, rows: usize) -> bool {
        let distinct = self.distinct();
        let [least, .., most] = distinct[..] else { return false };
        let count = self.values.len();
        let gaps = if count < 20 { 0 } else { count / 2 };
        self.covers(rows)
            && count - distinct.len() <= count / 50
            && most.abs_diff(least) < (count + gaps) as u64
    }

    /// Whether nearly all `rows` have a number, and these only rise or only fall. Identifiers do
    /// that, but so do sorted measurements.
    pub fn is_ordered(&self, rows: usize) -> bool {
        self.covers(rows)
            && (self.values.is_sorted_by(|a, b| a < b) || self.values.is_sorted_by(|a, b| a > b))
    }

    /// Fewer than ten numbers could look like row numbers by chance.
    fn covers(&self, rows: usize) -> bool {
        self.values.len() >= 10.max(rows - rows / 10)
    }

    fn distinct(&self) -> Vec<i64> {
        self.values.iter().copied().sorted_unstable().dedup().collect()
    }
}
