//! The kernels' thread pool, and the sharing of a kernel's pieces among its threads.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon_core::{Scope, ThreadPool, ThreadPoolBuilder};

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
pub(crate) static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    let pool = ThreadPoolBuilder::new().thread_name(|index| format!("trainyard-kernel-{index}"));
    pool.build().expect("the system refused to start a thread pool")
});

/// Calls `work` on every piece. `bytes` is the memory that all pieces touch together, and from
/// `PARALLEL_BYTES` on several threads share them.
pub(crate) fn for_each<T>(
    bytes: usize,
    pieces: impl Iterator<Item = T> + Send,
    work: impl Fn(T) + Sync,
) {
    let pieces = Mutex::new(pieces);
    let next = || pieces.lock().next();
    share_if_large(bytes, &|| {
        while let Some(piece) = next() {
            work(piece);
        }
    });
}

/// Runs `take_pieces`, which returns when no piece is left, on one thread or on all of a pool.
fn share_if_large(bytes: usize, take_pieces: &(dyn Fn() + Sync)) {
    let busy = AtomicUsize::new(0);
    if bytes < PARALLEL_BYTES {
        take_pieces();
    } else if rayon_core::current_thread_index().is_some() {
        rayon_core::in_place_scope(|scope| {
            run_on_threads(scope, rayon_core::current_num_threads(), take_pieces, &busy)
        });
    } else {
        POOL.in_place_scope(|scope| {
            run_on_threads(scope, POOL.current_num_threads(), take_pieces, &busy)
        });
    }
}

/// Runs `take_pieces` on `threads` threads. The caller is one of them, so the work starts while the
/// others are still waking. `busy` counts those others that are inside `take_pieces`. It only
/// decides how long to spin, and the scope does the real waiting, so relaxed ordering is enough.
fn run_on_threads<'a>(
    scope: &Scope<'a>,
    threads: usize,
    take_pieces: &'a (dyn Fn() + Sync),
    busy: &'a AtomicUsize,
) {
    for _ in 1..threads {
        scope.spawn(|_| {
            busy.fetch_add(1, Ordering::Relaxed);
            take_pieces();
            busy.fetch_sub(1, Ordering::Relaxed);
        });
    }
    take_pieces();
    let start = Instant::now();
    while busy.load(Ordering::Relaxed) > 0 && start.elapsed() < SPIN_TIME {
        thread::yield_now();
    }
}
