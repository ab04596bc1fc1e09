//! The output of the OSU micro-benchmarks: a title, a header that begins with `# Size`, and rows
//! that begin with a size and its mean latency. It never says how many workers took part.

use itertools::Itertools;
use trainyard::calibration::Pattern;

use super::{Benchmark, micros, pattern};

#[derive(Default)]
pub struct OsuReader {
    pub tables: Vec<Benchmark>,
    title: String,
    /// The header of the table that is being read.
    header: Option<SizeHeader>,
}

struct SizeHeader {
    /// What a launcher put before the header, and so puts before each row in some form.
    prefix: String,
    has_latency: bool,
    has_rows: bool,
}

impl OsuReader {
    /// Says whether the line was a row.
    pub fn read(&mut self, number: u64, line: &str) -> bool {
        if let Some((prefix, comment)) = line.split_once('#') {
            let words: Vec<_> = comment.split_whitespace().collect();
            match words[..] {
                ["OSU", ..] => {
                    self.title = words.join(" ");
                    self.header = None;
                }
                ["Size", ..] => {
                    let has_latency = matches!(
                        words[1..],
                        ["Latency", "(us)", ..] | ["Latency(us)", ..] | ["Avg", "Latency(us)", ..]
                    );
                    let prefix = prefix.to_owned();
                    self.header = Some(SizeHeader { prefix, has_latency, has_rows: false });
                }
                _ => {}
            }
            return false;
        }
        let Some(header) = &mut self.header else { return false };
        let mut words = without_prefix(line, &header.prefix).split_whitespace();
        let Some(bytes) = words.next().and_then(|size| size.parse().ok()) else { return false };
        let figure = words.next().filter(|word| word.contains('.') && word.parse::<f64>().is_ok());
        let is_column =
            |word: &str| word.parse::<f64>().is_ok() || word == "Pass" || word == "Fail";
        let time = figure.filter(|_| words.all(is_column)).and_then(micros);
        if time.is_some() && !std::mem::replace(&mut header.has_rows, true) {
            self.tables.push(table(number, &std::mem::take(&mut self.title), header.has_latency));
        }
        let Some(table) = self.tables.last_mut().filter(|_| header.has_rows) else { return false };
        if line.trim_end().ends_with("Fail") {
            table.flaw = Some("failed its validation".into());
        }
        match time {
            Some(time) => table.rows.push((bytes, time)),
            None => table.broken.push(number),
        }
        true
    }
}

/// A prefix may hold a time, so it is known by its number of words and by how it ends.
fn without_prefix<'a>(mut line: &'a str, prefix: &str) -> &'a str {
    let (words, joined) = prefix.rsplit_once(char::is_whitespace).unwrap_or(("", prefix));
    for _ in words.split_whitespace() {
        line = line.trim_start().split_once(char::is_whitespace).map_or("", |split| split.1);
    }
    let Some(mark) = joined.chars().last() else { return line };
    let marks = joined.matches(mark).count();
    line.splitn(marks + 1, mark).nth(marks).unwrap_or("")
}

fn table(line: u64, title: &str, has_latency: bool) -> Benchmark {
    // "OSU MPI-CUDA Allreduce Latency Test v7.5" is the benchmark "allreduce latency".
    let words = title.split(' ').skip(1).take_while(|&word| word != "Test");
    let is_library =
        |word: &&str| ["MPI", "NCCL", "RCCL"].contains(&word.split('-').next().unwrap_or(""));
    let name = words.skip_while(is_library).join(" ").to_lowercase();
    let pattern = match name.strip_suffix("latency") {
        Some("") => Some(Pattern::Message),
        collective => collective.and_then(|name| pattern(name.trim()).ok()),
    };
    let flaw = if pattern.is_none() && !name.is_empty() {
        Some(format!("is the {name:?} test, which times nothing that the model has"))
    } else {
        (!has_latency).then(|| "has no column of latencies".into())
    };
    let is_mpi = !title.contains("CCL");
    Benchmark { line, is_mpi, pattern, flaw, sizes_are_parts: true, ..Benchmark::default() }
}
