//! A checkpoint directory. It is locked against other runs, and written in such an order that a
//! process killed at any moment leaves its last finished checkpoint whole.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::container::{self, CheckpointFile, Unusable};
use super::{decode, encode};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Checkpoint, Tensor};
use crate::settings::warn;

const LOCK_FILE: &str = "lock";
const TEMPORARY_FILE: &str = "checkpoint.tmp";

pub(crate) struct Folder {
    path: PathBuf,
    /// The operating system releases the lock when the process ends, even if it is killed.
    lock: File,
    resumed_from: Option<PathBuf>,
    /// Turns false once the file system has shown that it cannot sync a directory.
    can_sync: bool,
}

fn file_name(version: u64) -> String {
    format!("checkpoint-{version:08}.safetensors")
}

/// The inverse of `file_name`.
fn version_of(name: &OsStr) -> Option<u64> {
    let digits = name.to_str()?.strip_prefix("checkpoint-")?.strip_suffix(".safetensors")?;
    digits.parse().ok().filter(|&version| *name == *file_name(version))
}

fn error(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Checkpoint, format!("{} {why}", path.display()))
}

fn cannot<'a>(verb: &'a str, path: &'a Path) -> impl FnOnce(io::Error) -> Error + 'a {
    move |cause| error(path, format_args!("cannot be {verb}: {cause}")).caused_by(cause)
}

/// Whether the file system lacks the operation, as opposed to having failed at it.
fn is_unsupported(cause: &io::Error) -> bool {
    use io::ErrorKind::{InvalidInput, IsADirectory, PermissionDenied, Unsupported};
    #[cfg(unix)]
    if matches!(cause.raw_os_error(), Some(libc::ENOTSUP | libc::EBADF)) {
        return true;
    }
    matches!(cause.kind(), InvalidInput | IsADirectory | PermissionDenied | Unsupported)
}

/// Creates a file that is open to the same people as `model`, before anything is written to it.
#[cfg(unix)]
fn create_like(path: &Path, model: Option<&Path>) -> io::Result<File> {
    use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};

    // A killed run may have left the file, with other permissions.
    if path.is_file() {
        fs::remove_file(path)?;
    }
    let Some(model) = model.and_then(|model| fs::metadata(model).ok()).filter(|_| !path.exists())
    else {
        return File::create(path);
    };
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let mut mode = model.mode() & 0o777;
    if file.metadata()?.gid() != model.gid() && fchown(&file, None, Some(model.gid())).is_err() {
        // What one group was allowed must not pass to another.
        mode &= !0o070 | (mode & 0o007) << 3;
    }
    match file.set_permissions(fs::Permissions::from_mode(mode)) {
        Err(cause) if !is_unsupported(&cause) => Err(cause),
        _ => Ok(file),
    }
}

/// Elsewhere a file takes its permissions from its directory.
#[cfg(not(unix))]
fn create_like(path: &Path, _: Option<&Path>) -> io::Result<File> {
    File::create(path)
}

fn read(path: &Path, version: u64, leaves_in_file: bool) -> Result<Checkpoint, Unusable> {
    match decode::checkpoint(&CheckpointFile::verify(path)?, leaves_in_file)? {
        checkpoint if checkpoint.version == version => Ok(checkpoint),
        other => Err(Unusable::damaged(format!("it holds checkpoint {}", other.version))),
    }
}

