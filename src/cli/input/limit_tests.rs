//! Tests of the limits. They call the readers without training, which would be slow on data this
//! large.

use std::io::{self, Write};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use tempfile::NamedTempFile;

use super::args::{DataArgs, Dialect, Spelling};
use super::classes::Classes;
use super::encoder::{Encoder, Features, SparseFeatures};
use super::load;
use super::source::InputFile;

fn file(bytes: impl AsRef<[u8]>) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    file.write_all(bytes.as_ref())?;
    Ok(file)
}

/// The numbers of features and of classes in a file of `rows` lines.
fn shape(rows: usize, line: impl Fn(usize) -> String) -> Result<(usize, usize)> {
    let file = file((0..rows).map(|row| line(row) + "\n").collect::<String>())?;
    let args = DataArgs { data: Some(file.path().to_owned()), ..DataArgs::default() };
    load(&args).map(|(data, encoder)| (encoder.feature_count(), data.classes))
}

/// How many bytes of text a file gives.
fn length(bytes: impl AsRef<[u8]>) -> Result<u64> {
    let source = InputFile::open(file(bytes)?.path(), &Dialect::default())?;
    Ok(io::copy(&mut source.text()?, &mut io::sink())?)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().map(|error| format!("{error:#}"));
    assert!(message.as_ref().is_some_and(|message| message.contains(cause)), "{message:?}");
}

/// Elsewhere, a file of this length would take that much room.
#[cfg(unix)]
#[test]
fn a_file_of_over_4_gib_is_refused_unread() -> Result<()> {
    let file = file("")?;
    file.as_file().set_len(4 << 30)?;
    InputFile::open(file.path(), &Dialect::default())?;
    file.as_file().set_len((4 << 30) + 1)?;
    assert_refused(
        InputFile::open(file.path(), &Dialect::default()),
        "larger than the limit of 4 GiB",
    );
    Ok(())
}

#[test]
fn gzip_that_unpacks_a_hundredfold_is_refused_past_64_mib() -> Result<()> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&b"1,0\n".repeat(1 << 18))?;
    let mebibyte = encoder.finish()?;
    assert_eq!(length(mebibyte.repeat(64))?, 64 << 20);
    assert_refused(length(mebibyte.repeat(1000)), "unpacks to over 100 times its size");
    Ok(())
}

#[test]
fn a_line_may_have_16_mib() -> Result<()> {
    assert_eq!(length("7".repeat(16 << 20))?, 16 << 20);
    assert_refused(length("7".repeat((16 << 20) + 1)), "longer than the limit of 16 MiB");
    Ok(())
}

#[test]
fn a_table_may_have_100_000_columns() -> Result<()> {
    let table = |columns: usize| shape(5, |row| format!("{}{}", "1,".repeat(columns - 1), row % 2));
    assert_eq!(table(100_000)?, (99_999, 2));
    assert_refused(table(100_001), "line 1: 100001 columns are over the limit of 100000");
    Ok(())
}

#[test]
fn a_column_may_have_100_000_categories_in_its_training_rows() -> Result<()> {
    let table = |rows| shape(rows, |row| format!("id{row},{}", row % 2));
    assert_eq!(table(125_000)?, (100_000, 2));
    let cause = r#"line 125001: column "column 1" passes the limit of 100000 categories"#;
    assert_refused(table(125_001), cause);
    Ok(())
}

#[test]
fn a_label_may_have_10_000_classes() -> Result<()> {
    let classes = |count| shape(2 * count, |row| format!("{} 1:1", row % count));
    assert_eq!(classes(10_000)?, (1, 10_000));
    assert_refused(classes(10_001), "line 10001: the label passes the limit of 10000 classes");
    Ok(())
}

#[test]
fn past_20_classes_each_needs_two_rows_on_average() -> Result<()> {
    let classes = |count, rows| shape(rows, |row| format!("{} 1:1", row % count));
    assert_eq!((classes(20, 20)?, classes(21, 42)?), ((1, 20), (1, 21)));
    assert_refused(classes(21, 41), "21 different values in 41 rows");
    Ok(())
}

#[test]
fn features_times_classes_may_come_to_2_to_the_26th() -> Result<()> {
    let classes = |count| shape(2 * count, |row| format!("{} 65536:1", row % count));
    assert_eq!(classes(1024)?, (65_536, 1024));
    assert_refused(classes(1025), "65536 features and 1025 classes are over the limit");
    Ok(())
}

/// A file with this many would have over 150 MB.
#[test]
fn there_may_be_2_to_the_24th_features() -> Result<()> {
    let check = |count| {
        let classes = Classes { names: vec!["no".into(), "yes".into()], as_text: false };
        let indices =
            SparseFeatures { indices: vec![0; count], scales: Vec::new(), uses: Vec::new() };
        let features = Features::Libsvm(indices);
        let missing = DataArgs::default().missing();
        Encoder { classes, spelling: Spelling::Exact, missing, decimal: None, features }
            .check_size()
    };
    check(1 << 24)?;
    assert_refused(check((1 << 24) + 1), "over the limit of 16777216 features");
    Ok(())
}

#[test]
fn an_index_may_be_any_u32() -> Result<()> {
    let highest = |index: u64| shape(5, |row| format!("{} {index}:1", row % 2));
    assert_eq!(highest((1 << 32) - 1)?, (1, 2));
    assert_refused(highest(1 << 32), "over the limit of 4294967295");
    Ok(())
}
