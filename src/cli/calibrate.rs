//! `trainyard calibrate`: a network file from the output of benchmarks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use trainyard::calibration::{self, Calibration, Library, Measurement, Pattern, TableFit};

use crate::cli::benchmarks::{self, Benchmark};
use crate::cli::text::TextTable;
use crate::cli::training::scenario::MAX_WORKERS;
use crate::cli::{output, units};

/// The most notes on single tables that are printed.
const MOST_NOTES: usize = 20;
const LABELS: &str = "Keep one kind of benchmark in each file, and give each file its own label, \
    as in allreduce:4x8=a.txt allgather:2x8=b.txt";

const EXAMPLES: &str = "\
Examples:
  trainyard calibrate one-node.txt four-nodes.txt --output cluster.json
  trainyard calibrate osu.txt --nodes 16 --workers-per-node 1 --output cluster.json
  trainyard calibrate allreduce:4x8=a.txt allgather:2x8=b.txt --output cluster.json
  trainyard compare --network cluster.json --workers 64";

/// The arguments of `trainyard calibrate`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct CalibrateArgs {
    /// What nccl-tests or the OSU benchmarks printed. A label such as allgather=, 4x8= (nodes by
    /// workers in each) or allgather:4x8= says for one file what the flags say for all
    #[arg(value_name = "[LABEL=]FILE", required = true)]
    files: Vec<PathBuf>,
    /// Write the network here, for --network or `Network::load`
    #[arg(long, value_name = "FILE.json")]
    output: PathBuf,
    /// What was timed, where a file does not say: allreduce, allgather, reduce-scatter, alltoall,
    /// broadcast or message
    #[arg(long, value_name = "NAME", value_parser = benchmarks::pattern)]
    collective: Option<Pattern>,
    /// The nodes that took part, where a file does not say
    #[arg(long, value_name = "N", value_parser = units::count::<MAX_WORKERS>)]
    nodes: Option<usize>,
    /// The size of a node; also the workers that took part in each, where a file does not say
    /// [default: the most that a file has]
    #[arg(long, value_name = "N", value_parser = units::count::<MAX_WORKERS>)]
    workers_per_node: Option<usize>,
}

/// A file, and what the user says before its name of the tables that do not say so themselves.
struct LabelledFile<'a> {
    path: &'a Path,
    pattern: Option<Pattern>,
    /// The number of nodes, and of workers in each.
    shape: Option<(usize, usize)>,
}

impl<'a> LabelledFile<'a> {
    /// Reads `allgather=FILE`, `4x8=FILE` or `allgather:4x8=FILE`. The name of a file that exists
    /// has no label.
    fn parse(argument: &'a Path) -> Result<Self> {
        let mut file = Self { path: argument, pattern: None, shape: None };
        let halves = argument.to_str().and_then(|text| text.split_once('='));
        let Some((label, name)) = halves.filter(|_| !argument.exists()) else { return Ok(file) };
        let count = |text| units::count::<MAX_WORKERS>(text).ok();
        for word in label.split(':') {
            let sides = word.split_once(['x', 'X', '×']);
            match (benchmarks::pattern(word), sides.and_then(|(a, b)| count(a).zip(count(b)))) {
                (Ok(pattern), _) if file.pattern.is_none() => file.pattern = Some(pattern),
                (_, Some(shape)) if file.shape.is_none() => file.shape = Some(shape),
                _ => bail!(
                    "there is no file {label}={name}, and {label:?} is no label such as allgather, \
                     4x8 or allgather:4x8"
                ),
            }
        }
        Ok(Self { path: Path::new(name), ..file })
    }
}

/// What the files hold.
#[derive(Default)]
struct Readings<'a> {
    measurements: Vec<Measurement>,
    has_nccl: bool,
    has_mpi: bool,
    most_in_a_node: usize,
    /// The file of each pattern and shape that rests on the flags alone.
    unconfirmed: BTreeMap<(Pattern, usize, usize), &'a Path>,
}

/// Writes the network, and returns what belongs on standard output.
pub fn run(args: &CalibrateArgs) -> Result<String> {
    let files: Vec<_> = args.files.iter().map(|file| LabelledFile::parse(file)).try_collect()?;
    output::check([&args.output], files.iter().map(|file| file.path))?;
    let mut readings = Readings::default();
    let mut notes = Vec::new();
    for file in &files {
        for table in benchmarks::read(file.path)? {
            let place = format!("{}, line {}", file.path.display(), table.line);
            let own = readings.add(table, file, args).context(place.clone())?;
            notes.extend(own.iter().map(|note| format!("{place}: {note}.")));
        }
    }
    let Readings { measurements, has_nccl, has_mpi, most_in_a_node, .. } = readings;
    if notes.len() > MOST_NOTES {
        let more = notes.drain(MOST_NOTES..).count();
        notes.push(format!("There are {more} more such notes."));
    }
    ensure!(!measurements.is_empty(), "no table can be used\n{}", notes.join("\n"));
    if has_nccl && has_mpi {
        notes
            .push("NCCL's times and MPI's are mixed, and are fitted as if all were NCCL's.".into());
    }
    if args.workers_per_node.is_none() {
        let size = units::show_count(most_in_a_node, "worker");
        notes.push(format!(
            "A node is taken to hold {size}, the most in any table; --workers-per-node sets it."
        ));
    }
    let library = if has_nccl { Library::Nccl } else { Library::Mpi };
    let node_size = args.workers_per_node.unwrap_or(most_in_a_node);
    let fitted = calibration::fit(&measurements, library, node_size)?;
    output::replace_with(&args.output, |draft| Ok(fitted.network.save(draft)?))?;
    Ok(format!("{}\n\nWrote {}.", summary(&fitted, &notes), args.output.display()))
}

