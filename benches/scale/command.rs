//! The `trainyard` program on sparse data and many workers.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use trainyard::{Error, Result};

use crate::common::{self, Bounds};

const ROWS: usize = 5500;
const FEATURES: usize = 8700;

/// A worker's gradient touches few features, so summing gradients by allreduce must not cost much
/// more wall time than adding them to a table.
pub fn sparse_allreduce(bounds: &mut Bounds) -> Result<()> {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let file = dir.path().join("words.libsvm");
    write_short_texts(&file)?;
    let (mut allreduce, mut bsp) = (f64::INFINITY, f64::INFINITY);
    for _ in 0..3 {
        allreduce = allreduce.min(common::seconds(|| compare(&file, "allreduce"))?);
        bsp = bsp.min(common::seconds(|| compare(&file, "bsp"))?);
    }
    let what = format!(
        "compare: sparse allreduce over bsp, 1,000 workers ({allreduce:.2} and {bsp:.2} s)"
    );
    bounds.at_most(&what, allreduce / bsp, 3.0, "times");
    Ok(())
}

fn compare(file: &Path, strategy: &str) -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_trainyard"));
    command.arg("compare").arg(file);
    command.args(["--workers", "1000", "--steps", "200", "--strategy", strategy]);
    match command.output()? {
        output if output.status.success() => Ok(()),
        output => Err(Error::other(String::from_utf8_lossy(&output.stderr))),
    }
}

/// Rows like the words of short texts in two classes: about 14 features each, of which the low ones
/// are common and the high ones rare. A class prefers either the odd features or the even ones.
fn write_short_texts(path: &Path) -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut file = BufWriter::new(File::create(path)?);
    for row in 0..ROWS {
        let class = random.random_range(0..2);
        // These make every feature occur, in at least two rows.
        let mut features: Vec<_> = (0..4).map(|i| (2 * row + i) % FEATURES).collect();
        for _ in 0..11 {
            let feature = (FEATURES as f64).powf(random.random()) as usize - 1;
            features.push(if random.random_bool(0.5) { feature / 2 * 2 + class } else { feature });
        }
        features.sort_unstable();
        features.dedup();
        write!(file, "{class}")?;
        features.iter().try_for_each(|feature| write!(file, " {}:1", feature + 1))?;
        writeln!(file)?;
    }
    Ok(file.flush()?)
}
