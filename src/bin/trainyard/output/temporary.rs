//! Temporary files that are removed when they are dropped, and also when a signal ends the program.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tempfile::NamedTempFile;

/// Every temporary file that has been made. Their names are random, so one that is gone by now
/// does no harm. A file is made and listed under the lock, so a signal cannot come in between.
static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// An empty file in `folder` that is to become an output. It gets the permissions of any new file.
pub fn beside_output(folder: &Path) -> io::Result<NamedTempFile> {
    listed(|| tempfile::Builder::new().make_in(folder, |path| File::create_new(path)))
}

/// An empty file in the system's temporary folder, which only its owner can read.
pub fn private() -> io::Result<NamedTempFile> {
    // The error of `tempfile` names the file that it could not make, which means nothing to a user.
    listed(NamedTempFile::new).map_err(|error| {
        let folder = std::env::temp_dir();
        io::Error::other(format!("no draft can be made in {}: {}", folder.display(), error.kind()))
    })
}

fn listed(create: impl FnOnce() -> io::Result<NamedTempFile>) -> io::Result<NamedTempFile> {
    let mut paths = PATHS.lock();
    #[cfg(unix)]
    if paths.is_empty() {
        remove_on_signal()?;
    }
    let file = create()?;
    paths.push(file.path().to_owned());
    Ok(file)
}

/// Starts a thread that waits for a request to stop, removes the files, and then lets the signal
/// end the program, so that the shell sees the usual status.
#[cfg(unix)]
fn remove_on_signal() -> io::Result<()> {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

    // `nohup` and a script's background jobs ignore some of these, and must go on doing so.
    let fatal =
        [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = signal_hook::iterator::Signals::new(fatal)?;
    let wait = move || {
        for signal in &mut signals {
            // The lock is held to the end, so that no further file is made.
            let paths = PATHS.lock();
            for path in paths.iter() {
                let _ = std::fs::remove_file(path);
            }
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(wait).map(drop)
}

#[cfg(unix)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
