//! What a binding to another language attaches to a call or a message.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// A value of a binding's own, such as a call's stack in its language. The library carries it and never
/// looks at it.
///
/// [`Worker::noted`](crate::Worker::noted) attaches one to a call, and a [`Diagnosis`](crate::Diagnosis)
/// gives it back. It is also a [`Payload`](crate::Payload) of no size, so it can travel in a pair with the data that it
/// describes. It stays in this process: under MPI, and through a checkpoint on disk, it arrives empty.
#[derive(Clone, Default)]
pub struct Note(Option<Arc<dyn Any + Send + Sync>>);

impl Note {
    /// A note that holds `value`. The default holds nothing.
    pub fn new(value: impl Any + Send + Sync) -> Note {
        Note(Some(Arc::new(value)))
    }

    /// The value, if there is one of this type.
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.0.as_deref()?.downcast_ref()
    }
}

impl fmt::Debug for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Note")
    }
}
