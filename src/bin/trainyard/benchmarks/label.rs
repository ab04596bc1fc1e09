//! What the user says of a file, before its name: `allgather=FILE`, `4x8=FILE` or
//! `allgather:4x8=FILE`.

use std::path::Path;

use trainyard::calibration::Pattern;
use trainyard::{Error, Result};

use super::benchmark::pattern;
use crate::training::scenario::MAX_WORKERS;
use crate::units::count;

/// It holds for the tables of one file that do not say so themselves.
#[derive(Clone, Copy, Default)]
pub struct FileLabel {
    pub pattern: Option<Pattern>,
    /// The number of nodes, and of workers in each.
    pub shape: Option<(usize, usize)>,
}

impl FileLabel {
    /// The label and the file of an argument. The name of a file that exists has no label.
    pub fn split(argument: &Path) -> Result<(Self, &Path)> {
        let mut label = Self::default();
        let halves = argument.to_str().and_then(|text| text.split_once('='));
        let Some((words, file)) = halves.filter(|_| !argument.exists()) else {
            return Ok((label, argument));
        };
        for word in words.split(':') {
            match (pattern(word), shape(word)) {
                (Ok(pattern), _) if label.pattern.is_none() => label.pattern = Some(pattern),
                (_, Some(shape)) if label.shape.is_none() => label.shape = Some(shape),
                _ => {
                    return Err(Error::other(format!(
                        "there is no file {}, and {words:?} is no label such as allgather, 4x8 or \
                         allgather:4x8",
                        argument.display()
                    )));
                }
            }
        }
        Ok((label, Path::new(file)))
    }
}

fn shape(word: &str) -> Option<(usize, usize)> {
    let (nodes, each) = word.split_once(['x', 'X', '×'])?;
    count::<MAX_WORKERS>(nodes).ok().zip(count::<MAX_WORKERS>(each).ok())
}
