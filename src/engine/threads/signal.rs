//! How a thread of workers waits: it spins briefly, then sleeps, and in the end counts as stalled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::pulse::{Busy, Pulse};

/// Checks for a wake-up before the thread first offers its core to others.
const SPINS: u32 = 200;
/// Waking a sleeping thread takes some tens of microseconds, so spinning longer gains little.
const SPIN_TIME: Duration = Duration::from_micros(60);
/// A worker that awaits a call and also something outside has this long to hear from outside.
const PATIENCE: Duration = Duration::from_millis(100);

/// On a cache line of its own, since its thread spins on it.
#[repr(align(128))]
pub(super) struct Signal {
    is_rung: AtomicBool,
    is_asleep: AtomicBool,
    /// `None` while the thread is stalled.
    busy: Mutex<Option<Busy>>,
    alarm: Condvar,
    pulse: Arc<Pulse>,
}

impl Signal {
    pub fn new(pulse: &Arc<Pulse>) -> Signal {
        Signal {
            is_rung: AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            busy: Mutex::new(Some(pulse.hold())),
            alarm: Condvar::new(),
            pulse: pulse.clone(),
        }
    }

    /// Returns once the signal has been rung. `may_stall` says whether only other actors can ring
    /// it.
    pub fn wait(&self, may_stall: impl FnOnce() -> bool) {
        if !self.spin() {
            self.sleep(may_stall);
        }
        self.is_rung.swap(false, Ordering::SeqCst);
    }

    fn is_rung(&self) -> bool {
        self.is_rung.load(Ordering::SeqCst)
    }

    fn spin(&self) -> bool {
        let mut start = None;
        loop {
            for _ in 0..SPINS {
                if self.is_rung() {
                    return true;
                }
                std::hint::spin_loop();
            }
            if start.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
                return false;
            }
            std::thread::yield_now();
        }
    }

    fn sleep(&self, may_stall: impl FnOnce() -> bool) {
        let mut busy = self.busy.lock();
        self.is_asleep.store(true, Ordering::SeqCst);
        self.alarm.wait_while_for(&mut busy, |_| !self.is_rung(), PATIENCE);
        if !self.is_rung() && may_stall() {
            *busy = None;
        }
        self.alarm.wait_while(&mut busy, |_| !self.is_rung());
        busy.get_or_insert_with(|| self.pulse.hold());
        self.is_asleep.store(false, Ordering::SeqCst);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_rung.store(true, Ordering::SeqCst);
        if self.is_asleep.load(Ordering::SeqCst) {
            // The thread counts as busy from now, not from when it gets a core.
            self.busy.lock().get_or_insert_with(|| self.pulse.hold());
            self.alarm.notify_one();
        }
    }
}
