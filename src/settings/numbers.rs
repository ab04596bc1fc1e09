//! Times, shares, and the checks of numbers that the settings have in common.

use std::ops::Range;
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result, require};

/// The most workers in a run, and the most shards in a table.
pub(super) const MAX_ACTORS: usize = 1_000_000;

/// A time since the run began, or a length of time.
pub(crate) type Nanos = u64;

/// Lengths of over 584 years count as that long.
pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

/// Part `index` of `0..len` in `parts` balanced parts, the longer ones first.
pub(crate) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

pub(crate) fn check_rank(rank: usize, workers: usize) -> Result<(), String> {
    if rank < workers {
        return Ok(());
    }
    Err(format!("there is no rank {rank}; the ranks are 0 to {}", workers - 1))
}

pub(crate) fn check_count(what: &str, count: usize) -> Result<()> {
    if count > MAX_ACTORS {
        let message = format!("{count} {what} were asked for; the limit is {MAX_ACTORS}");
        return Err(Error::new(ErrorKind::Limit, message));
    }
    require(count > 0, || format!("0 {what} were asked for; there must be at least one"))
}

pub(crate) fn check_factor(what: &str, factor: f64) -> Result<()> {
    let is_valid = factor.is_finite() && factor >= 0.0;
    require(is_valid, || format!("{what} is {factor}; it must be finite and not negative"))
}
