//! Checkpoints on disk: resuming, refusing, damaged files and killed processes.

mod allocator;
#[path = "../common/mod.rs"]
mod common;
mod damage;
mod everything;
mod format;
#[path = "../common/log.rs"]
mod log;
mod mounts;
mod nonsense;
mod refusing;
mod resuming;

use std::fs;
use std::path::Path;

use common::assert_error;
use tempfile::TempDir;
use trainyard::{Cluster, ErrorKind, Result, Sim};

fn name(version: u64) -> String {
    format!("checkpoint-{version:08}.safetensors")
}

fn files(dir: impl AsRef<Path>) -> Result<Vec<String>> {
    let entries = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names = entries.collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

fn sim(workers: usize, dir: &TempDir) -> Cluster<Sim> {
    Cluster::simulated(workers).checkpoint_dir(dir.path())
}

#[track_caller]
fn assert_unusable<T: std::fmt::Debug>(result: Result<T>, path: impl AsRef<Path>, why: &str) {
    assert_error(result, ErrorKind::Checkpoint, &[&path.as_ref().display().to_string(), why]);
}

fn mend_checksum(bytes: &mut [u8]) {
    if let Some((body, checksum)) = bytes.split_last_chunk_mut() {
        *checksum = crc32fast::hash(body).to_le_bytes();
    }
}
