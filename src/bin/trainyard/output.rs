//! Writing output files whole or not at all.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use trainyard::{Error, Result};

/// Puts `bytes` at `path` by renaming a finished file over it. A link keeps pointing to the file,
/// and a device or a pipe is written to in place.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = draft(path).and_then(|draft| match draft {
        Some((mut file, target)) => {
            file.write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(target).map(drop).map_err(|failure| failure.error)
        }
        None => OpenOptions::new().write(true).open(path)?.write_all(bytes),
    });
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(failure(path, &error)),
        _ => Ok(()),
    }
}

/// Fails now if `replace` could not write to `path` later. Leaves nothing behind.
pub fn check(path: &Path) -> Result<()> {
    draft(path).map(drop).map_err(|error| failure(path, &error))
}

fn failure(path: &Path, error: &io::Error) -> Error {
    Error::other(format!("cannot write {}: {error}", path.display()))
}

/// An empty file beside the one that `path` leads to, and that one's path. None for a device or pipe.
fn draft(path: &Path) -> io::Result<Option<(NamedTempFile, PathBuf)>> {
    let names_a_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    if names_a_folder || path.file_name().is_none() || path.is_dir() {
        return Err(io::Error::other("it names a folder, not a file"));
    }
    let permissions = match fs::metadata(path) {
        Ok(old) if !old.is_file() => return Ok(None),
        Ok(old) if old.permissions().readonly() => return Err(io::Error::other("it is read-only")),
        Ok(old) => Some(old.permissions()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    // A loop of links has failed above.
    let mut target = std::path::absolute(path)?;
    while let Ok(next) = fs::read_link(&target) {
        target.pop();
        target.push(next);
    }
    let folder = target.parent().filter(|folder| folder.is_dir());
    let folder = folder.ok_or_else(|| io::Error::other("its folder does not exist"))?;
    // Made as any new file is, since a temporary file is otherwise private to its owner.
    let file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    if let Some(permissions) = permissions {
        file.as_file().set_permissions(permissions)?;
    }
    Ok(Some((file, target)))
}