impl<'a> Readings<'a> {
    /// Takes in a table of `file`, and returns the notes on it. What the table says of
    /// itself comes first, then the file's label, and then the flags.
    fn add(
        &mut self,
        table: Benchmark,
        file: &LabelledFile<'a>,
        args: &CalibrateArgs,
    ) -> Result<Vec<String>> {
        let alone = (table.shape == Some((1, 1))).then_some("has only one worker");
        if let Some(flaw) = table.flaw.as_deref().or(alone) {
            return Ok(vec![format!("this table is left out, since it {flaw}")]);
        }
        let name = file.path.display();
        let own_pattern = table.pattern.or(file.pattern);
        let Some(pattern) = own_pattern.or(args.collective) else {
            bail!(
                "this table does not say what it times; label the file, as in \
                 allreduce={name}, or give --collective for all files"
            );
        };
        let own_shape = table.shape.or(file.shape);
        let Some((nodes, each)) = own_shape.or(args.nodes.zip(args.workers_per_node)) else {
            bail!(
                "this table does not say who took part in its {pattern}; label the file, as in \
                 4x8={name}, or give --nodes and --workers-per-node for all files"
            );
        };
        let workers = nodes * each;
        let taken = match (pattern, nodes) {
            (Pattern::Message, 1) => "message inside a node".to_owned(),
            (Pattern::Message, _) => "message between two nodes".to_owned(),
            _ => format!("{pattern} on {nodes} × {each} workers"),
        };
        ensure!(workers > 1, "one node of one worker has no traffic");
        if let Some(size) = args.workers_per_node.filter(|&size| each > size) {
            bail!("this table has {each} workers in a node, but --workers-per-node is {size}");
        }

        let mut notes = Vec::new();
        if table.pattern.is_none() || table.shape.is_none() {
            if let Some(why) = table.clue.and_then(|clue| clue.contradiction(pattern, workers)) {
                bail!("this table cannot be {taken}, since {why}. {LABELS}");
            }
            notes.push(format!("as you say, this table is taken as {taken}"));
        }
        // Two files that only the flags make alike may well be two different benchmarks.
        let is_confirmed = match table.clue {
            Some(clue) => own_pattern.is_some() || clue.is_conclusive(workers),
            None => own_pattern.is_some() && own_shape.is_some(),
        };
        if !is_confirmed
            && let Some(other) = self.unconfirmed.insert((pattern, nodes, each), file.path)
            && other != file.path
        {
            let other = other.display();
            bail!(
                "the flags make both this table and one of {other} {taken}, and neither \
                 file confirms that. {LABELS}"
            );
        }
        if let (Some(first), count) = (table.broken.first(), table.broken.len()) {
            let which = format!("{count}, from line {first}");
            notes.push(format!("rows that cannot be read are left out ({which})"));
        }

        let is_in_parts = matches!(pattern, Pattern::Allgather | Pattern::Alltoall);
        let parts = if is_in_parts && table.sizes_are_parts { workers as u64 } else { 1 };
        for (bytes, time) in table.rows {
            let bytes = bytes.saturating_mul(parts);
            self.measurements.push(Measurement::new(pattern, nodes, each, bytes, time));
            self.has_mpi |= table.is_mpi;
            self.has_nccl |= !table.is_mpi;
            self.most_in_a_node = self.most_in_a_node.max(each);
        }
        Ok(notes)
    }
}

fn summary(fitted: &Calibration, notes: &[String]) -> String {
    let mut rows = Vec::new();
    for TableFit { pattern, nodes, workers_per_node: each, errors, .. } in &fitted.tables {
        rows.push((pattern.to_string(), format!("{nodes} × {each}"), errors.clone()));
    }
    rows.push(("all".into(), String::new(), rows.iter().flat_map(|row| row.2.clone()).collect()));
    let percentile = |errors: &[f64], share: f64| {
        let sorted = errors.iter().copied().sorted_by(f64::total_cmp).collect_vec();
        units::show_percent(sorted[(share * errors.len() as f64).ceil() as usize - 1], 1)
    };
    let mut table = TextTable::new(&rows);
    table.add("collective", |(name, ..)| name.clone());
    table.add("nodes × workers", |(_, shape, _)| shape.clone());
    table.add("sizes", |(.., errors)| errors.len());
    table.add("median", |(.., errors)| percentile(errors, 0.5));
    table.add("90th percentile", |(.., errors)| percentile(errors, 0.9));

    let section = |title, lines: String| format!("{title}\n{lines}").replace('\n', "\n  ");
    let title =
        "The error of the fitted formulas. On these shapes the measured times are used instead.";
    let mut sections =
        vec![section("Fitted:", fitted.figures.join("\n")), section(title, table.to_string())];
    if let assumed @ [_, ..] = &[notes, &fitted.assumptions].concat()[..] {
        sections.push(section("Assumed:", assumed.join("\n")));
    }
    sections.join("\n\n")
}
