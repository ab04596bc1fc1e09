//! The kernels' thread pool, and the sharing of a kernel's pieces among its threads.

use std::sync::LazyLock;

use parking_lot::Mutex;
use rayon::{Scope, ThreadPool, ThreadPoolBuilder};

/// Work on this many bytes repays waking another thread.
pub(crate) const PARALLEL_BYTES: usize = 2 << 20;
/// Elements in the piece that a thread takes at a time.
pub(crate) const PIECE: usize = 1 << 16;
/// Elements in a block that stays in the first-level cache.
pub(crate) const BLOCK: usize = 1 << 11;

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

/// The caller works too, so the job is under way while the other threads wake.
fn run(bytes: usize, job: &(dyn Fn() + Sync)) {
    fn spread<'a>(scope: &Scope<'a>, threads: usize, job: &'a (dyn Fn() + Sync)) {
        (1..threads).for_each(|_| scope.spawn(|_| job()));
        job();
    }
    if bytes < PARALLEL_BYTES {
        job();
    } else if rayon::current_thread_index().is_some() {
        rayon::in_place_scope(|scope| spread(scope, rayon::current_num_threads(), job));
    } else {
        POOL.in_place_scope(|scope| spread(scope, POOL.current_num_threads(), job));
    }
}
