//! Where the library's warnings go.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::subscriber::NoSubscriber;

/// Gives a warning to the program's `tracing` subscriber or, if it has none, to standard error.
pub(crate) fn warn(warning: impl Display) {
    if tracing::dispatcher::get_default(|subscriber| subscriber.is::<NoSubscriber>()) {
        // `cargo test` would hide an `eprintln!`. One write keeps processes from mixing their lines.
        let _ = io::stderr().write_all(format!("trainyard: warning: {warning}\n").as_bytes());
    } else {
        tracing::warn!(target: "trainyard", parent: None, "{warning}");
    }
}

/// Which of a run's warnings are given.
#[derive(Clone, Debug, Default)]
pub(crate) enum Warnings {
    #[default]
    All,
    /// The first of a search, whose runs share this flag. The others would say much the same.
    First(Arc<AtomicBool>),
    None,
}

impl Warnings {
    pub fn give(&self, warning: String) {
        match self {
            Warnings::All => warn(warning),
            Warnings::First(is_given) if !is_given.swap(true, Ordering::Relaxed) => warn(warning),
            Warnings::First(_) | Warnings::None => {}
        }
    }
}
