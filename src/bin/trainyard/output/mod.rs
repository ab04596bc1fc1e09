//! Writing output files whole or not at all, and writing to the standard streams.

mod destination;
mod temporary;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use trainyard::{Error, Result};

use self::destination::Destination;

/// Has `write` make the output at the path that it is given, which then takes the place of `path`.
/// If it fails, nothing is left behind.
pub fn replace_with<T>(path: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let failed = |cause| failure(path, cause);
    let destination = Destination::of(path).map_err(failed)?;
    let Some(mut draft) = destination.draft().map_err(failed)? else { return write(path) };
    let written = write(draft.path()).map_err(|error| {
        // The user has never heard of the draft, so an error that names it must name the output.
        let is_of_draft = error.to_string().contains(&*draft.path().to_string_lossy());
        match std::error::Error::source(&error) {
            Some(cause) if is_of_draft => failure(path, cause),
            _ => error,
        }
    })?;
    match destination {
        Destination::File { path, .. } => {
            draft.as_file().sync_all().map_err(failed)?;
            draft.persist(path).map_err(|refusal| failed(refusal.error))?;
        }
        Destination::Redirection(mut target) => {
            io::copy(draft.as_file_mut(), &mut target).map_err(failed)?;
        }
        Destination::Stream => {}
    }
    Ok(written)
}

/// Puts `bytes` at `path`.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_with(path, |draft| {
        forgive_closed_pipe(fs::write(draft, bytes)).map_err(|cause| failure(path, cause))
    })
}

/// Writes `bytes` to standard output.
pub fn print(bytes: &[u8]) -> Result<()> {
    let written = forgive_closed_pipe(io::stdout().write_all(bytes));
    written.map_err(|cause| failure(Path::new("standard output"), cause))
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
    let mut taken: Vec<_> = inputs.into_iter().flat_map(fs::canonicalize).collect();
    // Several outputs may follow each other in one redirection, as they may in a pipe.
    let mut redirected = Vec::new();
    for path in outputs {
        let destination = Destination::of(path).map_err(|cause| failure(path, cause))?;
        destination.draft().map_err(|cause| failure(path, cause))?;
        let is_taken = match destination {
            Destination::File { path, .. } => {
                let is_taken = taken.contains(&path) || redirected.contains(&path);
                taken.push(path);
                is_taken
            }
            Destination::Redirection(_) => fs::canonicalize(path).is_ok_and(|path| {
                let is_taken = taken.contains(&path);
                redirected.push(path);
                is_taken
            }),
            Destination::Stream => false,
        };
        if is_taken {
            return Err(failure(path, "this command also uses it for something else"));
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

fn failure(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::other(format!("cannot write {}: {cause}", path.display()))
}
