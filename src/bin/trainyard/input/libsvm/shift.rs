//! Noticing that a file counts its indices from 0 where the training file counted from 1, or the
//! reverse. Every value would land on its neighbour's feature.

use trainyard::Result;

use crate::input::encoder::SparseFeatures;
use crate::input::notes::refuse;

/// A difference between log-likelihoods that chance does not explain.
const CLEAR_GAIN: f64 = 20.0;

/// Fails if a file's indices fit those of training better once they are shifted by one. `used`
/// has each index of the file, with the number of rows that have it.
pub fn check(trained: &SparseFeatures, used: &[(u32, u32)]) -> Result<()> {
    // The half makes an index that training never saw unlikely, but not impossible. A model of an
    // early format has no counts, so all of its indices are equally likely.
    let log_uses = |index: Option<u32>| {
        let feature = index.and_then(|index| trained.indices.binary_search(&index).ok());
        let uses = feature.map_or(0, |at| trained.uses.get(at).copied().unwrap_or(1));
        libm::log(f64::from(uses) + 0.5)
    };
    let log_likelihood = |shift: i32| -> f64 {
        let term = |&(index, rows): &(u32, u32)| {
            f64::from(rows) * log_uses(index.checked_add_signed(shift))
        };
        used.iter().map(term).sum()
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
            refuse!(
                "it seems to count its indices {counts}; if so, give --shift-indices {shift}, and if both count alike, --shift-indices 0"
            );
        }
    }
    Ok(())
}
