//! `trainyard calibrate`: a network file from the output of benchmarks.

use std::path::PathBuf;

use clap::ValueEnum;
use trainyard::calibration::{self, Calibration, Library, Measurement, Pattern};
use trainyard::{Error, Result};

use crate::benchmarks::{self, Shape, Subject, Table};
use crate::output::{self, Draft};
use crate::training::scenario::MAX_WORKERS;
use crate::units;

/// The most notes on single tables that are printed.
const MOST_NOTES: usize = 20;

const EXAMPLES: &str = "\
Examples:
  trainyard calibrate one-node.txt four-nodes.txt --output cluster.json
  trainyard calibrate osu.txt --nodes 16 --workers-per-node 1 --output cluster.json
  trainyard compare --network cluster.json --workers 64";

/// The arguments of `trainyard calibrate`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What nccl-tests or the OSU benchmarks printed
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Write the network here, for --network or `Network::load`
    #[arg(long, value_name = "FILE.json")]
    output: PathBuf,
    /// What was timed, where a file does not say
    #[arg(long, value_enum, ignore_case = true)]
    collective: Option<Collective>,
    /// The nodes that took part, where a file does not say
    #[arg(long, value_name = "N", value_parser = units::count::<MAX_WORKERS>)]
    nodes: Option<usize>,
    /// The size of a node; also the workers that took part in each, where a file does not say
    /// [default: the most that a file has]
    #[arg(long, value_name = "N", value_parser = units::count::<MAX_WORKERS>)]
    workers_per_node: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Collective {
    #[value(aliases = ["all_reduce", "all-reduce"])]
    Allreduce,
    #[value(aliases = ["all_gather", "all-gather"])]
    Allgather,
    #[value(aliases = ["reduce_scatter", "reducescatter"])]
    ReduceScatter,
    #[value(aliases = ["all_to_all", "all-to-all"])]
    Alltoall,
    #[value(alias = "bcast")]
    Broadcast,
    #[value(aliases = ["sendrecv", "p2p"])]
    Message,
}

impl Collective {
    fn pattern(self) -> Pattern {
        match self {
            Collective::Allreduce => Pattern::Allreduce,
            Collective::Allgather => Pattern::Allgather,
            Collective::ReduceScatter => Pattern::ReduceScatter,
            Collective::Alltoall => Pattern::Alltoall,
            Collective::Broadcast => Pattern::Broadcast,
            Collective::Message => Pattern::Message,
        }
    }
}

/// What the files hold.
#[derive(Default)]
struct Readings {
    measurements: Vec<Measurement>,
    library: Option<Library>,
    most_in_a_node: usize,
    /// What was left out, or taken from the flags.
    notes: Vec<String>,
}

/// Writes the network, and returns what belongs on standard output.
pub fn run(args: &Args) -> Result<String> {
    output::check([&args.output], &args.files)?;
    let mut readings = Readings::default();
    for path in &args.files {
        for table in benchmarks::read(path)? {
            let place = format!("{}, line {}", path.display(), table.line);
            let added = readings.add(&place, table, args);
            added.map_err(|why| Error::other(format!("{place}: {why}")))?;
        }
    }
    let Readings { measurements, library, most_in_a_node, mut notes } = readings;
    if notes.len() > MOST_NOTES {
        let more = notes.drain(MOST_NOTES..).count();
        notes.push(format!("There are {more} more such notes."));
    }
    let Some(library) = library else {
        return Err(Error::other(format!("no table can be used\n{}", notes.join("\n"))));
    };
    if args.workers_per_node.is_none() {
        notes.push(format!(
            "A node is taken to hold {}, the most in any table; --workers-per-node sets it.",
            units::show_workers(most_in_a_node)
        ));
    }
    let node_size = args.workers_per_node.unwrap_or(most_in_a_node);
    let fitted = calibration::fit(&measurements, library, node_size)?;
    let draft = Draft::new(&args.output)?;
    fitted.network.save(draft.path())?;
    draft.finish()?;
    Ok(format!("{}\n\nWrote {}.", summary(&fitted, &notes), args.output.display()))
}

