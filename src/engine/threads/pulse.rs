//! A count of all that could still make a worker go on. At zero, the run is deadlocked.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(super) struct Pulse {
    busy: AtomicUsize,
    has_news: Mutex<bool>,
    news: Condvar,
}

/// Held by a thread that is awake, a timer, a `compute` and a server on the kernel pool.
/// Each wakes whatever follows from it before it lets go.
pub(super) struct Busy(Arc<Pulse>);

impl Pulse {
    pub fn hold(self: &Arc<Self>) -> Busy {
        self.busy.fetch_add(1, Ordering::SeqCst);
        Busy(self.clone())
    }

    pub fn is_still(&self) -> bool {
        self.busy.load(Ordering::SeqCst) == 0
    }

    /// Has the timekeeper look at the timers, the count and the run's end again.
    pub fn notify(&self) {
        *self.has_news.lock() = true;
        self.news.notify_one();
    }

    /// Waits for `notify`, or until `longest` has passed.
    pub fn wait(&self, longest: Option<std::time::Duration>) {
        let mut has_news = self.has_news.lock();
        match longest {
            _ if *has_news => {}
            Some(longest) => drop(self.news.wait_for(&mut has_news, longest)),
            None => self.news.wait(&mut has_news),
        }
        *has_news = false;
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if self.0.busy.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.notify();
        }
    }
}
