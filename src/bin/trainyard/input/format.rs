//! Telling a table from LIBSVM, and both from the text formats that would pass for a table.

use trainyard::{Error, Result};

use super::args::Format;
use super::libsvm::rows::is_libsvm;
use super::source::{Source, each_line};

/// The format of a file that starts with `head`.
pub fn detect(source: &Source, head: &str) -> Result<Format> {
    if is_libsvm(head) {
        Ok(Format::Libsvm)
    } else if is_json(head) {
        Err(Error::other(
            "it looks like JSON; give its rows as CSV, or say that it is a table with --format table",
        ))
    } else if is_arff(head) {
        let mut cure = String::new();
        each_line(source.text()?, source.skip, |line, text| {
            if starts_with_keyword(text, "@data") {
                cure = format!(", or read the rows below @data with --skip {line} --header no");
            }
            Ok(cure.is_empty())
        })?;
        Err(Error::other(format!("it is an ARFF file; save it as CSV{cure}")))
    } else {
        Ok(Format::Table)
    }
}

/// Objects have commas between their fields, so they would pass for rows of words.
fn is_json(head: &str) -> bool {
    let object = head.trim_start().trim_start_matches('[').trim_start().strip_prefix('{');
    object.is_some_and(|fields| fields.trim_start().starts_with('"'))
}

fn is_arff(head: &str) -> bool {
    let first = head.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('%'));
    first.is_some_and(|line| starts_with_keyword(line, "@relation"))
}

fn starts_with_keyword(line: &str, keyword: &str) -> bool {
    line.split_whitespace().next().is_some_and(|word| word.eq_ignore_ascii_case(keyword))
}
