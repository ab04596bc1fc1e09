//! The ranges of the settings. Within them no count overflows, and a search ends soon.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::{Error, Result};

/// The most GPUs in a cluster.
pub const MAX_GPUS: usize = 1 << 17;
pub const MAX_CLUSTERS: usize = 64;
pub const MAX_LAYERS: usize = 1024;
pub const MAX_HEADS: usize = 4096;
pub const MAX_EXPERTS: usize = 1 << 16;
pub const MAX_PARAMETERS: f64 = 1e17;
pub const MAX_HIDDEN: usize = 1 << 17;
/// This holds for a feed-forward layer, a vocabulary, a sequence and a batch.
pub const MAX_LENGTH: usize = 1 << 24;

/// Refuses a setting that is given and lies outside its range.
pub fn within<T: PartialOrd + Display>(
    name: &str,
    value: impl Into<Option<T>>,
    range: RangeInclusive<T>,
) -> Result<()> {
    let Some(value) = value.into().filter(|value| !range.contains(value)) else { return Ok(()) };
    let (least, most) = range.into_inner();
    Err(Error::invalid(format!("`{name}` is {value}; it must be from {least} to {most}")))
}