impl Folder {
    /// Creates the directory if need be, and locks it.
    pub fn open(path: &Path) -> Result<Folder> {
        if path.as_os_str().is_empty() {
            return Err(Error::invalid("checkpoint_dir is an empty path"));
        }
        if cfg!(target_endian = "big") {
            return Err(error(path, "cannot be used: checkpoints need a little-endian machine"));
        }
        fs::create_dir_all(path).map_err(cannot("made a checkpoint directory", path))?;
        let lock_path = path.join(LOCK_FILE);
        // Windows cannot lock a file that is open for appending alone.
        let lock = File::options().create(true).write(true).truncate(false).open(&lock_path);
        let lock = lock.map_err(cannot("written", &lock_path))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(error(path, "is in use as the checkpoint directory of another run"));
            }
            // Many Lustre and NFS mounts have no locks.
            Err(TryLockError::Error(cause)) => {
                let error = cannot("locked", &lock_path)(cause);
                warn(format_args!("{error}; see that no other run uses the directory"));
            }
        }
        Ok(Folder { path: path.to_owned(), lock, resumed_from: None, can_sync: cfg!(unix) })
    }

    pub fn resumed_from(&self) -> Option<&Path> {
        self.resumed_from.as_deref()
    }

    /// The versions that have a file, the newest first.
    fn versions(&self) -> Result<Vec<u64>> {
        let mut versions = Vec::new();
        for entry in fs::read_dir(&self.path).map_err(cannot("listed", &self.path))? {
            versions.extend(version_of(&entry.map_err(cannot("listed", &self.path))?.file_name()));
        }
        versions.sort_unstable_by(|a, b| b.cmp(a));
        Ok(versions)
    }

    /// Reads the newest whole checkpoint. The result is `None` only if there is no checkpoint file at
    /// all. With `leaves_in_file`, tables and tensors stay in the file until they are fetched.
    pub fn read_newest(&mut self, leaves_in_file: bool) -> Result<Option<Checkpoint>> {
        let mut faults = Vec::new();
        for version in self.versions()? {
            let path = self.path.join(file_name(version));
            match read(&path, version, leaves_in_file) {
                Ok(checkpoint) => {
                    for fault in faults {
                        warn(format_args!("{fault}; resuming from {}", path.display()));
                    }
                    self.resumed_from = Some(path);
                    return Ok(Some(checkpoint));
                }
                Err(Unusable::Damaged(why)) => faults.push(error(&path, why)),
                Err(Unusable::Unreadable(why)) => return Err(error(&path, why)),
            }
        }
        if faults.is_empty() {
            return Ok(None);
        }
        let faults: String = faults.iter().take(10).map(|fault| format!("\n  {fault}")).collect();
        let fix = "To start afresh, move these files away.";
        Err(error(&self.path, format!("holds no whole checkpoint{faults}\n{fix}")))
    }

    /// The tensors of the checkpoint that has just been written, with their pieces away in its file.
    pub fn tensors_in_file(&self, checkpoint: &Checkpoint) -> Result<Arc<[Tensor]>> {
        let path = self.path.join(file_name(checkpoint.version));
        let tensors = CheckpointFile::open(&path).and_then(|file| {
            let in_file = |tensor| decode::tensor(&file, &encode::entry(tensor));
            checkpoint.tensors.iter().map(in_file).collect()
        });
        tensors.map_err(|(Unusable::Damaged(why) | Unusable::Unreadable(why))| error(&path, why))
    }

    /// Writes and syncs a temporary file, renames it, and only then removes older checkpoints. The
    /// one before this is kept, in case this one is damaged later.
    pub fn write(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let temporary = self.path.join(TEMPORARY_FILE);
        let path = self.path.join(file_name(checkpoint.version));
        let versions = self.versions()?;
        let previous = versions.first().map(|&newest| self.path.join(file_name(newest)));
        let written = create_like(&temporary, previous.as_deref())
            .and_then(|file| container::write(file, &encode::tensors(checkpoint)));
        if let Err(cause) = written {
            // If the disk is full, the partial file would keep it so.
            let _ = fs::remove_file(&temporary);
            return Err(cannot("written", &temporary)(cause));
        }
        fs::rename(&temporary, &path).map_err(cannot("written", &path))?;
        if self.can_sync
            && let Err(cause) = File::open(&self.path).and_then(|folder| folder.sync_all())
        {
            self.can_sync = !is_unsupported(&cause);
            let error = cannot("synced", &self.path)(cause);
            if self.can_sync {
                return Err(error);
            }
            warn(format_args!("{error}; a loss of power may undo the newest checkpoint"));
        }
        for old in versions.into_iter().filter(|&old| old < checkpoint.version - 1) {
            let path = self.path.join(file_name(old));
            fs::remove_file(&path).map_err(cannot("removed", &path))?;
        }
        Ok(())
    }
}

impl Drop for Folder {
    /// Unlocks explicitly. Closing the file would not release the lock while a child process that
    /// another thread is starting still holds a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}
