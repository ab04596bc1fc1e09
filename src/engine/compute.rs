//! The threads on which trainers' `compute` runs, apart from the kernels' so as not to hold up a
//! table.
//!
//! They are not rayon's. One of those that waited for a kernel would start another worker's job in
//! the middle of its own, and block for ever on a lock that the two share.

use std::cell::Cell;
use std::sync::{Arc, LazyLock, OnceLock, mpsc};
use std::thread;

use parking_lot::Mutex;

/// As much as a main thread usually has, since trainers run on these threads.
pub(super) const STACK_BYTES: usize = 8 << 20;

type Task = Box<dyn FnOnce() + Send>;

/// A thread per core, started at the first task and shared by all runs.
#[derive(Default)]
pub(super) struct Pool {
    queue: OnceLock<mpsc::Sender<Task>>,
    /// For runs that this pool's tasks start. Here they could wait for the very threads they hold.
    inner: OnceLock<Box<Pool>>,
}

static OUTERMOST: Pool = Pool { queue: OnceLock::new(), inner: OnceLock::new() };

thread_local! {
    /// Where this thread's tasks go. A run's threads take it from the thread that started the run.
    pub(super) static POOL: Cell<&'static Pool> = const { Cell::new(&OUTERMOST) };
}

impl Pool {
    fn start(&'static self) -> mpsc::Sender<Task> {
        let (queue, tasks) = mpsc::channel::<Task>();
        let tasks = Arc::new(Mutex::new(tasks));
        for index in 0..cores() {
            let tasks = tasks.clone();
            let serve = move || {
                POOL.set(self.inner.get_or_init(Box::default));
                for task in std::iter::from_fn(|| tasks.lock().recv().ok()) {
                    task();
                }
            };
            let thread = thread::Builder::new().name(format!("trainyard-compute-{index}"));
            let started = thread.stack_size(STACK_BYTES).spawn(serve);
            started.expect("the system refused to start a thread");
        }
        queue
    }
}

/// `task` must not panic.
pub(super) fn spawn(task: impl FnOnce() + Send + 'static) {
    let pool = POOL.get();
    let queue = pool.queue.get_or_init(|| pool.start());
    queue.send(Box::new(task)).expect("the threads last as long as the process");
}

pub(crate) fn cores() -> usize {
    // Asking reads several files, which would be most of the time of a small run.
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}
