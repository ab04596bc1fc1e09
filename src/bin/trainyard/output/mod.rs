//! Writing output files whole or not at all, and writing to the standard streams.

mod destination;
mod temporary;

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use trainyard::{Error, Result};

use self::destination::Destination;

/// An output that is being written. If it is dropped unfinished, it leaves nothing behind.
pub struct Draft<'a> {
    path: &'a Path,
    destination: Destination,
    /// Holds the output until it is finished. A pipe or a device is written directly, and has none.
    temporary: Option<NamedTempFile>,
}

impl<'a> Draft<'a> {
    pub fn new(path: &'a Path) -> Result<Self> {
        Self::open(path).map_err(|error| failure(path, error))
    }

    fn open(path: &'a Path) -> io::Result<Self> {
        let destination = Destination::of(path)?;
        let temporary = match &destination {
            Destination::File { path, permissions } => {
                // Only within one file system is a rename atomic.
                let file = temporary::beside_output(path.parent().unwrap_or(path))?;
                if let Some(permissions) = permissions {
                    file.as_file().set_permissions(permissions.clone())?;
                }
                Some(file)
            }
            Destination::Redirection(_) => Some(temporary::private()?),
            Destination::Stream => None,
        };
        Ok(Self { path, destination, temporary })
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        self.temporary.as_ref().map_or(self.path, NamedTempFile::path)
    }

    /// Moves what was written to its destination.
    pub fn finish(self) -> Result<()> {
        let moved = match (self.temporary, self.destination) {
            (Some(file), Destination::File { path, .. }) => {
                file.as_file().sync_all().and_then(|()| Ok(file.persist(path).map(drop)?))
            }
            (Some(mut file), Destination::Redirection(mut target)) => {
                io::copy(file.as_file_mut(), &mut target).map(drop)
            }
            _ => Ok(()),
        };
        moved.map_err(|error| failure(self.path, error))
    }
}

/// Puts `bytes` at `path`.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let draft = Draft::new(path)?;
    let file = OpenOptions::new().write(true).open(draft.path());
    forgive_closed_pipe(file.and_then(|mut file| file.write_all(bytes)))
        .map_err(|error| failure(path, error))?;
    draft.finish()
}

/// Writes `bytes` to standard output.
pub fn print(bytes: &[u8]) -> Result<()> {
    Ok(forgive_closed_pipe(io::stdout().write_all(bytes))?)
}

/// Writes a line to standard error. If that is closed, it is no reason to withhold a result.
pub fn remark(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Fails now if one of `outputs` could not be written later, or would replace another file in use.
pub fn check<'a>(
    outputs: impl IntoIterator<Item = &'a PathBuf>,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let mut taken: Vec<_> = inputs.into_iter().flat_map(fs::canonicalize).collect();
    // Several outputs may follow each other in one redirection, as they may in a pipe.
    let mut redirected = Vec::new();
    for path in outputs {
        let is_taken = match Draft::new(path)?.destination {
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
