//! The kernels' thread pool, and the sharing of a kernel's pieces among its threads.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon_core::{Scope, ThreadPool, ThreadPoolBuilder};

/// Work on this many bytes repays waking another thread.
pub(crate) const PARALLEL_BYTES: usize = 2 << 20;
/// Elements in the piece that a thread takes at a time.
pub(crate) const PIECE: usize = 1 << 16;
/// Elements in a block that stays in the first-level cache.
pub(crate) const BLOCK: usize = 1 << 11;

/// How long a caller waits awake for the others' last pieces. Sleeping would cost about as much.
const PATIENCE: Duration = Duration::from_micros(100);

/// Not rayon's global pool, whose threads may all be waiting for runs to end.
/// It has a thread per core, or as many as `RAYON_NUM_THREADS` says.
pub(crate) static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    let pool = ThreadPoolBuilder::new().thread_name(|index| format!("trainyard-kernel-{index}"));
    pool.build().expect("the system refused to start a thread pool")
});

/// Does `work` on every piece: on several threads if they touch `bytes` in all and that is much.
pub(crate) fn for_each<T>(
    bytes: usize,
    pieces: impl Iterator<Item = T> + Send,
    work: impl Fn(T) + Sync,
) {
    let pieces = Mutex::new(pieces);
    let next = || pieces.lock().next();
    run(bytes, &|| {
        while let Some(piece) = next() {
            work(piece);
        }
    });
}

fn run(bytes: usize, job: &(dyn Fn() + Sync)) {
    let helpers = AtomicUsize::new(0);
    if bytes < PARALLEL_BYTES {
        job();
    } else if rayon_core::current_thread_index().is_some() {
        rayon_core::in_place_scope(|scope| {
            spread(scope, rayon_core::current_num_threads(), job, &helpers)
        });
    } else {
        POOL.in_place_scope(|scope| spread(scope, POOL.current_num_threads(), job, &helpers));
    }
}

/// The caller works too, so the job is under way while the other threads wake.
fn spread<'a>(
    scope: &Scope<'a>,
    threads: usize,
    job: &'a (dyn Fn() + Sync),
    helpers: &'a AtomicUsize,
) {
    for _ in 1..threads {
        scope.spawn(|_| {
            helpers.fetch_add(1, Ordering::Relaxed);
            job();
            helpers.fetch_sub(1, Ordering::Relaxed);
        });
    }
    job();
    let start = Instant::now();
    while helpers.load(Ordering::Relaxed) > 0 && start.elapsed() < PATIENCE {
        thread::yield_now();
    }
}
