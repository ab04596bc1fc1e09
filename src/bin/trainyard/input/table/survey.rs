//! The first pass over a training table: what each column holds, and how to turn it into features.

use trainyard::{Error, Result};

use super::column_stats::ColumnStats;
use super::layout::Table;
use crate::input::args::DataArgs;
use crate::input::classes::LabelSurvey;
use crate::input::collector::Findings;
use crate::input::decimal::Marks;
use crate::input::encoder::{Columns, Encoder, Features, NumericColumn, TextColumn};
use crate::input::limits;
use crate::input::notes::{listed, quoted, refuse};
use crate::input::number::{Decimal, Number};

/// Learns the preprocessing from the training rows of `table`.
pub fn survey(
    table: &Table,
    args: &DataArgs,
    is_held_out: &(dyn Fn(usize) -> bool + Sync),
) -> Result<(Encoder, Findings)> {
    let mut findings = Findings::default();
    let notes = &mut findings.notes;
    let kept = table.columns("--keep", &args.keep)?;
    let names = &table.names;
    let ignored = table.columns("--ignore", &args.ignore)?;
    let as_text = table.columns("--text", &args.text)?;
    let label = match &args.label {
        Some(value) => table.column("--label", value)?,
        None => (0..names.len()).rfind(|column| !ignored.contains(column)).unwrap_or(0),
    };
    if ignored.contains(&label) {
        return Err(Error::other(format!(
            "--ignore leaves out the label, {}",
            quoted(&names[label])
        )));
    }
    let row_names =
        table.has_row_names && label != 0 && !as_text.contains(&0) && !kept.contains(&0);
    let mut stats: Vec<_> = (usize::from(row_names)..names.len())
        .filter(|column| *column != label && !ignored.contains(column))
        .map(|position| ColumnStats::new(position, as_text.contains(&position)))
        .collect();
    if stats.is_empty() {
        return Err(Error::other(
            "it has no column besides the label; if its cells were not told apart, see --delimiter and --format",
        ));
    }

    let label_column = (label, as_text.contains(&label));
    let assumed = args.dialect.decimal.unwrap_or_default();
    let (mut labels, label_marks) =
        scan(table, args, is_held_out, label_column, assumed, &mut stats)?;
    let (mut marks, mut has_numbers_as_text) = (Marks::default(), false);
    for column in &mut stats {
        let name = &names[column.position];
        column.as_text = column.is_text(name)?;
        if !column.as_text {
            marks.merge(&column.marks);
        } else if column.numbers > 0 {
            let (name, count) = (quoted(name), column.numbers);
            notes.push(format!("numbers among the words of {name}, read as categories: {count}"));
            has_numbers_as_text = true;
        }
    }
    // Labels may be codes such as `1,7`, so they choose the mark only where no feature has one.
    let deciding =
        if marks.is_empty() && args.dialect.decimal.is_none() { &label_marks } else { &marks };
    let decimal = deciding.choose(args.dialect.decimal, None, table.delimiter, notes)?;
    let chosen = decimal.unwrap_or(assumed);
    let misread = chosen != assumed && (marks.has_ambiguous() || !label_marks.is_empty());
    // The first scan kept only the values of numbers, so another mark or their spelling takes a
    // second.
    if misread || has_numbers_as_text {
        stats
            .iter_mut()
            .for_each(|column| *column = ColumnStats::new(column.position, column.as_text));
        (labels, _) = scan(table, args, is_held_out, label_column, chosen, &mut stats)?;
    }

    if row_names {
        notes.push(
            "the first column has no name, and is left out as the names of the rows".to_owned(),
        );
    }
    if !ignored.is_empty() {
        let ignored: Vec<_> = ignored.iter().map(|&column| &names[column]).collect();
        notes.push(format!("columns left out by --ignore: {}", listed(&ignored)));
    }
    let mut features_stats = Vec::new();
    for column in stats {
        let name = quoted(&names[column.position]);
        let flag_value = table.flag_value(column.position);
        let is_open = !kept.contains(&column.position);
        if is_open && column.numbering.is_consecutive(labels.rows) {
            notes.push(format!(
                "column {name} only numbers the rows, and is left out; --keep {flag_value} trains on it"
            ));
            findings.undoing_flags.push(format!("--keep {flag_value}"));
            continue;
        } else if is_open && column.numbering.is_ordered(labels.rows) {
            let doubt =
                format!("column {name} only rises or only falls, so it may number the rows");
            if labels.is_sorted() {
                return Err(Error::other(format!(
                    "{doubt}, and would give the class away since they are sorted by class; leave it out with --ignore {flag_value}, or train on it with --keep {flag_value}"
                )));
            }
            notes.push(format!("{doubt}; --ignore {flag_value} leaves it out"));
        }
        features_stats.push(column);
    }
    let columns = features(table, label, &features_stats, notes);
    findings.rows = labels.rows;
    findings.entries = labels.rows * columns.text.len();
    let classes = labels.finish(notes)?;
    Ok((Encoder::new(classes, Features::Table(columns), decimal, args), findings))
}

