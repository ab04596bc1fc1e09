//! The most that a data file may hold. `docs/data-files.md` lists the same figures.

/// This counts the bytes of a file after unpacking. Row numbers and offsets fit in 32 bits because of this.
pub const BYTES: u64 = 4 << 30;
pub const LINE_BYTES: usize = 16 << 20;
/// Past `FREELY_UNPACKED` bytes, gzip may unpack to this many times what was read of it.
pub const PACKING: u64 = 100;
pub const FREELY_UNPACKED: u64 = 64 << 20;
pub const COLUMNS: usize = 100_000;
/// This counts the different values in one text column.
pub const CATEGORIES: usize = 100_000;
pub const CLASSES: usize = 10_000;
pub const FEATURES: usize = 1 << 24;
/// The weights are the features times the classes.
pub const WEIGHTS: usize = 1 << 26;
