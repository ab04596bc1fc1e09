//! Writing output files whole or not at all.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use trainyard::{Error, Result};

/// An output file that is being written beside its place. If dropped, it leaves nothing behind.
pub struct Draft<'a> {
    path: &'a Path,
    /// The unfinished file, and the one that `path` leads to. None for a device or a pipe.
    files: Option<(NamedTempFile, PathBuf)>,
}

impl<'a> Draft<'a> {
    pub fn new(path: &'a Path) -> Result<Self> {
        Ok(Self { path, files: beside(path).map_err(|error| failure(path, error))? })
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        self.files.as_ref().map_or(self.path, |(file, _)| file.path())
    }

    /// Renames the finished file into its place. A link keeps pointing to it.
    pub fn finish(self) -> Result<()> {
        let Some((file, target)) = self.files else { return Ok(()) };
        let synced = file.as_file().sync_all();
        let renamed = synced.and_then(|()| file.persist(target).map_err(io::Error::from));
        renamed.map(drop).map_err(|error| failure(self.path, error))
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
    for path in outputs {
        if let Some((_, target)) = Draft::new(path)?.files {
            if taken.contains(&target) {
                return Err(failure(path, "this command also uses it for something else"));
            }
            taken.push(target);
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

/// An empty file beside the one that `path` leads to, and that one's canonical path.
fn beside(path: &Path) -> io::Result<Option<(NamedTempFile, PathBuf)>> {
    let not_a_file = || io::Error::other("it names a folder, not a file");
    if path.to_string_lossy().ends_with(std::path::is_separator) || path.is_dir() {
        return Err(not_a_file());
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
    let name = target.file_name().ok_or_else(not_a_file)?;
    let folder = target.parent().and_then(|folder| folder.canonicalize().ok());
    let folder = folder.ok_or_else(|| io::Error::other("its folder does not exist"))?;
    // Made as any new file is, since a temporary file is otherwise private to its owner.
    let file = tempfile::Builder::new().make_in(&folder, |path| fs::File::create_new(path))?;
    if let Some(permissions) = permissions {
        file.as_file().set_permissions(permissions)?;
    }
    Ok(Some((file, folder.join(name))))
}
