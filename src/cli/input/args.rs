//! The flags that say which files to read, and that settle what a file leaves open.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::BoolishValueParser;
use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use super::missing::Missing;
use super::number::Decimal;

/// The data to train and test on.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Data")]
pub struct DataArgs {
    /// A CSV, TSV or LIBSVM file, gzipped or not [default: built-in handwritten digits]
    pub data: Option<PathBuf>,
    /// Rows to test on [default: every fifth row of DATA]
    #[arg(long, value_name = "FILE", requires = "data")]
    pub test: Option<PathBuf>,
    /// Without --test, hold out every fifth of all rows, or of each class [default: rows, unless the classes repeat in step with them]
    #[arg(long, requires = "data", conflicts_with = "test")]
    pub split: Option<Split>,
    /// The column to predict, by name or by number from 1 [default: the last]
    #[arg(long, value_name = "NAME|NUMBER", requires = "data")]
    pub label: Option<String>,
    /// Columns to leave out, such as id,name (may be repeated)
    #[arg(long, value_name = "NAME|NUMBER", requires = "data")]
    pub ignore: Vec<String>,
    /// Columns to train on although they seem only to number the rows (may be repeated)
    #[arg(long, value_name = "NAME|NUMBER", requires = "data")]
    pub keep: Vec<String>,
    /// Columns to read as categories even where they hold numbers (may be repeated)
    #[arg(long, value_name = "NAME|NUMBER", requires = "data")]
    pub text: Vec<String>,
    /// A class or category that would otherwise mean "no value", such as NA (may be repeated)
    #[arg(long, value_name = "CELL", requires = "data")]
    pub not_missing: Vec<String>,
    /// Whether letter case and a final full stop tell classes and categories apart
    #[arg(long, requires = "data")]
    pub spelling: Option<Spelling>,
    #[command(flatten)]
    pub dialect: Dialect,
}

impl DataArgs {
    pub fn missing(&self) -> Missing {
        Missing { added: self.dialect.missing.clone(), removed: self.not_missing.clone() }
    }
}

/// How a file is written. What is not given is worked out, for each file by itself.
#[derive(clap::Args, Clone, Default)]
pub struct Dialect {
    /// Whether a table's first row names its columns [default: worked out]
    #[arg(long, value_name = "yes|no", hide_possible_values = true, requires = "data")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub header: Option<bool>,
    /// The kind of file [default: worked out]
    #[arg(long, requires = "data")]
    pub format: Option<Format>,
    /// The text's encoding, such as windows-1252 or shift_jis [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = encoding, requires = "data")]
    pub encoding: Option<&'static Encoding>,
    /// What separates cells: one character, `tab`, or `space` for runs of spaces and tabs [default: worked out]
    #[arg(long, value_name = "CHARACTER", value_parser = delimiter, requires = "data")]
    pub delimiter: Option<u8>,
    /// The decimal mark [default: worked out]
    #[arg(long, requires = "data")]
    pub decimal: Option<Decimal>,
    /// Whether double quotes enclose cells [default: yes, unless they seem to swallow rows]
    #[arg(long, value_name = "yes|no", hide_possible_values = true, requires = "data")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub quotes: Option<bool>,
    /// How many lines stand above the header or the first row [default: worked out]
    #[arg(long, value_name = "LINES", requires = "data")]
    pub skip: Option<u64>,
    /// A cell that means "no value", besides NA, ? and the like (may be repeated)
    #[arg(long, value_name = "CELL", allow_negative_numbers = true, requires = "data")]
    pub missing: Vec<String>,
    /// What to add to the LIBSVM indices of a file to test or predict, so that they count as in training [default: 0, unless they seem shifted]
    #[arg(long, value_name = "-1|0|1", allow_negative_numbers = true, requires = "data")]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..=1))]
    pub shift_indices: Option<i32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    #[value(alias = "csv", alias = "tsv")]
    Table,
    Libsvm,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Split {
    Rows,
    Classes,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Spelling {
    #[default]
    Exact,
    Loose,
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes())
        .ok_or("expected a name such as windows-1252, latin1, utf-16le, shift_jis or gbk")
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        b"space" => Ok(b' '),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("expected `tab`, `space`, or one ASCII character other than a quote"),
    }
}
