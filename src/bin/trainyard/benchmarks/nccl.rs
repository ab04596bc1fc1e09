//! The output of nccl-tests.
//!
//! A row is `size count type [redop] [root] time algbw busbw ...`, first out of place and then in
//! place. Which of `redop` and `root` it has depends on the version and on the collective.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use trainyard::calibration::{Library, Pattern};

use super::table::{Shape, Subject, Table, micros};

/// A time below this is printed with decimals, so a whole number below it is a root.
const LEAST_WHOLE_TIME: i64 = 10_000;

#[derive(Default)]
pub struct Reader {
    tables: Vec<Table>,
    /// Whether a row continues the last table.
    is_open: bool,
    /// What the lines since the last table say of the next.
    preamble: Preamble,
}

#[derive(Default)]
struct Preamble {
    /// Programs such as `all_reduce_perf`. New versions name theirs; for old ones a script may have
    /// echoed its command.
    programs: BTreeSet<String>,
    hosts_by_rank: BTreeMap<usize, String>,
    has_groups: bool,
}

impl Reader {
    /// Says whether the line was a row.
    pub fn read(&mut self, number: u64, line: &str) -> bool {
        let words: Vec<_> = line.split_whitespace().collect();
        if let Some((bytes, rest)) = row_start(&words) {
            if !std::mem::replace(&mut self.is_open, true) {
                self.tables.push(std::mem::take(&mut self.preamble).into_table(number));
            }
            let table = self.tables.last_mut().expect("a table is open");
            match row_time(bytes, rest) {
                // Sizes too small to divide among the workers are printed as 0, and move nothing.
                _ if bytes == 0 => {}
                Some(time) => table.rows.push((bytes, time)),
                None => table.broken.push(number),
            }
            return true;
        }
        let is_device = self.preamble.note_device(&words).is_some();
        let is_header = words.contains(&"algbw") || words.contains(&"nThread");
        let starts = line.contains("test starting");
        if is_device || is_header || starts || line.contains("Avg bus bandwidth") {
            self.is_open = false;
        }
        if starts {
            self.preamble = Preamble::default();
        }
        // NCCL's log and a launcher's last words may name a program that has already run.
        let is_settled =
            !self.preamble.hosts_by_rank.is_empty() && !self.preamble.programs.is_empty();
        if !is_settled && !line.contains("test concluded") && !line.contains("NCCL INFO") {
            self.preamble.programs.extend(programs(line));
        }
        false
    }

    pub fn into_tables(self) -> Vec<Table> {
        self.tables
    }
}

/// The names before `_perf`.
fn programs(line: &str) -> impl Iterator<Item = String> {
    const OTHERS: [&str; 5] = ["reduce", "gather", "scatter", "hypercube", "alltoallv"];
    let words = line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter_map(|word| Some(word.split_once("_perf")?.0));
    names.filter(|name| pattern(name).is_some() || OTHERS.contains(name)).map(str::to_owned)
}

fn pattern(program: &str) -> Option<Pattern> {
    match program {
        "all_reduce" => Some(Pattern::Allreduce),
        "all_gather" => Some(Pattern::Allgather),
        "reduce_scatter" => Some(Pattern::ReduceScatter),
        "alltoall" => Some(Pattern::Alltoall),
        "broadcast" => Some(Pattern::Broadcast),
        "sendrecv" => Some(Pattern::Message),
        _ => None,
    }
}

/// The size, and the words after the type. A launcher's prefix may come before the size, even
/// without a space.
fn row_start<'a>(words: &'a [&'a str]) -> Option<(u64, &'a [&'a str])> {
    let is_type = |word: &str| {
        let name = word.trim_end_matches(|c: char| c.is_ascii_digit());
        ["int", "uint", "half", "float", "double", "bfloat", "f8e4m", "f8e5m", "fp8_e4m", "fp8_e5m"]
            .contains(&name)
    };
    words.windows(3).enumerate().find_map(|(at, three)| {
        three[1].parse::<u64>().ok().filter(|_| is_type(three[2]))?;
        let size = three[0].rsplit([':', ']', '>', '|']).next()?;
        Some((size.parse().ok()?, &words[at + 3..]))
    })
}

/// The time out of place.
fn row_time(bytes: u64, mut words: &[&str]) -> Option<Duration> {
    if words.first()?.chars().all(|c| c.is_ascii_alphabetic()) {
        words = &words[1..];
    }
    if words.first()?.parse::<i64>().is_ok_and(|root| root < LEAST_WHOLE_TIME) {
        words = &words[1..];
    }
    let [time, algbw, busbw, ..] = words else { return None };
    let (time, algbw) = (micros(time)?, busbw.parse::<f64>().and(algbw.parse::<f64>()).ok()?);
    // The rate in GB/s is about the size over the time. If it is far from that, the time is in
    // another unit or is another column.
    let rate = bytes as f64 / time.as_nanos() as f64;
    (rate < 10.0 * (algbw + 0.01) && algbw < 10.0 * (rate + 0.01)).then_some(time)
}

impl Preamble {
    /// Takes in `Rank 3 [Group 0] Pid 1887 on HOST device ...`, if the line is that.
    fn note_device(&mut self, words: &[&str]) -> Option<()> {
        let words = &words[words.iter().position(|word| word.ends_with("Rank"))?..];
        let (rank, group, host) = match *words {
            [_, rank, "Group", group, "Pid", _, "on", host, "device", ..] => (rank, group, host),
            [_, rank, "Pid", _, "on", host, "device", ..] => (rank, "0", host),
            _ => return None,
        };
        self.hosts_by_rank.insert(rank.parse().ok()?, host.to_owned());
        self.has_groups |= group != "0";
        Some(())
    }

    fn into_table(self, line: u64) -> Table {
        let subject = match Vec::from_iter(&self.programs)[..] {
            [program] => pattern(program).map_or_else(
                || Subject::Unusable(format!("times {program}, which the model does not have")),
                Subject::Known,
            ),
            _ => Subject::Unstated,
        };
        let mut table = Table::new(line, Library::Nccl, subject);
        let mut counts = BTreeMap::new();
        self.hosts_by_rank.values().for_each(|host| *counts.entry(host).or_insert(0) += 1);
        let ranks = self.hosts_by_rank.len();
        // A list with gaps has lost lines, and does not tell the shape.
        if self.hosts_by_rank.last_key_value().is_some_and(|(&last, _)| last == ranks - 1) {
            let shape = Shape { nodes: counts.len(), workers_per_node: ranks / counts.len() };
            table.shape = Some(shape);
            if counts.values().any(|&count| count != shape.workers_per_node) {
                table.subject =
                    Subject::Unusable("has more workers in some nodes than in others".into());
            }
        }
        if self.has_groups {
            table.subject = Subject::Unusable("times several groups at once".into());
        }
        table
    }
}
