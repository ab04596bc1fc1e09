//! The `predict` command: a saved model's class for each row of a file, as CSV.

use std::path::PathBuf;

use anyhow::{Context, Result};
use trainyard::ndarray::Array2;

use crate::cli::{input, model, output};

/// The arguments of `predict`.
#[derive(clap::Args)]
pub struct PredictArgs {
    /// A model from `train --save`
    model: PathBuf,
    /// Rows to classify, in the format that the model was trained on. Columns are matched by name
    data: PathBuf,
    /// Write the CSV to this file, not to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    dialect: input::Dialect,
}

/// Writes the likeliest class of each row, and its probability.
pub fn run(args: &PredictArgs) -> Result<()> {
    output::check(&args.output, [&args.model, &args.data])?;
    let unreadable = format!("cannot read the model {}", args.model.display());
    let (encoder, weights) = model::load(&args.model).context(unreadable)?;
    let mut file = input::InputFile::open(&args.data, &args.dialect)?;
    file.is_predicted = true;
    let (examples, notes) = input::load_with(&encoder, &file)?;
    for note in notes.lines() {
        output::remark(format_args!("note: {note}"));
    }

    let names: Vec<_> = encoder.classes().iter().map(|name| spreadsheet_safe(name)).collect();
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["prediction", "probability"])?;
    for row in 0..examples.len() {
        let (class, probability) = likeliest(&weights, examples.features(row));
        writer.write_record([&names[class], &format!("{probability:.6}")])?;
    }
    let bytes = writer.into_inner()?;
    match &args.output {
        Some(path) => output::replace(path, &bytes),
        None => output::print(&bytes),
    }
}

/// Works in `f64`, where no row can overflow, however far it lies from the training data.
fn likeliest(weights: &Array2<f32>, features: impl Iterator<Item = (usize, f32)>) -> (usize, f64) {
    let mut logits = vec![0.0; weights.ncols()];
    for (feature, value) in features.chain([(weights.nrows() - 1, 1.0)]) {
        for (logit, &weight) in logits.iter_mut().zip(weights.row(feature)) {
            *logit += f64::from(value) * f64::from(weight);
        }
    }
    let best = (1..logits.len()).fold(0, |a, b| if logits[b] > logits[a] { b } else { a });
    (best, 1.0 / logits.iter().map(|logit| libm::exp(logit - logits[best])).sum::<f64>())
}

/// Puts an apostrophe before a name that a spreadsheet would run. A plain number such as -1 is
/// safe.
fn spreadsheet_safe(name: &str) -> String {
    let is_number = name.parse().is_ok_and(f64::is_finite);
    let runs = name.starts_with(['=', '+', '-', '@', '\t', '\r']) && !is_number;
    if runs { format!("'{name}") } else { name.to_owned() }
}
