//! The temporary file that holds an output until it is whole. It is removed when it is dropped, and
//! also when a signal ends the program.

use std::fs::{self, File, Permissions};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use crate::redirection;

/// Every temporary file that has been made. Their names are random, so one that is gone by now
/// does no harm. A file is made and listed under the lock, so a signal cannot come in between.
static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub struct Draft {
    pub file: NamedTempFile,
    /// The output's path is canonical, so that a link to the file stays a link.
    pub target: PathBuf,
    /// The file that the shell opened, if the output is named as `/dev/stdout` or `/dev/fd/3`.
    pub redirection: Option<File>,
}

impl Draft {
    /// An empty draft of the output at `path`. A pipe or a device has none, and is opened only to
    /// be written: opening a named pipe waits for its reader, and closing it ends the reader's input.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        const FOLDER: &str = "it names a folder, not a file";
        let has_slash = path.to_string_lossy().ends_with(std::path::is_separator);
        ensure!(!has_slash && !path.is_dir(), FOLDER);
        let permissions = match fs::metadata(path) {
            Ok(old) if !old.is_file() => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            old => Some(old?.permissions()),
        };
        if let redirection @ Some(_) = redirection::duplicate(path)? {
            // The error of `tempfile` names the file that it could not make, which means nothing to a user.
            let refusal = format!("no draft can be made in {}", std::env::temp_dir().display());
            let file =
                listed(NamedTempFile::new).map_err(|why| anyhow!("{refusal}: {}", why.kind()))?;
            let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
            return Ok(Some(Self { file, target, redirection }));
        }
        ensure!(!permissions.as_ref().is_some_and(Permissions::readonly), "it is read-only");
        let target = redirection::links(path)?.last().unwrap_or_default();
        let name = target.file_name().context(FOLDER)?;
        let folder = target.parent().and_then(|folder| folder.canonicalize().ok());
        let folder = folder.context("its folder does not exist")?;
        // A rename is atomic only within one file system, so the draft lies beside the output.
        let file =
            listed(|| tempfile::Builder::new().make_in(&folder, |path| File::create_new(path)))?;
        if let Some(permissions) = permissions {
            file.as_file().set_permissions(permissions)?;
        }
        Ok(Some(Self { file, target: folder.join(name), redirection: None }))
    }

    /// Puts what was written in the output's place.
    pub fn publish(mut self) -> io::Result<()> {
        if let Some(mut redirection) = self.redirection {
            return io::copy(self.file.as_file_mut(), &mut redirection).map(drop);
        }
        self.file.as_file().sync_all()?;
        Ok(self.file.persist(self.target).map(drop)?)
    }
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
                let _ = fs::remove_file(path);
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
