//! File systems that lack locks or cannot sync a directory.
//!
//! This program's own `flock` and `fsync` take the place of the C library's. They fail for
//! directories whose names say so, and go to the kernel for all others.
#![cfg(target_os = "linux")]

use std::ffi::{c_int, c_long};
use std::fs;

use tempfile::TempDir;
use trainyard::Result;

use crate::log::Log;
use crate::{assert_unusable, sim};

/// Makes the system call, unless the file lies under a directory named `prefix`, an errno and `-`.
fn call_unless(prefix: &str, number: c_long, file: c_int, argument: c_int) -> c_int {
    let path = fs::read_link(format!("/proc/self/fd/{file}")).unwrap_or_default();
    let is_hit = number == libc::SYS_flock || path.is_dir();
    let errno = || path.to_str()?.split_once(prefix)?.1.split_once('-')?.0.parse().ok();
    match errno().filter(|_| is_hit) {
        Some(errno) => {
            // SAFETY: this is the thread's own errno.
            unsafe { *libc::__errno_location() = errno };
            -1
        }
        // SAFETY: neither call takes a pointer.
        None => unsafe { libc::syscall(number, file, argument) as c_int },
    }
}

#[unsafe(no_mangle)]
extern "C" fn flock(file: c_int, operation: c_int) -> c_int {
    call_unless("no-flock-", libc::SYS_flock, file, operation)
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    call_unless("no-fsync-", libc::SYS_fsync, file, 0)
}

/// Takes two checkpoints, and returns the version.
fn two_rounds(dir: &TempDir) -> Result<u64> {
    let run = sim(1, dir).run(async |w| {
        w.load_checkpoint::<(), ()>().await?;
        w.checkpoint(&(), &()).await?;
        w.checkpoint(&(), &()).await?;
        Ok(w.version())
    });
    Ok(run?.outputs()[0])
}

#[test]
fn a_mount_without_locks_or_syncs_of_directories_works_with_one_warning_a_run() -> Result<()> {
    let log = Log::start();
    for (call, errno, words) in [
        ("flock", libc::ENOSYS, "cannot be locked"),
        ("flock", libc::ENOLCK, "cannot be locked"),
        ("fsync", libc::EINVAL, "cannot be synced"),
        ("fsync", libc::ENOTSUP, "cannot be synced"),
    ] {
        let dir = TempDir::with_prefix(format!("no-{call}-{errno}-"))?;
        assert_eq!([two_rounds(&dir)?, two_rounds(&dir)?], [2, 4]);
        assert_eq!(log.warnings_about(dir.path()).matches(words).count(), 2, "{call} {errno}");
    }
    Ok(())
}

#[test]
fn a_sync_that_really_fails_is_an_error() -> Result<()> {
    let dir = TempDir::with_prefix(format!("no-fsync-{}-", libc::EIO))?;
    assert_unusable(two_rounds(&dir), &dir, "cannot be synced");
    Ok(())
}