impl Readings {
    fn add(&mut self, place: &str, table: Table, args: &Args) -> Result<(), String> {
        let mut note = |text: String| self.notes.push(format!("{place}: {text}."));
        let pattern = match (table.subject, args.collective) {
            (Subject::Known(pattern), _) => pattern,
            (Subject::Unstated, Some(collective)) => collective.pattern(),
            (Subject::Unstated, None) => {
                return Err("this table does not say what it times; give --collective".into());
            }
            (Subject::Unusable(why), _) => {
                note(format!("this table is left out, since it {why}"));
                return Ok(());
            }
        };
        let Shape { nodes, workers_per_node: each } = shape(table.shape, pattern, args)?;
        if let Some(first) = table.broken.first() {
            let count = table.broken.len();
            note(format!("rows that cannot be read are left out ({count}, from line {first})"));
        }
        if (nodes, each) == (1, 1) && table.shape.is_some() {
            note("this table is left out, since it has only one worker".into());
            return Ok(());
        } else if table.rows.is_empty() {
            return Ok(());
        } else if table.shape.is_none() {
            let among = match (pattern, nodes) {
                (Pattern::Message, 1) => "inside a node".to_owned(),
                (Pattern::Message, _) => "between two nodes".to_owned(),
                _ => format!("on {nodes} × {each} workers"),
            };
            note(format!("by the flags, this table is taken as {pattern} {among}"));
        }
        if self.library.is_some_and(|library| library != table.library) {
            note("NCCL's times and MPI's are mixed, and are fitted as if all were NCCL's".into());
            self.library = Some(Library::Nccl);
        }
        self.library.get_or_insert(table.library);
        let is_in_parts = matches!(pattern, Pattern::Allgather | Pattern::Alltoall);
        let parts =
            if is_in_parts && table.sizes_are_parts { nodes as u64 * each as u64 } else { 1 };
        self.most_in_a_node = self.most_in_a_node.max(each);
        self.measurements.extend(table.rows.into_iter().map(|(bytes, time)| {
            Measurement::new(pattern, nodes, each, bytes.saturating_mul(parts), time)
        }));
        Ok(())
    }
}

/// The shape that a table states, or else that of the flags.
fn shape(stated: Option<Shape>, pattern: Pattern, args: &Args) -> Result<Shape, String> {
    match (stated, args.nodes, args.workers_per_node) {
        (Some(shape), _, Some(size)) if shape.workers_per_node > size => Err(format!(
            "this table has {} workers in a node, but --workers-per-node is {size}",
            shape.workers_per_node
        )),
        (Some(shape), ..) => Ok(shape),
        (None, Some(1), Some(1)) => {
            Err("--nodes 1 and --workers-per-node 1 make one worker, who has no traffic".into())
        }
        (None, Some(nodes), Some(workers_per_node)) => Ok(Shape { nodes, workers_per_node }),
        (None, ..) => Err(format!(
            "this table does not say who took part in its {pattern}; give --nodes and --workers-per-node"
        )),
    }
}

fn summary(fitted: &Calibration, notes: &[String]) -> String {
    let row = |name: &dyn std::fmt::Display, shape: &str, mut errors: Vec<f64>| {
        errors.sort_by(f64::total_cmp);
        let percent =
            |share: f64| 100.0 * errors[(share * errors.len() as f64).ceil() as usize - 1];
        let (sizes, median, high) = (errors.len(), percent(0.5), percent(0.9));
        format!("  {name:<14}  {shape:>15}  {sizes:>5}  {median:>5.1}%  {high:>14.1}%")
    };
    let mut lines = vec!["Fitted:".to_owned()];
    lines.extend(fitted.figures.iter().map(|figure| format!("  {figure}")));
    lines.push(
        "\nThe error of the fitted formulas. On these shapes the measured times are used instead."
            .into(),
    );
    lines.push("  collective      nodes × workers  sizes  median  90th percentile".into());
    for table in &fitted.tables {
        let shape = format!("{} × {}", table.nodes, table.workers_per_node);
        lines.push(row(&table.pattern, &shape, table.errors.clone()));
    }
    lines.push(row(
        &"all",
        "",
        fitted.tables.iter().flat_map(|table| table.errors.clone()).collect(),
    ));
    if !(notes.is_empty() && fitted.assumptions.is_empty()) {
        lines.push("\nAssumed:".into());
        lines.extend(notes.iter().chain(&fitted.assumptions).map(|note| format!("  {note}")));
    }
    lines.join("\n")
}
