//! The output of nccl-tests.
//!
//! A row is `size count type [redop] [root] time algbw busbw ...`, first out of place and then in
//! place. Which of `redop` and `root` it has depends on the version and on the collective.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use itertools::Itertools;

use super::{Benchmark, Clue, micros, pattern};

/// A time below this is printed with decimals, so a whole number below it is a root.
const LEAST_WHOLE_TIME: i64 = 10_000;
const CPU_TIMES: &str = "gives the CPU's time to launch each call (-C 1), not the call's time";
const MISFITS: &str = "has times that do not suit its algbw, as with -C 1";

#[derive(Default)]
pub struct NcclReader {
    pub tables: Vec<Benchmark>,
    /// Whether a row continues the last table.
    is_open: bool,
    /// The rows of that table whose time does not suit their `algbw`.
    misfits: usize,
    /// What the lines since the last table say of the next.
    preamble: Preamble,
}

#[derive(Default)]
struct Preamble {
    /// Programs such as `all_reduce_perf`. New versions name theirs; for old ones a script may have
    /// echoed its command.
    programs: BTreeSet<String>,
    /// This has each rank's host, the number of its device and that device's bus.
    devices: BTreeMap<usize, [String; 3]>,
    flaw: Option<String>,
}

impl NcclReader {
    /// Says whether the line was a row.
    pub fn read(&mut self, number: u64, line: &str) -> bool {
        let words: Vec<_> = line.split_whitespace().collect();
        if let Some((bytes, rest)) = row_start(&words) {
            self.read_row(number, bytes, rest);
            return true;
        }
        let is_device = self.preamble.note_device(&words).is_some();
        let is_header = words.contains(&"algbw") || words.contains(&"nThread");
        let is_footer = line.contains("Avg bus bandwidth") || line.contains("Out of bounds");
        let starts = line.contains("test starting");
        if is_device || is_header || is_footer || starts {
            self.is_open = false;
        }
        if starts {
            self.preamble = Preamble::default();
        } else if words.contains(&"cputime") {
            self.preamble.flaw = Some(CPU_TIMES.into());
        } else if is_footer
            && words.contains(&"FAILED")
            && let Some(table) = self.tables.last_mut()
        {
            table.flaw = Some(format!("says FAILED on line {number}"));
        }
        // NCCL's log and a launcher's last words may name a program that has already run.
        let is_settled = !self.preamble.devices.is_empty() && !self.preamble.programs.is_empty();
        if !is_settled && !line.contains("test concluded") && !line.contains("NCCL INFO") {
            self.preamble.programs.extend(programs(line));
        }
        false
    }

    fn read_row(&mut self, number: u64, bytes: u64, words: &[&str]) {
        if !std::mem::replace(&mut self.is_open, true) {
            self.tables.push(std::mem::take(&mut self.preamble).into_table(number));
            self.misfits = 0;
        }
        // Sizes too small to divide among the workers are printed as 0, and move nothing.
        let Some(table) = self.tables.last_mut().filter(|_| bytes > 0) else { return };
        let Some((time, algbw, wrong, clue)) = figures(bytes, words) else {
            return table.broken.push(number);
        };
        // Old versions print the largest error here, which stays below 1 in a sound run.
        if wrong >= 1.0 {
            table.flaw = Some(format!("has wrong results on line {number}"));
        }
        // Old versions leave a worker's own part out of `algbw`, which is half of the size at most.
        // If the rate is further off, the time is in another unit or is of something else.
        if clue.rate > 2.02 * (algbw + 0.01) || algbw > 1.1 * clue.rate + 0.01 {
            self.misfits += 1;
            if self.misfits > 1 {
                table.flaw.get_or_insert(MISFITS.into());
            }
            return table.broken.push(number);
        }
        table.rows.push((bytes, time));
        if table.clue.is_none_or(|best| best.rate < clue.rate) {
            table.clue = Some(clue);
        }
    }
}

/// The names before `_perf`.
fn programs(line: &str) -> impl Iterator<Item = String> {
    const OTHERS: [&str; 5] = ["reduce", "gather", "scatter", "hypercube", "alltoallv"];
    let words = line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter_map(|word| Some(word.split_once("_perf")?.0));
    names.filter(|name| pattern(name).is_ok() || OTHERS.contains(name)).map(str::to_owned)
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

/// The time, the `algbw` and the number of wrong results out of place, and the row's clue.
fn figures(bytes: u64, mut words: &[&str]) -> Option<(Duration, f64, f64, Clue)> {
    let mut reduces = None;
    if words.first()?.chars().all(|c| c.is_ascii_alphabetic()) {
        reduces = Some(words.split_off_first()? != &"none");
    }
    if words.first()?.parse::<i64>().is_ok_and(|root| root < LEAST_WHOLE_TIME) {
        words = &words[1..];
    }
    let [time, algbw, busbw, rest @ ..] = words else { return None };
    let time = micros(time)?;
    let wrong = rest.first().and_then(|count| count.parse().ok()).unwrap_or(0.0);
    let rate = bytes as f64 / time.as_nanos() as f64;
    Some((time, algbw.parse().ok()?, wrong, Clue { rate, busbw: busbw.parse().ok()?, reduces }))
}

impl Preamble {
    /// Takes in `Rank 3 [Group 0] Pid 1887 on HOST device 3 [BUS] ...`, if the line is that.
    fn note_device(&mut self, words: &[&str]) -> Option<()> {
        let words = &words[words.iter().position(|word| word.ends_with("Rank"))?..];
        let on = words.iter().position(|&word| word == "on")?;
        let [_, host, "device", device, bus, ..] = words[on..] else { return None };
        self.devices.insert(words[1].parse().ok()?, [host, device, bus].map(str::to_owned));
        if matches!(*words, [_, _, "Group", group, ..] if group != "0") {
            self.flaw = Some("times several groups at once".into());
        }
        Some(())
    }

    /// The number of workers in each node.
    ///
    /// nccl-tests cuts a host's name at its first dot, so `gpu.a` and `gpu.b` look alike. But no two
    /// ranks share a device, so one that comes again under the same name is in another node.
    fn workers_by_node(&self) -> Vec<usize> {
        // A launcher that shows each rank only its own GPU makes them all device 0.
        let are_numbered = self.devices.values().any(|[_, device, _]| device != "0");
        let devices = self.devices.values();
        let uses = devices
            .counts_by(|[host, number, bus]| (host, if are_numbered { number } else { bus }));
        // The n-th use of a device is in the n-th node of that name.
        let nodes =
            uses.into_iter().flat_map(|((host, _), uses)| (0..uses).map(move |n| (host, n)));
        nodes.sorted().dedup_with_count().map(|(workers, _)| workers).collect()
    }

    fn into_table(self, line: u64) -> Benchmark {
        let mut table = Benchmark { line, flaw: self.flaw.clone(), ..Benchmark::default() };
        if let [program] = Vec::from_iter(&self.programs)[..] {
            table.pattern = pattern(program).ok();
            if table.pattern.is_none() {
                table.flaw = Some(format!("times {program}, which the model does not have"));
            }
        }
        // A list with gaps has lost lines, and does not tell the shape.
        if self.devices.last_key_value().is_some_and(|(&last, _)| last == self.devices.len() - 1) {
            let workers = self.workers_by_node();
            table.shape = Some((workers.len(), workers[0]));
            if !workers.iter().all_equal() {
                table.flaw.get_or_insert("has more workers in some nodes than in others".into());
            }
        }
        table
    }
}
