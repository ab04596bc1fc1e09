//! Reading what nccl-tests and the OSU benchmarks print. `docs/network-files.md` states the rules.
//!
//! Every line goes to both readers, and each passes over what is not its own, such as a log line.

mod nccl;
mod osu;

use std::io::BufRead;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use trainyard::calibration::Pattern::{self, *};

use crate::cli::input::{Dialect, InputFile};

const MAX_ROWS: usize = 1_000_000;

/// The names of the patterns, in lower case and without `-` or `_`.
const NAMES: [(Pattern, &[&str]); 6] = [
    (Allreduce, &["allreduce"]),
    (Allgather, &["allgather"]),
    (ReduceScatter, &["reducescatter"]),
    (Alltoall, &["alltoall", "alltoall personalized exchange"]),
    (Broadcast, &["broadcast", "bcast"]),
    (Message, &["message", "sendrecv", "p2p"]),
];

/// A table of times by size, and what the lines round it say.
#[derive(Default)]
pub struct Benchmark {
    /// The line of its first row.
    pub line: u64,
    /// Whether it timed MPI, and not NCCL.
    pub is_mpi: bool,
    pub pattern: Option<Pattern>,
    /// The number of nodes, and of workers in each.
    pub shape: Option<(usize, usize)>,
    /// Why its times cannot be used, in words that follow "it".
    pub flaw: Option<String>,
    /// Whether the size of an allgather or an alltoall is that of one worker's part.
    pub sizes_are_parts: bool,
    /// Each size in bytes, with its time.
    pub rows: Vec<(u64, Duration)>,
    /// The lines of rows that are cut short or have other output in them.
    pub broken: Vec<u64>,
    /// The clue of the row with the highest rate, which has the most digits.
    pub clue: Option<Clue>,
}

/// What a row of nccl-tests gives away of its collective and of the number of workers.
#[derive(Clone, Copy)]
pub struct Clue {
    /// The size over the time, in GB/s. Only new versions print this as `algbw` for all collectives.
    pub rate: f64,
    pub busbw: f64,
    /// Whether its `redop` column names an operation, if it has that column.
    pub reduces: Option<bool>,
}

impl Clue {
    /// Why the row cannot come from `pattern` on so many workers, if it cannot.
    pub fn contradiction(self, pattern: Pattern, workers: usize) -> Option<String> {
        let others = (workers as f64 - 1.0) / workers as f64;
        let factor = match pattern {
            Allreduce => 2.0 * others,
            Allgather | ReduceScatter | Alltoall => others,
            _ => 1.0,
        };
        // The margin allows for the rounding of `busbw` and of the time.
        if (self.busbw - factor * self.rate).abs() > 0.006 + 0.002 * self.busbw {
            let found = self.busbw / self.rate;
            return Some(format!("its busbw is {found:.3} times its algbw, not {factor:.3} times"));
        }
        match (pattern, self.reduces?) {
            (Allreduce | ReduceScatter, false) => Some("it has no redop".into()),
            (Allgather | Alltoall | Broadcast, true) => Some("it has a redop".into()),
            _ => None,
        }
    }

    /// Whether the row suits only one pattern on so many workers.
    pub fn is_conclusive(self, workers: usize) -> bool {
        let suits = |(pattern, _): &&(Pattern, _)| self.contradiction(*pattern, workers).is_none();
        NAMES.iter().filter(suits).count() == 1
    }
}

/// The pattern that a user, a program's name or a title calls `name`.
pub fn pattern(name: &str) -> Result<Pattern, &'static str> {
    let name = name.to_lowercase().replace(['-', '_'], "");
    let found = NAMES.iter().find(|(_, names)| names.contains(&&*name));
    found.map(|(pattern, _)| *pattern).ok_or(
        "a collective is allreduce, allgather, reduce-scatter, alltoall, broadcast or message",
    )
}

/// A time in microseconds, if it is one that a benchmark can have measured.
fn micros(word: &str) -> Option<Duration> {
    let time = Duration::try_from_secs_f64(word.parse::<f64>().ok()? / 1e6).ok();
    time.filter(|time| !time.is_zero())
}

/// The tables of a file, in their order.
pub fn read(path: &Path) -> Result<Vec<Benchmark>> {
    let source = InputFile::open(path, &Dialect::default())?;
    tables(&source).context(source.name)
}

fn tables(source: &InputFile) -> Result<Vec<Benchmark>> {
    let mut nccl = nccl::NcclReader::default();
    let mut osu = osu::OsuReader::default();
    let mut rows = 0;
    for (number, bytes) in (1..).zip(source.text()?.split(b'\n')) {
        // Only ASCII matters here, and a log line in another encoding is no reason to stop.
        let bytes = bytes?;
        let line = String::from_utf8_lossy(&bytes);
        rows += usize::from(nccl.read(number, &line) || osu.read(number, &line));
        ensure!(rows <= MAX_ROWS, "it has over {MAX_ROWS} rows, which is the limit");
    }
    let mut tables = nccl.tables;
    tables.extend(osu.tables);
    tables.sort_by_key(|table| table.line);
    ensure!(!tables.is_empty(), "it has no table of times from nccl-tests or the OSU benchmarks");
    Ok(tables)
}
