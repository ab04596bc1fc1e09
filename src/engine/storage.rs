//! Where the coordinator's checkpoints go.

use parking_lot::Mutex;

use crate::checkpoint::Folder;
use crate::error::Result;
use crate::protocol::{Checkpoint, Envelope, Loaded, MeetingId, ToCoordinator};
use crate::settings::Settings;

#[derive(Default)]
pub(super) struct Storage(Mutex<Option<Folder>>);

impl Storage {
    /// Fails if the checkpoint directory cannot be used.
    pub fn open(settings: &Settings) -> Result<Storage> {
        Ok(Storage(Mutex::new(settings.checkpoint_dir.as_deref().map(Folder::open).transpose()?)))
    }

    /// Unlocks the directory.
    pub fn close(&self) {
        *self.0.lock() = None;
    }

    /// Like `load`, it returns the answer to the coordinator.
    pub fn write(&self, meeting: MeetingId, checkpoint: Box<Checkpoint>) -> Envelope {
        let result = self.0.lock().as_mut().map_or(Ok(()), |folder| folder.write(&checkpoint));
        Envelope::Coordinator(ToCoordinator::Written(meeting, result))
    }

    pub fn load(&self, meeting: MeetingId) -> Envelope {
        let result = self.0.lock().as_mut().map_or(Ok(None), |folder| {
            let checkpoint = folder.read_newest()?;
            let source = folder.resumed_from().map(|file| file.display().to_string());
            Ok(checkpoint
                .zip(source)
                .map(|(checkpoint, source)| Box::new(Loaded { checkpoint, source })))
        });
        Envelope::Coordinator(ToCoordinator::Loaded(meeting, result))
    }
}
