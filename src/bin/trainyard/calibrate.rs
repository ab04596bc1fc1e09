//! `trainyard calibrate`: a network file from the output of benchmarks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use trainyard::calibration::{self, Calibration, Library, Measurement, Pattern};
use trainyard::{Error, Result};

use crate::benchmarks::{self, Benchmark, FileLabel};
use crate::output;
use crate::text::TextTable;
use crate::training::scenario::MAX_WORKERS;
use crate::units;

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

/// What the files hold.
#[derive(Default)]
struct Readings<'a> {
    measurements: Vec<Measurement>,
    has_nccl: bool,
    has_mpi: bool,
    most_in_a_node: usize,
    /// The file of each pattern and shape that rests on the flags alone.
    unconfirmed: BTreeMap<(Pattern, usize, usize), &'a Path>,
    /// What was left out, or taken from the flags.
    notes: Vec<String>,
}

/// Writes the network, and returns what belongs on standard output.
pub fn run(args: &CalibrateArgs) -> Result<String> {
    let files = args.files.iter().map(|file| FileLabel::split(file)).collect::<Result<Vec<_>>>()?;
    output::check([&args.output], files.iter().map(|(_, path)| path))?;
    let mut readings = Readings::default();
    for (label, path) in files {
        for table in benchmarks::read(path)? {
            let place = format!("{}, line {}", path.display(), table.line);
            let notes = readings.add(table, path, label, args);
            for note in notes.map_err(|why| Error::other(format!("{place}: {why}")))? {
                readings.notes.push(format!("{place}: {note}."));
            }
        }
    }
    let Readings { measurements, has_nccl, has_mpi, most_in_a_node, mut notes, .. } = readings;
    if notes.len() > MOST_NOTES {
        let more = notes.drain(MOST_NOTES..).count();
        notes.push(format!("There are {more} more such notes."));
    }
    if measurements.is_empty() {
        return Err(Error::other(format!("no table can be used\n{}", notes.join("\n"))));
    } else if has_nccl && has_mpi {
        notes
            .push("NCCL's times and MPI's are mixed, and are fitted as if all were NCCL's.".into());
    }
    if args.workers_per_node.is_none() {
        notes.push(format!(
            "A node is taken to hold {}, the most in any table; --workers-per-node sets it.",
            units::show_workers(most_in_a_node)
        ));
    }
    let library = if has_nccl { Library::Nccl } else { Library::Mpi };
    let node_size = args.workers_per_node.unwrap_or(most_in_a_node);
    let fitted = calibration::fit(&measurements, library, node_size)?;
    output::replace_with(&args.output, |draft| fitted.network.save(draft))?;
    Ok(format!("{}\n\nWrote {}.", summary(&fitted, &notes), args.output.display()))
}

impl<'a> Readings<'a> {
    /// Takes in a table of the file at `path`, and returns the notes on it. What the table says of
    /// itself comes first, then the file's label, and then the flags.
    fn add(
        &mut self,
        table: Benchmark,
        path: &'a Path,
        label: FileLabel,
        args: &CalibrateArgs,
    ) -> Result<Vec<String>, String> {
        let alone = (table.shape == Some((1, 1))).then_some("has only one worker");
        if let Some(flaw) = table.flaw.as_deref().or(alone) {
            return Ok(vec![format!("this table is left out, since it {flaw}")]);
        }
        let file = path.display();
        let own_pattern = table.pattern.or(label.pattern);
        let pattern = own_pattern.or(args.collective).ok_or_else(|| {
            format!(
                "this table does not say what it times; label the file, as in \
                 allreduce={file}, or give --collective for all files"
            )
        })?;
        let own_shape = table.shape.or(label.shape);
        let (nodes, each) =
            own_shape.or(args.nodes.zip(args.workers_per_node)).ok_or_else(|| {
                format!(
                    "this table does not say who took part in its {pattern}; label the file, as in \
                     4x8={file}, or give --nodes and --workers-per-node for all files"
                )
            })?;
        let workers = nodes * each;
        let taken = match (pattern, nodes) {
            (Pattern::Message, 1) => "message inside a node".to_owned(),
            (Pattern::Message, _) => "message between two nodes".to_owned(),
            _ => format!("{pattern} on {nodes} × {each} workers"),
        };
        if workers == 1 {
            return Err("one node of one worker has no traffic".into());
        } else if let Some(size) = args.workers_per_node.filter(|&size| each > size) {
            return Err(format!(
                "this table has {each} workers in a node, but --workers-per-node is {size}"
            ));
        }

        let mut notes = Vec::new();
        if table.pattern.is_none() || table.shape.is_none() {
            if let Some(why) = table.clue.and_then(|clue| clue.contradiction(pattern, workers)) {
                return Err(format!("this table cannot be {taken}, since {why}. {LABELS}"));
            }
            notes.push(format!("as you say, this table is taken as {taken}"));
        }
        // Two files that only the flags make alike may well be two different benchmarks.
        let is_confirmed = match table.clue {
            Some(clue) => own_pattern.is_some() || clue.is_conclusive(workers),
            None => own_pattern.is_some() && own_shape.is_some(),
        };
        if !is_confirmed
            && let Some(other) = self.unconfirmed.insert((pattern, nodes, each), path)
            && other != path
        {
            let other = other.display();
            return Err(format!(
                "the flags make both this table and one of {other} {taken}, and neither \
                 file confirms that. {LABELS}"
            ));
        }
        if let Some(first) = table.broken.first() {
            let count = table.broken.len();
            notes.push(format!(
                "rows that cannot be read are left out ({count}, from line {first})"
            ));
        }

        let is_in_parts = matches!(pattern, Pattern::Allgather | Pattern::Alltoall);
        let parts = if is_in_parts && table.sizes_are_parts { workers as u64 } else { 1 };
        for (bytes, time) in table.rows {
            self.measurements.push(Measurement::new(
                pattern,
                nodes,
                each,
                bytes.saturating_mul(parts),
                time,
            ));
            self.has_mpi |= table.is_mpi;
            self.has_nccl |= !table.is_mpi;
            self.most_in_a_node = self.most_in_a_node.max(each);
        }
        Ok(notes)
    }
}

fn summary(fitted: &Calibration, notes: &[String]) -> String {
    let mut rows = Vec::new();
    for table in &fitted.tables {
        let shape = format!("{} × {}", table.nodes, table.workers_per_node);
        rows.push((table.pattern.to_string(), shape, table.errors.clone()));
    }
    let all = fitted.tables.iter().flat_map(|table| table.errors.clone()).collect();
    rows.push(("all".into(), String::new(), all));
    let percentile = |errors: &[f64], share: f64| {
        let mut errors = errors.to_vec();
        errors.sort_by(f64::total_cmp);
        units::show_percent(errors[(share * errors.len() as f64).ceil() as usize - 1], 1)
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
