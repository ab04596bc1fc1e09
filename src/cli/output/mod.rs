//! Writing output files whole or not at all, and writing to the standard streams.

mod draft;

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use self::draft::Draft;

/// Has `write` make the output at the path that it is given, which then takes the place of `path`.
/// If it fails, nothing is left behind.
pub fn replace_with<T>(path: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let Some(draft) = Draft::of(path).context(failure(path))? else { return write(path) };
    let written = write(draft.file.path()).map_err(|error| {
        // The user has never heard of the draft, so an error that names it must name the output.
        let is_of_draft = error.to_string().contains(&*draft.file.path().to_string_lossy());
        if is_of_draft { anyhow!("{}: {}", failure(path), error.root_cause()) } else { error }
    })?;
    draft.publish().context(failure(path))?;
    Ok(written)
}

/// Puts `bytes` at `path`.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_with(path, |draft| forgive_closed_pipe(fs::write(draft, bytes)).context(failure(path)))
}

/// Writes `bytes` to standard output.
pub fn print(bytes: &[u8]) -> Result<()> {
    forgive_closed_pipe(io::stdout().write_all(bytes)).context("cannot write standard output")
}

/// Writes a line to standard error. If that is closed, it is no reason to withhold a result.
pub fn remark(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Fails now if one of `outputs` could not be written later, or would replace another file in use.
pub fn check<'a>(
    outputs: impl IntoIterator<Item = &'a PathBuf>,
    inputs: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<()> {
    // This says of each file in use whether it is written through a redirection. Several outputs
    // may follow each other in one of those, as they may in a pipe.
    let inputs = inputs.into_iter().flat_map(fs::canonicalize);
    let mut in_use: HashMap<_, _> = inputs.map(|input| (input, false)).collect();
    for path in outputs {
        let Some(draft) = Draft::of(path).context(failure(path))? else { continue };
        let is_redirected = draft.redirection.is_some();
        let earlier = in_use.insert(draft.target, is_redirected);
        if earlier.is_some_and(|was_redirected| !(was_redirected && is_redirected)) {
            bail!("{}: this command also uses it for something else", failure(path));
        }
    }
    Ok(())
}

/// A reader such as `head` has seen all that it wants.
fn forgive_closed_pipe(written: io::Result<()>) -> io::Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

fn failure(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
