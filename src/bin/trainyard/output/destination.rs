//! What an output path leads to, which decides how it is written.

use std::fs::{self, File, Permissions};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use trainyard::redirection;

use super::temporary;

pub enum Destination {
    /// A file to create or replace.
    File {
        /// The path is canonical, so that a link to the file stays a link.
        path: PathBuf,
        /// These are the permissions of the file that is there now.
        permissions: Option<Permissions>,
    },
    /// A file that the shell opened for this process, named as `/dev/stdout` or `/dev/fd/3`.
    Redirection(File),
    /// A pipe or a device. It is opened only to be written, since opening a named pipe waits for
    /// its reader and closing it ends the reader's input.
    Stream,
}

impl Destination {
    pub fn of(path: &Path) -> io::Result<Self> {
        let not_a_file = || io::Error::other("it names a folder, not a file");
        if path.to_string_lossy().ends_with(std::path::is_separator) || path.is_dir() {
            return Err(not_a_file());
        }
        let permissions = match fs::metadata(path) {
            Ok(old) if !old.is_file() => return Ok(Self::Stream),
            Ok(old) => Some(old.permissions()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        if let Some(file) = redirection::duplicate(path)? {
            return Ok(Self::Redirection(file));
        }
        if permissions.as_ref().is_some_and(Permissions::readonly) {
            return Err(io::Error::other("it is read-only"));
        }
        let target = redirection::links(path)?.last().unwrap_or_default();
        let name = target.file_name().ok_or_else(not_a_file)?;
        let folder = target.parent().and_then(|folder| folder.canonicalize().ok());
        let folder = folder.ok_or_else(|| io::Error::other("its folder does not exist"))?;
        Ok(Self::File { path: folder.join(name), permissions })
    }

    /// An empty file that holds the output until it is whole. A pipe or a device is written
    /// directly, and has none.
    pub fn draft(&self) -> io::Result<Option<NamedTempFile>> {
        match self {
            Self::File { path, permissions } => {
                // Only within one file system is a rename atomic.
                let draft = temporary::beside_output(path.parent().unwrap_or(path))?;
                if let Some(permissions) = permissions {
                    draft.as_file().set_permissions(permissions.clone())?;
                }
                Ok(Some(draft))
            }
            Self::Redirection(_) => temporary::private().map(Some),
            Self::Stream => Ok(None),
        }
    }
}
