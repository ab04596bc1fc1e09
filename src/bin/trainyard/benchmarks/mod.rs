//! Reading what nccl-tests and the OSU benchmarks print. `docs/network-files.md` states the rules.
//!
//! Every line goes to both readers, and each passes over what is not its own, such as a log line.

mod benchmark;
mod label;
mod nccl;
mod osu;

use std::io::BufRead;
use std::path::Path;

use trainyard::{Error, Result};

pub use self::benchmark::{Benchmark, pattern};
pub use self::label::FileLabel;
use crate::input::{Dialect, Source};

const MAX_ROWS: usize = 1_000_000;

/// The tables of a file, in their order.
pub fn read(path: &Path) -> Result<Vec<Benchmark>> {
    let source = Source::open(path, &Dialect::default())?;
    source.naming_errors(|| {
        let mut nccl = nccl::NcclReader::default();
        let mut osu = osu::OsuReader::default();
        let mut rows = 0;
        for (number, bytes) in (1..).zip(source.text()?.split(b'\n')) {
            // Only ASCII matters here, and a log line in another encoding is no reason to stop.
            let bytes = bytes?;
            let line = String::from_utf8_lossy(&bytes);
            rows += usize::from(nccl.read(number, &line) || osu.read(number, &line));
            if rows > MAX_ROWS {
                return Err(Error::other(format!(
                    "it has over {MAX_ROWS} rows, which is the limit"
                )));
            }
        }
        let mut tables = nccl.tables;
        tables.extend(osu.tables);
        tables.sort_by_key(|table| table.line);
        if tables.is_empty() {
            return Err(Error::other(
                "it has no table of times from nccl-tests or the OSU benchmarks",
            ));
        }
        Ok(tables)
    })
}
