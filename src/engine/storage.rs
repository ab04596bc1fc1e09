//! Where the coordinator's checkpoints go. It outlasts a restart of the job.

use parking_lot::Mutex;

use crate::checkpoint::Folder;
use crate::error::Result;
use crate::protocol::{Checkpoint, Envelope, Loaded, MeetingId, RowsSnapshot, ToCoordinator};
use crate::settings::Settings;

#[derive(Default)]
pub(super) struct Storage(Mutex<State>);

#[derive(Default)]
struct State {
    folder: Option<Folder>,
    /// The newest checkpoint, if there is no folder.
    kept: Option<Box<Checkpoint>>,
    written: u64,
    /// Whether tables and tensors stay in the file, for other processes to fetch their own parts.
    leaves_in_file: bool,
}

impl Storage {
    /// Fails if the checkpoint directory cannot be used.
    pub fn open(settings: &Settings) -> Result<Storage> {
        let folder = settings.checkpoint_dir.as_deref().map(Folder::open).transpose()?;
        let leaves_in_file = settings.process.is_some();
        Ok(Storage(Mutex::new(State { folder, leaves_in_file, ..State::default() })))
    }

    /// Unlocks the directory at once, though a thread of a pool may hold the storage a moment longer.
    pub fn close(&self) {
        *self.0.lock() = State::default();
    }

    /// The version of the last checkpoint that this run has stored, or 0.
    pub fn written(&self) -> u64 {
        self.0.lock().written
    }

    /// Like `load`, it returns the answer to the coordinator.
    pub fn write(&self, meeting: MeetingId, checkpoint: Box<Checkpoint>) -> Envelope {
        let State { folder, kept, written, leaves_in_file } = &mut *self.0.lock();
        *written = checkpoint.version;
        let result = folder.as_mut().map_or(Ok(None), |folder| {
            folder.write(&checkpoint)?;
            let leaves_tensors = *leaves_in_file && !checkpoint.tensors.is_empty();
            leaves_tensors.then(|| folder.tensors_in_file(&checkpoint)).transpose()
        });
        *kept = folder.is_none().then_some(checkpoint);
        Envelope::Coordinator(ToCoordinator::Written(meeting, result))
    }

    pub fn load(&self, meeting: MeetingId) -> Envelope {
        let State { folder, kept, leaves_in_file, .. } = &mut *self.0.lock();
        let result = match folder {
            Some(folder) => read(folder, *leaves_in_file),
            None => Ok(kept.as_deref().map(recall)),
        };
        let result = result.map(|loaded| loaded.map(Box::new));
        Envelope::Coordinator(ToCoordinator::Loaded(meeting, result))
    }
}

fn read(folder: &mut Folder, leaves_in_file: bool) -> Result<Option<Loaded>> {
    let checkpoint = folder.read_newest(leaves_in_file)?;
    let source = folder.resumed_from().map(|file| file.display().to_string());
    Ok(checkpoint.zip(source).map(|(checkpoint, source)| Loaded { checkpoint, source }))
}

/// What reading it from a file would give.
fn recall(kept: &Checkpoint) -> Loaded {
    let mut checkpoint = kept.clone();
    for table in &mut checkpoint.tables {
        table.parts = vec![RowsSnapshot::join(&table.parts)];
    }
    Loaded { source: format!("checkpoint {}", checkpoint.version), checkpoint }
}
