//! Files that the shell has opened, named as `/dev/stdout` or `/dev/fd/3`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

/// The path itself and, if it is a link, each path that it leads through. On a loop of links it
/// stops at Linux's limit.
pub fn links(path: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    Ok(std::iter::successors(Some(std::path::absolute(path)?), follow).take(41))
}

/// Duplicates the descriptor that `path` names, if that is open on a regular file. The duplicate
/// shares its position and its append mode, so what others write before and after is kept. Opening
/// the path again would start at the file's beginning.
#[cfg(unix)]
pub fn duplicate(path: &Path) -> io::Result<Option<File>> {
    use std::io::Write;
    use std::os::fd::{FromRawFd, RawFd};

    let descriptor_of = |link: PathBuf| {
        let descriptor: RawFd = link.file_name()?.to_str()?.parse().ok()?;
        let folder = link.parent()?.canonicalize().ok()?;
        (folder == Path::new("/dev/fd").canonicalize().ok()?).then_some(descriptor)
    };
    let descriptor = links(path)?.find_map(descriptor_of).filter(|_| path.is_file());
    let Some(descriptor) = descriptor else { return Ok(None) };
    // SAFETY: this touches no memory, and fails if the descriptor has been closed meanwhile.
    let duplicate = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    if duplicate < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the duplicate is open, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(duplicate) };
    // Writing nothing fails if the descriptor is open for reading only.
    file.write(&[]).map(|_| Some(file))
}

/// Other systems have no such paths.
#[cfg(not(unix))]
pub fn duplicate(_: &Path) -> io::Result<Option<File>> {
    Ok(None)
}
