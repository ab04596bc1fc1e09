//! Telling a table from LIBSVM, and both from the text formats that would pass for a table.

use trainyard::Result;

use super::args::Format;
use super::libsvm::rows::is_libsvm;
use super::notes::refuse;
use super::source::{NumberedLine, Source};

/// The format of a file that starts with `head`.
pub fn detect(source: &Source, head: &[NumberedLine]) -> Result<Format> {
    let lines = || head.iter().map(|(_, text)| text.trim());
    let marks = lines().flat_map(str::chars).filter(|c| !c.is_whitespace());
    let first = lines().find(|text| !text.is_empty() && !text.starts_with('%'));
    if is_libsvm(lines()) {
        return Ok(Format::Libsvm);
    } else if marks.skip_while(|&c| c == '[').take(2).eq(['{', '"']) {
        // Objects have commas between their fields, so they would pass for rows of words.
        refuse!(
            "it looks like JSON; give its rows as CSV, or say that it is a table with --format table"
        );
    } else if first.is_some_and(|text| has_keyword(text, "@relation")) {
        let mut readable = source.lines()?.map_while(Result::ok);
        if let Some((line, _)) = readable.find(|(_, text)| has_keyword(text, "@data")) {
            refuse!(
                "it is an ARFF file; save it as CSV, or read the rows below @data with --skip {line} --header no"
            );
        }
        refuse!("it is an ARFF file; save it as CSV");
    }
    Ok(Format::Table)
}

fn has_keyword(line: &str, keyword: &str) -> bool {
    line.split_whitespace().next().is_some_and(|word| word.eq_ignore_ascii_case(keyword))
}
