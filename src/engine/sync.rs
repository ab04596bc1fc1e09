//! What `wake` is built on. Its model check gives it loom's versions of these.

pub(super) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
pub(super) use std::sync::{Arc, Condvar, Mutex, MutexGuard};
