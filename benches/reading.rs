//! The speed and the memory of reading 100 MB of CSV and of LIBSVM: `cargo bench --bench reading`.

// The readers are private to the program, so they are compiled in here, where parts of them go
// unused.
#![allow(dead_code, unused_imports)]

mod common;
#[path = "../src/cli"]
mod cli {
    pub mod data;
    pub mod input;
    pub mod progress;
}

use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use trainyard::Result;

use crate::cli::input;
use crate::common::{Bounds, MIB, peak_memory, run_cases, seconds};

const BYTES: usize = 100_000_000;

/// Gives a random number below its argument.
type Below<'a> = &'a mut dyn FnMut(u32) -> u32;

fn main() -> Result<ExitCode> {
    run_cases(&[
        ("csv-decimals", |bounds| {
            measure(bounds, "CSV, 50 decimals a row", |below| {
                table_row(50, below, |_, below| {
                    format!("{:.4}", f64::from(below(2_000_000)) / 1e4 - 100.0)
                })
            })
        }),
        ("csv-mixed", |bounds| {
            measure(bounds, "CSV, 7 integers and 7 quoted words a row", |below| {
                table_row(14, below, |column, below| match column % 2 {
                    0 => below(100_000).to_string(),
                    _ => format!("\"category-{}\"", below(40)),
                })
            })
        }),
        ("csv-digits", |bounds| {
            measure(bounds, "CSV, 200 single digits a row", |below| {
                table_row(200, below, |_, below| below(10).to_string())
            })
        }),
        ("csv-short-rows", |bounds| {
            let (_, memory) = read(|below| format!("{},{}\n", below(10), below(2)))?;
            bounds.at_most("CSV, a digit and a label a row: peak memory", memory, 3.0, "files");
            Ok(())
        }),
        ("csv-long-line", |bounds| {
            let title = "A title that goes on. ".repeat(3000);
            let rows = (0..30_000).map(|row| format!("{},{}\n", row % 10, row % 2));
            let file = tempfile::NamedTempFile::new()?;
            std::fs::write(&file, format!("{title}\n{}", rows.collect::<String>()))?;
            load(file.path())?;
            let what = "CSV, 30,000 short rows under a line of 66 kB: peak memory";
            bounds.at_most(what, peak_memory()? / MIB, 32.0, "MiB");
            Ok(())
        }),
        ("libsvm-decimals", |bounds| {
            measure(bounds, "LIBSVM, 50 decimals a row at indices up to a million", |below| {
                sparse_row(50, 20_000, below, |below| format!("0.{:04}", below(10_000)))
            })
        }),
        ("libsvm-binary", |bounds| {
            measure(bounds, "LIBSVM, 14 ones a row at indices up to 126", |below| {
                sparse_row(14, 9, below, |_| "1".to_owned())
            })
        }),
    ])
}

fn table_row(columns: u32, below: Below, cell: fn(u32, Below) -> String) -> String {
    let cells: Vec<_> = (0..columns).map(|column| cell(column, below)).collect();
    format!("{},{}\n", cells.join(","), below(3))
}

fn sparse_row(pairs: u32, stride: u32, below: Below, value: fn(Below) -> String) -> String {
    let pairs: String = (0..pairs)
        .map(|pair| format!(" {}:{}", pair * stride + below(stride) + 1, value(below)))
        .collect();
    format!("{}{pairs}\n", below(2))
}

fn measure(bounds: &mut Bounds, what: &str, row: fn(Below) -> String) -> Result<()> {
    let (time, memory) = read(row)?;
    bounds.at_most(&format!("{what}: 100 MB takes"), time, 2.0, "s");
    bounds.at_most(&format!("{what}: peak memory"), memory, 3.0, "files");
    Ok(())
}

/// The seconds that a file of such rows takes, and the peak memory over the file's size.
fn read(row: fn(Below) -> String) -> Result<(f64, f64)> {
    let file = tempfile::NamedTempFile::new()?;
    let mut writer = BufWriter::new(file.as_file());
    let mut size = 0;
    let mut random = ChaCha8Rng::seed_from_u64(1);
    while size < BYTES {
        let row = row(&mut |bound| random.next_u32() % bound);
        writer.write_all(row.as_bytes())?;
        size += row.len();
    }
    writer.flush()?;
    Ok((seconds(|| load(file.path()))?, peak_memory()? / size as f64))
}

fn load(path: &Path) -> Result<()> {
    input::load(&input::DataArgs { data: Some(path.to_owned()), ..Default::default() })?;
    Ok(())
}
