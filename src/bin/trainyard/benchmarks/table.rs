//! One run of a benchmark, as far as its output describes it.

use std::time::Duration;

use trainyard::calibration::{Library, Pattern};

pub struct Table {
    /// The line of its first row.
    pub line: u64,
    pub library: Library,
    pub subject: Subject,
    pub shape: Option<Shape>,
    /// Whether the size of an allgather or an alltoall is that of one worker's part.
    pub sizes_are_parts: bool,
    /// Bytes, and their time.
    pub rows: Vec<(u64, Duration)>,
    /// The lines of rows that are cut short or have other output in them.
    pub broken: Vec<u64>,
}

#[derive(Clone, Default, PartialEq)]
pub enum Subject {
    #[default]
    Unstated,
    Known(Pattern),
    /// With the reason, which follows "it".
    Unusable(String),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub nodes: usize,
    pub workers_per_node: usize,
}

impl Table {
    pub fn new(line: u64, library: Library, subject: Subject) -> Table {
        let (rows, broken) = Default::default();
        Table { line, library, subject, shape: None, sizes_are_parts: false, rows, broken }
    }
}

/// A time in microseconds, if it is one that a benchmark can have measured.
pub fn micros(word: &str) -> Option<Duration> {
    let time = Duration::try_from_secs_f64(word.parse::<f64>().ok()? / 1e6).ok();
    time.filter(|time| !time.is_zero())
}
