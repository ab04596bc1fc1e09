//! The kernels' thread pool: it shares out a kernel's pieces, and runs servers with large requests.
//!
//! A thread that waits for a kernel does nothing else. Rayon's scopes would have it run other jobs
//! of the pool meanwhile, and so start one server in the middle of another's poll.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// Work on fewer bytes stays on the calling thread, since waking others would cost more than it
/// saves.
pub(crate) const PARALLEL_BYTES: usize = 2 << 20;
/// Elements in the piece that a thread takes at a time.
pub(crate) const PIECE: usize = 1 << 16;
/// Elements in a block that stays in the first-level cache.
pub(crate) const BLOCK: usize = 1 << 11;

/// How long the calling thread spins while other threads finish their last pieces, before it
/// sleeps. Going to sleep and being woken takes about this long.
const SPIN_TIME: Duration = Duration::from_micros(100);

/// The kernels' own pool, with a thread per core or as many as `RAYON_NUM_THREADS` says. Rayon's
/// global pool would not do: a user may start a run on each of its threads, which leaves none free.
static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    let pool = ThreadPoolBuilder::new().thread_name(|index| format!("trainyard-kernel-{index}"));
    pool.build().expect("the system refused to start a thread pool")
});

/// Runs `job` on the pool, after the jobs that were given before it.
pub(crate) fn spawn(job: impl FnOnce() + Send + 'static) {
    // Rayon prefers the jobs that its own threads spawn, so a busy server would starve the others.
    static JOBS: Mutex<VecDeque<Box<dyn FnOnce() + Send>>> = Mutex::new(VecDeque::new());
    JOBS.lock().push_back(Box::new(job));
    POOL.spawn(|| {
        let oldest = JOBS.lock().pop_front();
        oldest.expect("each job is listed before it is spawned")();
    });
}

/// Calls `work` on every piece. `bytes` is the memory that all pieces touch together, and from
/// `PARALLEL_BYTES` on several threads share them.
pub(crate) fn for_each<T>(
    bytes: usize,
    pieces: impl Iterator<Item = T> + Send,
    work: impl Fn(T) + Sync,
) {
    let pieces = Mutex::new(pieces);
    let next = || pieces.lock().next();
    let take_pieces = || {
        while let Some(piece) = next() {
            work(piece);
        }
    };
    if bytes < PARALLEL_BYTES { take_pieces() } else { run_with_helpers(&take_pieces) }
}

/// Returns when no piece is left.
type TakePieces<'a> = &'a (dyn Fn() + Sync);

/// A kernel that other threads may help with.
struct SharedKernel {
    /// A helper holds the read lock while it works. One that comes too late finds `None`.
    take_pieces: RwLock<Option<TakePieces<'static>>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl SharedKernel {
    fn take_part(&self) {
        if let Some(open) = self.take_pieces.try_read()
            && let Some(take_pieces) = *open
            && let Err(panic) = catch_unwind(AssertUnwindSafe(take_pieces))
        {
            *self.panic.lock() = Some(panic);
        }
    }
}

/// When it is dropped, it waits for the helpers that are at work and turns the others away.
struct CloseOnDrop<'a>(&'a SharedKernel);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.0.take_pieces.is_locked() && start.elapsed() < SPIN_TIME {
            thread::yield_now();
        }
        *self.0.take_pieces.write() = None;
    }
}

/// The caller works too, so it needs no helper, and never waits for one that has not started. On a
/// thread of a rayon pool, the user's or ours, the helpers are that pool's.
fn run_with_helpers(take_pieces: TakePieces<'_>) {
    let is_in_pool = rayon_core::current_thread_index().is_some();
    let threads =
        if is_in_pool { rayon_core::current_num_threads() } else { POOL.current_num_threads() };
    // SAFETY: the reference is used only under the read lock, and `closing` takes it away under the
    // write lock before this function returns or unwinds.
    let lent = unsafe { std::mem::transmute::<TakePieces<'_>, TakePieces<'static>>(take_pieces) };
    let kernel =
        Arc::new(SharedKernel { take_pieces: RwLock::new(Some(lent)), panic: Mutex::new(None) });
    let closing = CloseOnDrop(&kernel);
    for _ in 1..threads {
        let kernel = kernel.clone();
        let help = move || kernel.take_part();
        if is_in_pool { rayon_core::spawn(help) } else { POOL.spawn(help) }
    }
    take_pieces();
    drop(closing);
    if let Some(panic) = kernel.panic.lock().take() {
        resume_unwind(panic);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::{Barrier, mpsc};

    use super::*;

    /// Has the caller and one helper each take a piece, and says to `work` which of them it is on.
    fn on_two_threads(work: impl Fn(bool) + Sync) {
        let caller = thread::current().id();
        let both = Barrier::new(2);
        for_each(PARALLEL_BYTES, 0..2, |_| {
            both.wait();
            work(thread::current().id() == caller);
        });
    }

    #[test]
    fn a_thread_that_waits_for_a_kernel_runs_no_other_job() {
        thread_local!(static IS_IN_KERNEL: Cell<bool> = const { Cell::new(false) });
        let pool = ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        let (sender, has_nested) = mpsc::channel();
        pool.install(|| {
            IS_IN_KERNEL.set(true);
            on_two_threads(|is_caller| {
                if !is_caller {
                    let sender = sender.clone();
                    rayon_core::spawn(move || sender.send(IS_IN_KERNEL.get()).unwrap());
                    thread::sleep(Duration::from_millis(100));
                }
            });
            IS_IN_KERNEL.set(false);
        });
        assert!(!has_nested.recv().unwrap());
    }

    #[test]
    fn a_panic_on_a_helper_reaches_the_caller() {
        let pool = ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        let kernel = || on_two_threads(|is_caller| assert!(is_caller, "the helper fails"));
        let panic = pool.install(|| catch_unwind(kernel)).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"the helper fails"));
    }
}