/// Goes through the rows once, and adds their cells to `stats`. Returns the labels and their marks.
fn scan(
    table: &Table,
    args: &DataArgs,
    is_held_out: &(dyn Fn(usize) -> bool + Sync),
    (label, label_is_text): (usize, bool),
    decimal: Decimal,
    stats: &mut [ColumnStats],
) -> Result<(LabelSurvey, Marks)> {
    let what = format!("the label {}", quoted(&table.names[label]));
    let mut labels = LabelSurvey::new(what, label_is_text, args);
    let (missing, spelling) = (args.missing(), args.spelling.unwrap_or_default());
    let (mut label_marks, mut all_categories) = (Marks::default(), 0);
    table.each_row(|row| {
        let label = row.cell(label);
        let Some(place) = labels.add(row.line, label, decimal)? else { return Ok(()) };
        if !label_is_text && let Some(number) = Number::parse(label) {
            label_marks.add(row.line, label, number);
        }
        let trains = !is_held_out(place);
        for column in &mut *stats {
            let cell = row.cell(column.position);
            if !column.as_text
                && let Some(number) = missing.number(cell)
            {
                let value = number.value(decimal);
                column.numbers += 1;
                column.marks.add(row.line, cell, number);
                column.numbering.add(value);
                if trains {
                    column.moments.add(value);
                }
            } else if !missing.is_missing(cell) {
                if missing.is_missing_number(cell) {
                    column.placeholders += 1;
                } else {
                    column.words.add(row.line, cell);
                }
                if trains && column.categories.add(row.line, cell, spelling) {
                    all_categories += 1;
                    let name = &table.names[column.position];
                    check_categories(row.line, name, column.categories.len(), all_categories)?;
                }
            }
        }
        Ok(())
    })?;
    Ok((labels, label_marks))
}

/// Refuses at once, since each category takes far more memory than its cell in the file.
fn check_categories(line: u64, name: &str, own: usize, all: usize) -> Result<()> {
    let limit = match (own > limits::CATEGORIES, all > limits::FEATURES) {
        (true, _) => format!("{} categories", limits::CATEGORIES),
        (_, true) => format!("{} features in all", limits::FEATURES),
        _ => return Ok(()),
    };
    let name = quoted(name);
    refuse(
        line,
        format!("column {name} passes the limit of {limit}; leave it out with --ignore {name}"),
    )
}

/// Decides what becomes of each column.
fn features(
    table: &Table,
    label: usize,
    stats: &[ColumnStats],
    notes: &mut Vec<String>,
) -> Columns {
    let (mut numeric, mut text) = (Vec::new(), Vec::new());
    let (mut empty, mut unique) = (Vec::new(), Vec::new());
    for column in stats {
        let (position, name) = (column.position, &table.names[column.position]);
        if column.as_text && column.categories.len() > 0 {
            if let Some((rare, common)) = column.categories.lookalikes() {
                notes.push(format!(
                    "{} (line {}) and {} are two categories of {}; --spelling loose makes them one",
                    quoted(&rare.text),
                    rare.line,
                    quoted(&common.text),
                    quoted(name)
                ));
            }
            let categories: Vec<_> =
                column.categories.sorted().iter().map(|word| word.text.clone()).collect();
            if categories.len() > 20 && 2 * categories.len() > column.words.count {
                unique.push(name);
            }
            text.push(TextColumn { position, categories });
        } else if column.moments.count > 0 {
            let (mean, deviation) = column.moments.mean_and_deviation();
            numeric.push(NumericColumn { position, mean, deviation });
        } else {
            empty.push(name);
        }
    }
    for (names, what) in [
        (empty, "columns with no value in training, left out"),
        (unique, "text columns whose values seldom recur, which --ignore would leave out"),
    ] {
        notes.extend((!names.is_empty()).then(|| format!("{what}: {}", listed(&names))));
    }
    Columns { names: table.names.clone(), header: table.has_header(), label, numeric, text }
}
